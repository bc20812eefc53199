"""Preferences: a prompt with two completions, of which one was chosen and one rejected."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.data import token_ids
from mtf_lib.data.chat.doubts import Doubts
from mtf_lib.data.chat.encoding import MarkedIds, marked_ids
from mtf_lib.data.chat.messages import ASSISTANT, Conversation
from mtf_lib.data.chat.sources import templates_of
from mtf_lib.data.chat.template import ChatTemplate
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.features import REJECTED, TEXT_FEATURES, Example
from mtf_lib.data.fields import (
    TEMPLATE_VARIABLES,
    TOOLS,
    Fields,
    find_name,
    plain_prompt_field,
    prompt_fields,
    without_provenance,
)
from mtf_lib.data.in_memory import name_in_messages, record_source
from mtf_lib.data.marked_rows import (
    MarkedRecord,
    MarkedRows,
    MarkedSource,
    marked_corpus,
    marked_features,
)
from mtf_lib.data.readers.tables import Columns
from mtf_lib.data.readers.whole_records import RecordSource
from mtf_lib.data.reading import RULES
from mtf_lib.data.records import Pair, Record, input_text
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.splitting import SplitData
from mtf_lib.data.tasks import DataFiles
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system.errors import UserError

# Raised with each change to how the prompt is found, so that the cache is not used.
_PROMPT_RULES = 2
_SIDES = ("chosen", "rejected")


def _after_prompt(ids: np.ndarray, prompt: np.ndarray) -> MarkedIds:
    """A text's ids, of which those count that follow what it shares with the `prompt`'s."""
    return MarkedIds(ids, np.arange(len(ids)) >= token_ids.shared_length(prompt, ids))


def completed_text(prompt: str, completion: str, vocabulary: Vocabulary) -> MarkedIds:
    """A plain prompt and its completion as a language model reads them, with an end of sequence."""
    examples = ContinuationExamples()
    pair = examples.tokenize_pairs([Pair(prompt, completion)], vocabulary, RULES, threads=1)
    prompt_ids = np.array(examples.framed(pair.inputs[0].tolist(), vocabulary))
    return _after_prompt(
        np.concatenate([prompt_ids, pair.targets[0], [vocabulary.eos_id]]), prompt_ids
    )


def completed_conversation(conversation: Conversation, template: ChatTemplate) -> MarkedIds:
    """A conversation's ids, of which all count that the template writes after the prompt."""
    prompt = conversation.with_messages(conversation.messages[: conversation.prompt_length])
    ids, _ = marked_ids(template.text(conversation), (), template.vocabulary)
    return _after_prompt(ids, np.array(template.prompt(prompt).ids))


class _Reader:
    """Tokenizes the preferences of one source. `sides` name the chosen and the rejected field."""

    def __init__(self, source: RecordSource, sides: Sequence[str], vocabulary: Vocabulary) -> None:
        self._source = source
        self._sides = sides
        self._doubts = Doubts()
        self._vocabulary = vocabulary

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._vocabulary)

    def _of_texts(self, record: Record, prompt: Fields | None) -> list[MarkedIds]:
        """Two plain completions. With no field for the prompt, it is their common start."""
        texts = [record.text(side, numbers_too=True) for side in self._sides]
        if prompt:
            start = input_text(prompt, record.texts(prompt))
        else:  # A space belongs to the token after it.
            start = token_ids.shared_start(*texts).removesuffix(" ")
            texts = [text.removeprefix(start) for text in texts]
        return [completed_text(start, text, self._vocabulary) for text in texts]

    def _of_messages(self, record: Record, prompt: Fields | None) -> list[MarkedIds]:
        """Two completions of a conversation. If they hold the prompt, its own field is spare."""
        sides = [record.messages(side, ASSISTANT) for side in self._sides]
        start = record.prompt_messages(prompt) if prompt else []
        said = {message["content"].strip() for message in sides[0]}
        is_whole = sides[0][0]["role"] in ("system", "user")
        if is_whole and all(message["content"].strip() in said for message in start):
            start = []
        alike = (a == b for a, b in zip(sides[0][:-1], sides[1][:-1], strict=False))
        shared = len(start) + (sum(itertools.takewhile(bool, alike)) if is_whole else 0)
        sides = [start + messages for messages in sides]
        if not shared:
            raise UserError(
                f"{record.where}: there is no 'prompt', and no first message in common."
            )
        variables = record.template_variables
        conversations = [Conversation(x, record.where, variables, shared) for x in sides]
        for conversation in conversations:
            self._doubts.add(conversation, self.template)
        return [completed_conversation(x, self.template) for x in conversations]

    def records(self) -> Iterator[MarkedRecord]:
        """The chosen and the rejected text of each record. Then it notes what it left unread."""
        unread: dict[str, None] = {}
        ties = 0
        for record in self._source.records():
            sides = [find_name(record.values, [side]) for side in self._sides]
            if None in sides:
                raise UserError(
                    f"{record.where}: a preference has the fields {list(self._sides)}, and this "
                    f"has {list(record.values)[:20]}. Name others with --fields CHOSEN,REJECTED."
                )
            others = [name for name in record.values if name not in sides]
            prompt = plain_prompt_field(others) or prompt_fields(
                without_provenance(others), (), RULES
            )
            read = [*(prompt.names if prompt else ()), TOOLS, TEMPLATE_VARIABLES]
            unread |= dict.fromkeys(name for name in others if name not in read)
            names = [*self._sides, *(prompt.names if prompt else ())]
            is_chat = any(record.holds_messages(Fields(name)) for name in names)
            chosen, rejected = (self._of_messages if is_chat else self._of_texts)(record, prompt)
            ties += np.array_equal(chosen.ids, rejected.ids)
            yield MarkedRecord(record.where, [chosen, rejected])
        self._doubts.report(self._source.notes)
        name = self._source.name
        if unread:
            self._source.notes.info(f"Left unread in {name}: {list(unread)[:20]}.")
        if ties:
            self._source.notes.warning(f"{ties:,} preference(s) of {name} have one text twice.")


