"""What `--data` names: files, aligned files, data sets, made-up pairs, or the built-in text."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from mtf_lib.data.chat.messages import Conversation
from mtf_lib.data.field_counts import FieldCounts, counted_examples
from mtf_lib.data.readers import aligned, formats, generated, hf_datasets, tfds
from mtf_lib.data.readers.listing import absolute_glob, file_identities, paths_of
from mtf_lib.data.readers.tables import Columns
from mtf_lib.data.reading import Notes, Reading
from mtf_lib.data.records import Document, Pair, Preprocessor, RawExample, Record
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, progress_bar

PREFIXES = (tfds.PREFIX, generated.PREFIX, aligned.PREFIX, hf_datasets.PREFIX)


class HoldsConversations(UserError):
    """Conversations were met where only documents or pairs will do."""

    def __init__(self, conversation: Conversation) -> None:
        super().__init__(
            f"{conversation.where} holds a conversation. Those are for `mtf train` and `mtf eval` "
            "of a language model, which read them from their files."
        )


def mixed_with_conversations(name: str) -> UserError:
    """The error for data of which only a part is conversations."""
    return UserError(
        f"The data {name} has both conversations and plain texts. To train on both, make them two "
        "of Data.tasks."
    )


@dataclass(frozen=True)
class Source:
    """Examples that can be read again and again.

    Attributes:
        name: What messages call the data.
        identity: A text that is cheap to get, and changes whenever the examples may have.
        examples: Starts a new pass over them.
        notes: The messages that reading them has given, which are stored with their tokens.
    """

    name: str
    identity: str
    examples: Callable[[], Iterable[RawExample]]
    notes: Notes = field(default_factory=Notes)

    def documents(self) -> Iterator[Document]:
        """All its text. A pair counts as two documents."""
        for example in self.examples():
            if isinstance(example, Pair):
                yield [example.inputs]
                yield [example.targets]
            elif isinstance(example, Conversation):
                yield from ([text] for text in example.texts)
            else:
                yield example

    def examples_of_one_kind(self) -> Iterator[Document | Pair]:
        """The examples, checked to be either all pairs or all documents.

        A pair is an input text and its target. One tokenized corpus cannot hold both kinds.
        """
        pair = None
        has_documents = False
        for example in self.examples():
            if isinstance(example, Conversation):
                is_first = not (pair or has_documents)
                raise (
                    HoldsConversations(example) if is_first else mixed_with_conversations(self.name)
                )
            if isinstance(example, Pair):
                pair = example
            else:
                has_documents = True
            if pair and has_documents:
                raise UserError(
                    f"The data {self.name} has both documents and pairs ({pair.where}). To train "
                    "on both, make them two of Data.tasks."
                )
            yield example


def absolute_pattern(pattern: str) -> str:
    """`pattern` in a form that names the same data from any folder."""
    if pattern.startswith(aligned.PREFIX):
        return aligned.absolute_aligned(pattern)
    if pattern.startswith(hf_datasets.PREFIX):
        return hf_datasets.absolute_dataset(pattern)
    return pattern if pattern.startswith(PREFIXES) else absolute_glob(pattern)


def input_files(pattern: str) -> list[str]:
    """The files that `pattern` names. Those in a library's own cache are not known.

    A command asks so that its output does not overwrite its input.
    """
    if pattern.startswith(aligned.PREFIX):
        return [path for pair in aligned.aligned_paths(pattern) for path in pair]
    if pattern.startswith(hf_datasets.PREFIX):
        folder = hf_datasets.local_folder(pattern)
        return paths_of(folder) if folder else []
    return [] if pattern.startswith(PREFIXES) else paths_of(pattern)


def built_in_source() -> Source:
    """The language reference that ships with Python, for `help()`."""
    from pydoc_data.topics import topics

    # Several topics repeat others, which would leak training text into the held-out part.
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = "\n\n".join(dict.fromkeys(paragraphs))
    return Source("the built-in text", hashlib.sha256(text.encode()).hexdigest(), lambda: [[text]])


def example_bytes(example: RawExample) -> bytes:
    """The bytes to hash for a document or a pair: its text, without its file and line."""
    if isinstance(example, Pair):
        return repr((example.inputs, example.targets)).encode()
    if isinstance(example, Conversation):
        return repr(replace(example, where="")).encode()
    return repr(example).encode()


@dataclass(frozen=True)
class _SourceOpener:
    """Makes a source of each pattern. `split` is the default one of a data set."""

    split: str
    reading: Reading
    preprocessor: Preprocessor | None
    notes: Notes

    def _open_preprocessed(self, name: str, records: Callable[[], Iterable[Record]]) -> Source:
        """A source of what the user's preprocessor makes of `records`.

        Nothing tells whether code has changed, so the identity is a digest of all that it gives.
        """
        preprocessor = self.preprocessor
        assert preprocessor

        def examples_by_record() -> Iterator[list[RawExample]]:
            for record in itertools.islice(records(), self.reading.limit):
                yield list(record.preprocessed(preprocessor))

        digest = hashlib.sha256()
        left_out = 0
        for examples in progress_bar(
            "Preprocessing", iterable=examples_by_record(), unit=" records", leave=False
        ):
            if not examples:
                left_out += 1
            for example in examples:
                digest.update(example_bytes(example))
        if left_out:
            log.warning("The preprocessor left out %d record(s) of %s.", left_out, name)
        return Source(
            name, digest.hexdigest(), lambda: itertools.chain.from_iterable(examples_by_record())
        )

    def _open_records(
        self,
        name: str,
        identity: str,
        records: Callable[[], Iterable[Record]],
        fields: Sequence[str],
    ) -> Source:
        """A source that reads `fields` of each record, or hands the record to the preprocessor.

        A source is a stream of examples that can be read again: `records` starts each pass. `name`
        is for messages, and `identity` is a cache key that changes whenever the data may have.
        """
        if self.preprocessor:
            return self._open_preprocessed(name, records)
        reading = replace(self.reading, fields=fields)

        def examples() -> Iterator[RawExample]:
            limited = itertools.islice(records(), reading.limit)
            return counted_examples(name, limited, reading, self.notes)

        return Source(name, identity, examples)

    def _open_tfds(self, pattern: str) -> Source:
        """The documents or pairs of the TensorFlow data set that `tfds:NAME` names."""
        dataset = tfds.Dataset(pattern, self.split)
        if self.preprocessor:
            return self._open_preprocessed(pattern, dataset.records)
        chosen = dataset.choose_features(self.reading.fields)
        identity = f"{dataset.identity} {chosen}"
        return self._open_records(pattern, identity, lambda: dataset.records(chosen), chosen)

    def _open_hub_dataset(self, pattern: str) -> Source:
        """The documents or pairs of the Hugging Face data set that `hf:NAME` names."""
        dataset = hf_datasets.HubDataset(pattern, self.split)
        reading = replace(self.reading, fields=dataset.fields or self.reading.fields)
        names = None if self.preprocessor else formats.wanted_names(reading)
        identity = "\n".join([dataset.identity, *reading.fields])
        return self._open_records(pattern, identity, lambda: dataset.records(names), reading.fields)

    def _open_generated(self, pattern: str) -> Source:
        """The synthetic input-target pairs of a toy task, such as `generated:copy`."""
        records = generated.generated_records(pattern, self.split)
        fields = self.reading.fields
        return self._open_records(pattern, f"{pattern} {self.split} {fields}", records, fields)

    def _open_aligned(self, pattern: str) -> Source:
        """The input-target pairs of `aligned:SOURCE,TARGET`: parallel text, a pair to a line."""
        pairs = aligned.aligned_paths(pattern, self.notes)
        identities = file_identities(path for pair in pairs for path in pair)

        def records() -> Iterator[Record]:
            for source, target in pairs:
                yield from aligned.aligned_records(source, target, self.reading, self.notes)

        identity = "\n".join([aligned.PREFIX, *identities, *self.reading.identity])
        return self._open_records(pattern, identity, records, ())

    def _examples_in_files(self, pattern: str, paths: Sequence[str]) -> Iterator[RawExample]:
        """An example for each record of a table or of JSON. Any other file is one document."""
        reading = self.reading
        counts = FieldCounts(pattern, "document", bool(reading.fields))

        def examples_of_records(path: str) -> Iterator[RawExample]:
            """An example for each record of one file. Refuses a file in which all are blank."""
            is_blank = True
            names = formats.wanted_names(reading)
            for record in formats.records_in(path, Columns(reading), self.notes, names):
                example = counts.example(record, reading)
                if is_blank and (
                    isinstance(example, Pair | Conversation) or "".join(example).strip()
                ):
                    is_blank = False
                yield example
            if is_blank:
                raise formats.empty_file(path)

        def all_examples() -> Iterator[RawExample]:
            for path in paths:
                if formats.holds_records(path):
                    yield from examples_of_records(path)
                else:
                    yield formats.running_text(path, reading)

        yield from itertools.islice(all_examples(), reading.limit)
        counts.report(self.notes)

    def _open_files(self, pattern: str) -> Source:
        """The documents or pairs in the files of a path, a folder or a glob."""
        paths = paths_of(pattern, self.notes)
        identity = "\n".join([*file_identities(paths), *self.reading.identity])
        if not self.preprocessor:
            return Source(pattern, identity, lambda: self._examples_in_files(pattern, paths))

        def records() -> Iterator[Record]:
            for path in paths:
                yield from formats.records_in(path, Columns(self.reading), self.notes)

        return self._open_preprocessed(pattern, records)

    def __call__(self, pattern: str) -> Source:
        """Opens a pattern by its prefix, such as `tfds:`. Without a known one, it names files."""
        openers = {
            tfds.PREFIX: self._open_tfds,
            hf_datasets.PREFIX: self._open_hub_dataset,
            generated.PREFIX: self._open_generated,
            aligned.PREFIX: self._open_aligned,
        }
        prefix, colon, _ = pattern.partition(":")
        return openers.get(prefix + colon, self._open_files)(pattern)


def concatenate_sources(parts: Sequence[Source]) -> Source:
    """One source with the examples of all `parts`, in order."""
    others = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
    return Source(
        parts[0].name + others,
        "\n".join(part.identity for part in parts),
        lambda: (example for part in parts for example in part.examples()),
    )


def open_source(
    patterns: Sequence[str],
    split: str = "train",
    reading: Reading = Reading(),
    preprocessor: Preprocessor | None = None,
) -> Source:
    """The examples of all `patterns`, in order. `split` is the default for a data set.

    A pattern is a path, a glob or a name such as `tfds:NAME`; with none, it gives the built-in
    text. `reading` holds settings such as the fields to read, and `preprocessor` is the user's
    function from a record to examples.
    """
    if not patterns:
        if preprocessor:
            raise UserError("A preprocessor needs data to read. Name some with --data.")
        return built_in_source()
    opener = _SourceOpener(split, reading, preprocessor, Notes(patterns))
    source = concatenate_sources(list(map(opener, patterns)))
    if preprocessor:  # Its data is read at each start, so there are no notes to store.
        return source

    def examples() -> Iterator[RawExample]:
        """The source's examples, and then a note if its files look like aligned pairs."""
        yield from source.examples()
        paths = [
            path
            for pattern in patterns
            if not pattern.startswith(PREFIXES)
            for path in paths_of(pattern)
        ]
        aligned.note_if_aligned(paths, reading, opener.notes)

    return replace(source, examples=examples, notes=opener.notes)
