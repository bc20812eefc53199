"""Prompts, for an objective that samples their completions itself."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from mtf_lib.data.chat.messages import Message
from mtf_lib.data.chat.template import ChatTemplate
from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.features import UNSCORED, Example, HostBatch
from mtf_lib.data.fields import Fields, plain_prompt_field, without_provenance
from mtf_lib.data.in_memory import name_in_messages, record_source
from mtf_lib.data.order import shuffled
from mtf_lib.data.readers.tables import Columns
from mtf_lib.data.readers.whole_records import RecordSource
from mtf_lib.data.records import Record, input_text
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.splitting import SplitData
from mtf_lib.data.tasks import DataFiles
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, progress_bar

PROMPTS = "prompts"
SIZES = "sizes"


@dataclass(frozen=True)
class TaskPrompt:
    """A prompt, with the rest of its record.

    Attributes:
        value: The text or the messages, as the data has them.
        ids: What the model reads for it.
        columns: The record's other fields, such as the right answer.
        variables: What its chat template is given beside the messages.
    """

    where: str
    value: str | list[Message]
    ids: np.ndarray
    columns: Mapping[str, Any]
    variables: Mapping[str, Any]

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.value, str)


class _Prompts(NamedTuple):
    """All the prompts of some data, which messages call `name`."""

    name: str
    prompts: Sequence[TaskPrompt]


class PromptRows(Rows):
    """Rows that hold a prompt each. A batch has them as the objects `prompts`.

    Its `sizes` are the tokens of the longest prompt of all, and the most tokens to generate.

    Args:
        copies: In training, each prompt fills this many rows in turn.
    """

    def __init__(self, prompts: Sequence[TaskPrompt], new_tokens: int, copies: int) -> None:
        self._prompts = prompts
        self._copies = copies
        longest = max(len(prompt.ids) for prompt in prompts)
        self._sizes = np.array([longest, new_tokens])
        self.needed_length = longest + new_tokens - 1
        digest = hashlib.sha256()
        for prompt in prompts:
            digest.update(prompt.ids.tobytes() + b"\xff" * 4)
        self.fingerprint = f"prompts-{digest.hexdigest()[:32]}-{copies}"

    def __len__(self) -> int:
        return len(self._prompts)

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterable[Example]:
        """The row's one prompt, which has no arrays yet. `draw` is not used."""
        return [{PROMPTS: cast(np.ndarray, self._prompts[row])}]

    def in_stream(self, position: int, seed: int) -> Iterable[Example]:
        """The prompt at a position of the endless, shuffled training stream."""
        return self.examples(shuffled(position // self._copies, len(self), seed))

    def epochs(self, rows: int) -> float | None:
        """How many passes over the prompts that many rows are."""
        return rows / (self._copies * len(self))

    def _batch(self, batch_size: int, rows: Mapping[int, Iterable[Example]]) -> HostBatch:
        """A batch of the prompts in `rows`. A last one is short, and has no padding."""
        prompts = [example[PROMPTS] for examples in rows.values() for example in examples]
        return {PROMPTS: np.array(prompts, object), SIZES: self._sizes}


@dataclass(frozen=True)
class _PromptData(SplitData[_Prompts]):
    """Some `files` of prompts."""

    examples: "PromptExamples"
    row_format: RowFormat

    @property
    def _new_tokens(self) -> int:
        """The most tokens of a completion: by default half a row."""
        length = self.row_format.length
        new_tokens = self.examples.max_new_tokens or max(length // 2, 1)
        if new_tokens > length:
            raise UserError(
                f"--max_new_tokens is {new_tokens}, but a prompt and its completion share a row of "
                f"sequence_length, which is {length}."
            )
        return new_tokens

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.row_format.vocabulary)

    def _tokenized(self, record: Record) -> TaskPrompt:
        """A record's prompt. Messages that end with a reply stay, whole, among its other fields."""
        vocabulary = self.row_format.vocabulary
        named = self.files.listed("fields")
        fields = None if named else plain_prompt_field(record.values)
        names = list(record.values) if named else without_provenance(record.values)
        candidates = replace(record, values={name: record.values[name] for name in names})
        fields = fields or candidates.prompt_fields(named)
        columns = {name: x for name, x in record.values.items() if name != fields.text}
        value: str | list[Message]
        variables = {}
        if record.holds_messages(Fields(fields.text)):
            whole = record.conversation(Fields(fields.text))
            conversation = whole.before_last_reply()
            if conversation != whole:
                columns[fields.text] = record.values.get(fields.text)
            value = list(conversation.messages)
            variables = dict(conversation.variables)
            ids = self._template.prompt(conversation).ids
        else:
            value = input_text(fields, record.texts(Fields(fields.text, detail=fields.detail)))
            ids = self.examples.framed(self.examples.encode_prompt(value, vocabulary), vocabulary)
        return TaskPrompt(record.where, value, np.array(ids, np.int32), columns, variables)

    def read(self, source: RecordSource) -> _Prompts:
        """The prompts that leave room for a completion. The others are counted, or cut if asked."""
        room = self.row_format.length + 1 - self._new_tokens
        limit = f"the {room:,} tokens that sequence_length leaves beside --max_new_tokens"
        truncate = self.row_format.truncate
        prompts = []
        too_long = 0
        for record in progress_bar("Tokenizing", iterable=source.records(), unit=" prompts"):
            prompt = self._tokenized(record)
            if len(prompt.ids) > room and truncate == "error":
                raise UserError(f"{prompt.where}: this prompt is longer than {limit}.")
            too_long += len(prompt.ids) > room
            if len(prompt.ids) <= room or truncate == "start":
                prompts.append(replace(prompt, ids=prompt.ids[-room:]))
        if too_long:
            fate = "lose their start" if truncate == "start" else "are left out"
            log.warning(
                "%d prompt(s) of %s are longer than %s, and %s.", too_long, source.name, limit, fate
            )
        if not prompts:
            raise UserError(f"The data {source.name} has no prompt that fits in {limit}.")
        log.info("Data: %s prompt(s), from %s", f"{len(prompts):,}", source.name)
        return _Prompts(source.name, prompts)

    def open(self, setting: str, limit: int | None = None) -> _Prompts:
        """The prompts in the files that a setting names, or in their first `limit` records."""
        columns = Columns(self.files.reading(limit=limit), prompts=True)
        return self.read(self.files.records(setting, columns, "prompts"))

    def describe(self, opened: _Prompts) -> tuple[str, int, str]:
        """The data's name, and how many prompts it has."""
        return opened.name, len(opened.prompts), "prompts"

    def rows(self, opened: _Prompts, span: range, training: bool) -> Rows:
        """The rows of the prompts in `span`."""
        copies = self.examples.copies if training else 1
        return PromptRows(opened.prompts[span.start : span.stop], self._new_tokens, copies)


@dataclass(frozen=True)
class PromptExamples(ContinuationExamples):
    """The data holds prompts. A step's rows each hold one, with a completion sampled for it.

    Attributes:
        copies: How many completions each prompt gets in training.
        max_new_tokens: The most tokens of one. None is half a row.
    """

    stored_name = "PROMPTS"
    description = "a prompt, whose completions are sampled"
    preview_note = "These are the prompts. The loss counts what is sampled after them"

    copies: int = 1
    max_new_tokens: int | None = None

    def training_rows(self, data: DataFiles, row_format: RowFormat) -> tuple[Rows, Rows | None]:
        """The prompts in `data`'s files to train on, and any to evaluate on."""
        return _PromptData(data, self, row_format).training_rows()

    def held_out_rows(self, data: DataFiles, row_format: RowFormat) -> Rows | None:
        """The prompts in `data`'s evaluation files or held-out share. None with neither."""
        return _PromptData(data, self, row_format).held_out_rows()

    def rows_in_memory(
        self, given: Any, data: DataFiles, row_format: RowFormat, training: bool
    ) -> Rows:
        """The prompts in a dict or a `tf.data.Dataset`. `data` says only how to read it."""
        prompts = _PromptData(data, self, row_format)
        opened = prompts.read(record_source(given, name_in_messages(training)))
        return prompts.all_rows(opened, training)

    def first_examples(
        self, data: DataFiles, row_format: RowFormat, count: int
    ) -> Iterator[Example]:
        """For a preview: the first prompts, with nothing to predict."""
        for prompt in _PromptData(data, self, row_format).open("train", count).prompts[:count]:
            yield {"inputs": prompt.ids, "targets": np.full(len(prompt.ids), UNSCORED)}

    def check_mixable(self) -> None:
        """Raises, since a mixture would part the completions of one prompt."""
        raise UserError("Data.tasks cannot mix prompts. Give all their files as --data.")
