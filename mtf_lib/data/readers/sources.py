"""What `--data` names: files, globs, folders, TFDS data sets, made-up pairs, or built-in text."""

import glob
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from mtf_lib.data.examples import Document, Example, Pair, Preprocessor, Record
from mtf_lib.data.readers import generated, tfds
from mtf_lib.data.readers.formats import examples_in, records_in
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, progress_bar


@dataclass(frozen=True)
class Source:
    """Examples that can be read again and again.

    Attributes:
        identity: Cheap to get, and changes whenever the examples may have.
    """

    name: str
    identity: str
    examples: Callable[[], Iterable[Example]]

    def documents(self) -> Iterator[Document]:
        """All its text. A pair counts as two documents."""
        for x in self.examples():
            yield from ([x.inputs], [x.targets]) if isinstance(x, Pair) else [x]

    def alike_examples(self) -> Iterator[Example]:
        """All pairs, or all documents."""
        pair, documents = None, False
        for example in self.examples():
            if isinstance(example, Pair):
                pair = example
            else:
                documents = True
            if pair and documents:
                raise UserError(
                    f"The data {self.name} has both documents and pairs ({pair.where}). To train "
                    "on both, make them two of Data.tasks."
                )
            yield example


def absolute_pattern(pattern: str) -> str:
    """`pattern` in a form that names the same data from any folder."""
    if pattern.startswith((tfds.PREFIX, generated.PREFIX)):
        return pattern
    if files.is_remote(pattern) or os.path.exists(pattern):
        return files.absolute(pattern)
    return os.path.normpath(os.path.join(glob.escape(os.getcwd()), os.path.expanduser(pattern)))


def built_in_source() -> Source:
    """The language reference that ships with Python, for `help()`."""
    from pydoc_data.topics import topics

    # Several topics repeat others, which would leak training text into the held-out part.
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = "\n\n".join(dict.fromkeys(paragraphs))
    return Source("the built-in text", hashlib.sha256(text.encode()).hexdigest(), lambda: [[text]])


def _files_under(path: str) -> Iterator[str]:
    if not files.gfile.isdir(path):
        yield path
        return
    for name in sorted(name.rstrip("/") for name in files.gfile.listdir(path)):
        if not name.startswith("."):
            yield from _files_under(f"{path}/{name}")


def _matches(pattern: str) -> list[str]:
    if files.gfile.exists(pattern):
        found = [pattern]
    elif files.is_remote(pattern):
        found = files.gfile.glob(pattern)
    else:
        found = glob.glob(pattern, recursive=True)
    paths = list(dict.fromkeys(path for match in sorted(found) for path in _files_under(match)))
    if not paths:
        problem = "holds no file" if found else "does not exist, and matches no file"
        raise UserError(f"The data {pattern} {problem}.")
    return paths


def paths_of(pattern: str) -> list[str]:
    try:
        return _matches(absolute_pattern(pattern))
    except files.STORAGE_ERRORS as error:
        raise UserError(f"Cannot read the data {pattern}: {files.reason(error)}.") from error


def _file_identity(path: str) -> str:
    if files.is_remote(path):
        remote = files.gfile.stat(path)
        return f"{path} {remote.length} {remote.mtime_nsec}"
    if not os.path.isfile(path):
        raise UserError(f"The data {path} is not a regular file. Save it to one first.")
    local = os.stat(path)
    return f"{path} {local.st_size} {local.st_mtime_ns} {local.st_ctime_ns}"


def _preprocessed(
    name: str, records: Callable[[], Iterable[Record]], preprocessor: Preprocessor
) -> Source:
    """Nothing tells whether code has changed, so the identity is a digest of what it gives."""
    digest, left_out = hashlib.sha256(), 0
    for record in progress_bar("Preprocessing", iterable=records(), unit=" records", leave=False):
        examples = list(record.preprocessed(preprocessor))
        left_out += not examples
        for x in examples:
            digest.update(repr((x.inputs, x.targets) if isinstance(x, Pair) else x).encode())
    if left_out:
        log.warning("The preprocessor left out %d record(s) of %s.", left_out, name)
    return Source(
        name,
        digest.hexdigest(),
        lambda: (x for record in records() for x in record.preprocessed(preprocessor)),
    )


def _one_source(
    pattern: str, split: str, fields: Sequence[str], preprocessor: Preprocessor | None
) -> Source:
    if pattern.startswith(tfds.PREFIX):
        dataset = tfds.Dataset(pattern, split)
        if preprocessor:
            return _preprocessed(pattern, dataset.records, preprocessor)
        chosen = dataset.choose_features(fields)
        return Source(
            pattern,
            f"{dataset.identity} {chosen}",
            lambda: (record.example(chosen) for record in dataset.records(chosen)),
        )
    if pattern.startswith(generated.PREFIX):
        records = generated.generated_records(pattern, split)
        if preprocessor:
            return _preprocessed(pattern, records, preprocessor)
        return Source(
            pattern, f"{pattern} {split} {fields}", lambda: (x.example(fields) for x in records())
        )
    paths = paths_of(pattern)
    try:
        identity = "\n".join([*map(_file_identity, paths), *fields])
    except files.STORAGE_ERRORS as error:
        raise UserError(f"Cannot read the data {pattern}: {files.reason(error)}.") from error
    if preprocessor:
        return _preprocessed(
            pattern, lambda: (x for path in paths for x in records_in(path, fields)), preprocessor
        )
    return Source(
        pattern, identity, lambda: (x for path in paths for x in examples_in(path, fields))
    )


def joined(parts: Sequence[Source]) -> Source:
    others = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
    return Source(
        parts[0].name + others,
        "\n".join(part.identity for part in parts),
        lambda: (example for part in parts for example in part.examples()),
    )


def open_source(
    patterns: Sequence[str],
    split: str = "train",
    fields: Sequence[str] = (),
    preprocessor: Preprocessor | None = None,
) -> Source:
    """The examples of all `patterns`, in order. `split` is the default for a TFDS data set."""
    if patterns:
        return joined([_one_source(pattern, split, fields, preprocessor) for pattern in patterns])
    if preprocessor:
        raise UserError("A preprocessor needs data to read. Name some with --data.")
    return built_in_source()