@dataclass(frozen=True)
class _PreferenceData(SplitData[Corpus]):
    """Some `files` of preferences."""

    row_format: RowFormat

    @property
    def _sides(self) -> Sequence[str]:
        """The names of the chosen and the rejected field."""
        named = self.files.listed("fields")
        if len(named) == 1:
            raise UserError(f"For preferences, --fields takes CHOSEN,REJECTED, not {named[0]}.")
        return named or _SIDES

    def tokenize(self, source: RecordSource) -> Corpus:
        """The corpus of a source's preferences, which comes from the cache if it is there."""
        vocabulary = self.row_format.vocabulary
        reader = _Reader(source, _SIDES if self.files.preprocessor else self._sides, vocabulary)
        template = reader.template.identity if templates_of(vocabulary) else None
        identity = repr((source.identity, self._sides, template, _PROMPT_RULES))
        marked = MarkedSource(source.name, "preference", identity, reader.records, source.notes)
        return marked_corpus(marked, self.row_format)

    def open(self, setting: str, limit: int | None = None) -> Corpus:
        """The corpus of the files that a setting names, or of their first `limit` records."""
        columns = Columns(replace(self.files.reading(limit=limit), fields=self._sides))
        return self.tokenize(self.files.records(setting, columns, "'chosen' and 'rejected' texts"))

    def describe(self, opened: Corpus) -> tuple[str, int, str]:
        """The corpus's name, and how many preferences it has."""
        return opened.name, opened.pair_count // 2, "preferences"

    def rows(self, opened: Corpus, span: range, training: bool) -> Rows:
        """Packed rows of the preferences in `span`."""
        return MarkedRows(opened, 2, self.row_format.length, span, training)


@dataclass(frozen=True)
class PreferenceExamples(ContinuationExamples):
    """Each row has the usual arrays for the chosen texts, and `rejected_` ones for the others."""

    stored_name = "PREFERENCES"
    description = "a chosen and a rejected completion of a prompt"
    targets_are_text = False
    preview_note = "Each chosen text is followed by its rejected one"

    @property
    def count_names(self) -> tuple[str, ...]:
        """The unit that the logs count in: a loss is averaged over the preferences."""
        return ("examples",)

    def row_lengths(self, length: int, target_length: int | None = None) -> dict[str, int]:
        """The length of each array of a row, by its name."""
        return dict.fromkeys(marked_features(2), length)

    def training_rows(self, data: DataFiles, row_format: RowFormat) -> tuple[Rows, Rows | None]:
        """Tokenizes and packs `data`'s files into rows to train on, and any to evaluate on."""
        return _PreferenceData(data, row_format).training_rows()

    def held_out_rows(self, data: DataFiles, row_format: RowFormat) -> Rows | None:
        """Tokenizes and packs `data`'s evaluation files or held-out share. None with neither."""
        return _PreferenceData(data, row_format).held_out_rows()

    def rows_in_memory(
        self, given: Any, data: DataFiles, row_format: RowFormat, training: bool
    ) -> Rows:
        """Tokenizes and packs a dict or a `tf.data.Dataset`. `data` says only how to read it."""
        preferences = _PreferenceData(data, row_format)
        corpus = preferences.tokenize(record_source(given, name_in_messages(training)))
        return preferences.all_rows(corpus, training)

    def first_examples(
        self, data: DataFiles, row_format: RowFormat, count: int
    ) -> Iterator[Example]:
        """For a preview: the chosen and then the rejected text of the first preferences."""
        preferences = _PreferenceData(data, row_format)
        rows = preferences.all_rows(preferences.open("train", limit=count), training=False)
        for example in itertools.islice(rows.in_order(), count):
            for prefix in "", REJECTED:
                yield {name: example[prefix + name] for name in ("inputs", "targets")}


def as_one_batch(batch: Mapping[str, mtf.Tensor]) -> dict[str, mtf.Tensor]:
    """A batch of preferences as an ordinary one, with each rejected row after its chosen row."""
    rows, length = batch["inputs"].shape
    shape = [mtf.Dimension(rows.name, 2 * rows.size), length]
    both = {x: mtf.stack([batch[x], batch[REJECTED + x]], "_side", axis=1) for x in TEXT_FEATURES}
    return {name: mtf.reshape(x, shape) for name, x in both.items()}


def chosen_and_rejected(values: mtf.Tensor) -> list[mtf.Tensor]:
    """Parts values for the rows of `as_one_batch` into the chosen rows' and the rejected rows'."""
    rows, *rest = values.shape
    side = mtf.Dimension("_side", 2)
    return mtf.unstack(
        mtf.reshape(values, [mtf.Dimension(rows.name, rows.size // 2), side, *rest]), side
    )
