"""Which data a run reads, and in what shape."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import tf
from mtf_lib.data.examples.base import Examples
from mtf_lib.data.examples.text import TextExamples
from mtf_lib.data.features import Example
from mtf_lib.data.mixture import Mixture
from mtf_lib.data.readers.sources import concatenate_sources
from mtf_lib.data.reading import RULES
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.tasks import DataFiles, Task, prepared_folder
from mtf_lib.data.vocabulary.kinds import (
    ByteVocabulary,
    Vocabulary,
    add_sentinels,
)
from mtf_lib.data.vocabulary.naming import named_vocabulary, to_train
from mtf_lib.data.vocabulary.saved import saved_vocabulary
from mtf_lib.data.vocabulary.training import train_vocabulary
from mtf_lib.system.checks import check_count, check_part
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import KnownAs, OneOf, Whole

MAX_SEQUENCE_LENGTH = 2**24
MAX_BATCH_TOKENS = 2**30
MAX_EXTRA_IDS = 2**16
TRUNCATIONS = ("start", "end", "error")
_Length = Annotated[int, Whole(most=MAX_SEQUENCE_LENGTH)]


def as_paths(given: Any) -> list[str] | None:
    """The paths that a program has given as its data. None if that is something else."""
    listed = [given] if isinstance(given, str | os.PathLike) else given
    if not (isinstance(listed, list) and all(isinstance(x, str | os.PathLike) for x in listed)):
        return None
    if not listed:
        raise UserError("The list of data files is empty.")
    return list(map(os.fspath, listed))


@dataclass(frozen=True)
class Data(DataFiles):
    """A run's data, and the shape of its batches. With no `train` or `tasks`, the built-in text.

    Attributes:
        tasks: A mixture, in the place of `train`.
        vocab: 'bytes', a file, or one to train, such as 8192 or 'subwords:8192'. The default is
            that of a prepared corpus, and otherwise bytes.
        extra_ids: Sentinels to add to a new vocabulary, for span corruption.
        batch_size: Rows in a step, over the whole mesh.
        sequence_length: The tokens of a row.
        target_length: That of an encoder-decoder's rows of targets, if not `sequence_length`.
        truncate: Which end to cut from the input of a pair that is too long: 'start' or 'end'.
            With 'error' such a pair is refused.
        chat_template: The text of one in Jinja, in the place of the model's own.
        chat_loss: What counts of a conversation: each 'assistant' turn, the 'last' one, or 'all'.
        eval_stride: Evaluate documents in a sliding window, which moves by this many tokens.
    """

    tasks: Sequence[Task] = ()
    vocab: str | int | None = None
    extra_ids: Annotated[int, Whole(0, MAX_EXTRA_IDS)] = 0
    batch_size: int = 16
    sequence_length: Annotated[_Length, KnownAs("sequence_length")] = 256
    target_length: Annotated[_Length, KnownAs("target_length")] | None = None
    truncate: Annotated[str, OneOf(*TRUNCATIONS), KnownAs("truncate")] = "end"
    _: KW_ONLY
    chat_template: str | None = None
    chat_loss: Annotated[str, OneOf("assistant", "last", "all")] = "assistant"
    eval_stride: Annotated[_Length, KnownAs("--stride")] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        longest = max(self.sequence_length, self.target_length or 0)
        check_count("batch_size", self.batch_size, most=MAX_BATCH_TOKENS // longest)
        if not isinstance(self.chat_template, str | None):
            raise UserError("Data.chat_template takes a template's text, in quotes.")
        if self.eval_stride:
            check_count("--stride", self.eval_stride, most=self.sequence_length)
        if self.tasks:
            self._check_tasks()

    def _check_tasks(self) -> None:
        """Refuses a mixture unless its tasks have distinct names, and all have weights or none."""
        if not isinstance(self.tasks, list | tuple):
            raise UserError("Data.tasks takes a list, such as [@first/Task(), @second/Task()].")
        for task in self.tasks:
            check_part("Data.tasks", task, "weight")
        names = [task.name for task in self.tasks]
        if len(set(names)) < len(names):
            raise UserError(f"Data.tasks needs a different name for each, not {names}.")
        if len({task.weight is None for task in self.tasks}) > 1:
            raise UserError("Give every one of Data.tasks a weight, or none of them.")
        if self.train:
            raise UserError("Give --data or Data.tasks, not both.")

    @property
    def _tasks(self) -> list[Task]:
        """The tasks, each with these settings where it has none of its own."""
        return [
            replace(
                task,
                fields=task.fields or self.fields,
                encoding=task.encoding or self.encoding,
                sheet=task.sheet or self.sheet,
                quotes=task.quotes or self.quotes,
                preprocessor=task.preprocessor or self.preprocessor,
                corruption=task.corruption or self.corruption,
                holdout=self.holdout
                if task.holdout is None and not task.evaluation
                else task.holdout,
            )
            for task in self.tasks
        ]

    def in_microbatches(self, count: int) -> "Data":
        """A copy whose batch is one of `count` microbatches, for work outside training."""
        return replace(self, batch_size=math.ceil(self.batch_size / count))

    @property
    def batch_tokens(self) -> int:
        """The input tokens in a full batch: the budget for decoding or scoring longer rows."""
        return self.batch_size * self.sequence_length

    def vocabulary(self, existing: Vocabulary | None = None) -> Vocabulary:
        """The vocabulary that these settings ask for, with `extra_ids` sentinels if it is new.

        `existing` is one that was saved earlier. If it matches, it is returned and not trained
        again.
        """
        plain = self._plain_vocabulary(existing.plain if existing else None)
        if existing and plain.fingerprint == existing.plain.fingerprint:
            return existing
        return add_sentinels(plain, self.extra_ids)

    def _plain_vocabulary(self, existing: Vocabulary | None) -> Vocabulary:
        """The vocabulary without sentinels: a named one, that of prepared data, or a new one.

        Sentinels are T5's `<extra_id_N>` tokens, which stand for the spans cut out of a text.
        `existing` is a vocabulary that was saved earlier, which is reused unless another is named.
        """
        parts: Sequence[DataFiles] = self._tasks or [self]
        wanted = to_train(self.vocab)
        if self.vocab is not None and wanted is None:
            return named_vocabulary(str(self.vocab))
        folder = next(filter(None, (prepared_folder(part.listed("train")) for part in parts)), None)
        existing = existing or (saved_vocabulary(folder) if folder else None)
        if wanted is None:
            return existing or ByteVocabulary()
        if existing is None:
            source = concatenate_sources([part.source() for part in parts])
            return train_vocabulary(source, wanted.size, wanted.kind)
        if (existing.kind, existing.size) != wanted:
            raise UserError(
                f"A vocabulary of {self.vocab} pieces was asked for, but the checkpoint or the "
                f"prepared data has {existing.fingerprint}."
            )
        return existing

    def row_format(self, vocabulary: Vocabulary, rules: int = RULES) -> RowFormat:
        """Bundles what turning text into batch rows needs: the vocabulary, lengths and truncation.

        `rules` is the version of the rules by which files become tokens; an older run keeps its
        own.
        """
        lengths = self.sequence_length, self.target_length
        return RowFormat(
            vocabulary, *lengths, self.truncate, rules, self.chat_loss, self.eval_stride
        )

    def training_rows(
        self, vocabulary: Vocabulary, examples: Examples, rules: int = RULES
    ) -> tuple[Rows, Rows | None]:
        """The rows to train on, and those to evaluate on, if any.

        `examples` is the model's example format. `rules` is the version of the rules by which files
        become tokens; an older run keeps its own.
        """
        row_format = self.row_format(vocabulary, rules)
        if not self.tasks:
            return examples.training_rows(self, row_format)
        examples.check_mixable()
        training = {}
        held_out = {}
        for task in self._tasks:
            training[task.name], rows = examples.training_rows(task, row_format)
            if rows:
                held_out[task.name] = rows
        mixture = Mixture(training, [task.weight for task in self.tasks if task.weight])
        if self.evaluation:
            return mixture, examples.held_out_rows(self, row_format)
        return mixture, Mixture(held_out) if held_out else None

    def evaluation_rows(
        self, vocabulary: Vocabulary, examples: Examples, rules: int = RULES
    ) -> Rows:
        """The rows to evaluate on. It is an error if there are none.

        `examples` is the model's example format. `rules` is the version of the rules by which files
        become tokens; an older run keeps its own.
        """
        row_format = self.row_format(vocabulary, rules)
        if self.evaluation or not self.tasks:
            rows = examples.held_out_rows(self, row_format)
        else:
            by_task = {task.name: examples.held_out_rows(task, row_format) for task in self._tasks}
            held_out = {name: part for name, part in by_task.items() if part}
            rows = Mixture(held_out) if held_out else None
        if rows is None:
            raise UserError("This run has no evaluation data. Name some with --data.")
        return rows

    def given_rows(
        self,
        given: Any,
        vocabulary: Vocabulary,
        examples: Examples,
        training: bool = False,
        rules: int = RULES,
    ) -> Rows:
        """The rows of data that a program hands over: a dict, a `tf.data.Dataset`, or paths.

        `training` says whether they are to train on. `examples` is the model's example format.
        `rules` is the version of the rules by which files become tokens; an older run keeps its
        own.
        """
        paths = as_paths(given)
        if given is None and examples.medium == "episodes":
            return examples.rows_in_memory(given, self, self.row_format(vocabulary), training)
        if paths and training:
            rows, _ = replace(self, train=paths).training_rows(vocabulary, examples, rules)
            return rows
        if paths:
            return replace(self, evaluation=paths).evaluation_rows(vocabulary, examples, rules)
        if not isinstance(given, Mapping | tf.data.Dataset):
            raise UserError(
                "Data is a dict of arrays, a tf.data.Dataset, or paths, not "
                f"{type(given).__name__}."
            )
        return examples.rows_in_memory(given, self, self.row_format(vocabulary, rules), training)

    def first_examples(
        self, vocabulary: Vocabulary, examples: TextExamples, count: int
    ) -> Iterator[tuple[str, Example]]:
        """For a preview: each task's first `count` training examples, with its name, or ''.

        A task is one data set of a mixture. `examples` is the model's example format, which says
        how data becomes its arrays.
        """
        row_format = self.row_format(vocabulary)
        by_name: dict[str, DataFiles] = {task.name: task for task in self._tasks} or {"": self}
        for name, task in by_name.items():
            for example in examples.first_examples(task, row_format, count):
                yield name, example
