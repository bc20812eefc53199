"""Which data a run reads, and in what shape."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mtf_lib.data.arrangement import Arrangement, Example
from mtf_lib.data.mixture import Mixture
from mtf_lib.data.readers.sources import joined
from mtf_lib.data.reading import RULES
from mtf_lib.data.rows import Rows
from mtf_lib.data.tasks import DataFiles, Task, prepared_folder
from mtf_lib.data.vocabulary.kinds import (
    ByteVocabulary,
    SentencePieceVocabulary,
    Vocabulary,
    extended,
)
from mtf_lib.data.vocabulary.saved import saved_vocabulary
from mtf_lib.data.vocabulary.training import train_vocabulary
from mtf_lib.models.form import Form, Kind
from mtf_lib.system import files
from mtf_lib.system.checks import check_choice, check_count, check_part
from mtf_lib.system.errors import UserError

MAX_SEQUENCE_LENGTH = 2**24
MAX_BATCH_TOKENS = 2**30
MAX_EXTRA_IDS = 2**16
TRUNCATIONS = ("start", "end", "error")
_LANGUAGE_MODEL = Form(Kind.CONTINUED)


def named_vocabulary(name: str) -> Vocabulary:
    """'bytes', or the path of a SentencePiece model."""
    if name.lower() == ByteVocabulary.kind:
        return ByteVocabulary()
    return SentencePieceVocabulary.read(files.absolute(name))


@dataclass(frozen=True)
class Data(DataFiles):
    """With no `train` and no `tasks`, the built-in text.

    Attributes:
        tasks: A mixture, in the place of `train`.
        vocab: 'bytes', a SentencePiece model, or the size of one to train. The default is that
            of a prepared corpus, and otherwise bytes.
        extra_ids: Sentinels to add to a new vocabulary, for span corruption.
        batch_size: Rows in a step, over the whole mesh.
        target_length: That of an encoder-decoder's rows of targets, if not `sequence_length`.
        truncate: Which end to cut from the input of a pair that is too long: 'start' or 'end'.
            With 'error' such a pair is refused.
    """

    tasks: Sequence[Task] = ()
    vocab: str | int | None = None
    extra_ids: int = 0
    batch_size: int = 16
    sequence_length: int = 256
    target_length: int | None = None
    truncate: str = "end"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("Data.extra_ids", self.extra_ids, 0, MAX_EXTRA_IDS)
        check_count("sequence_length", self.sequence_length, most=MAX_SEQUENCE_LENGTH)
        target_length = self.sequence_length if self.target_length is None else self.target_length
        check_count("target_length", target_length, most=MAX_SEQUENCE_LENGTH)
        longest = max(self.sequence_length, target_length)
        check_count("batch_size", self.batch_size, most=MAX_BATCH_TOKENS // longest)
        check_choice("truncate", self.truncate, TRUNCATIONS)
        if self.tasks:
            self._check_tasks()

    def _check_tasks(self) -> None:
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
        """With the rows of one microbatch as its batch. Work outside training takes no more."""
        return replace(self, batch_size=math.ceil(self.batch_size / count))

    @property
    def batch_tokens(self) -> int:
        """The tokens of a batch's inputs. A batch of longer rows should have fewer of them."""
        return self.batch_size * self.sequence_length

    def vocabulary(self, existing: Vocabulary | None = None) -> Vocabulary:
        """The vocabulary asked for. `existing` is returned in place of training it again."""
        plain = self._plain_vocabulary(existing.plain if existing else None)
        if existing and plain.fingerprint == existing.plain.fingerprint:
            return existing
        return extended(plain, self.extra_ids)

    def _plain_vocabulary(self, existing: Vocabulary | None) -> Vocabulary:
        parts: Sequence[DataFiles] = self._tasks or [self]
        name = str(self.vocab)
        if self.vocab is not None and not name.isdecimal():
            return named_vocabulary(name)
        folder = next(filter(None, (prepared_folder(part.listed("train")) for part in parts)), None)
        existing = existing or (saved_vocabulary(folder) if folder else None)
        if self.vocab is None:
            return existing or ByteVocabulary()
        if existing is None:
            return train_vocabulary(joined([part.source() for part in parts]), int(name))
        if not isinstance(existing, SentencePieceVocabulary) or existing.size != int(name):
            raise UserError(
                f"A vocabulary of {name} pieces was asked for, but the checkpoint or the prepared "
                f"data has {existing.fingerprint}."
            )
        return existing

    def arrangement(self, vocabulary: Vocabulary, form: Form, rules: int = RULES) -> Arrangement:
        return Arrangement(
            form, vocabulary, self.sequence_length, self.target_length, self.truncate, rules
        )

    def training_rows(
        self, vocabulary: Vocabulary, form: Form = _LANGUAGE_MODEL, rules: int = RULES
    ) -> tuple[Rows, Rows | None]:
        """The rows to train on, and those to evaluate on, if any."""
        arrangement = self.arrangement(vocabulary, form, rules)
        if not self.tasks:
            return self.rows(arrangement)
        if form.kind is Kind.ARRAYS:
            raise UserError("Data.tasks mixes text. Give a model of arrays its files as --data.")
        both = {task.name: task.rows(arrangement) for task in self._tasks}
        weights = [task.weight for task in self.tasks if task.weight]
        mixture = Mixture({name: rows for name, (rows, _) in both.items()}, weights)
        if self.evaluation:
            return mixture, self.held_out_rows(arrangement)
        held = {name: rows for name, (_, rows) in both.items() if rows}
        return mixture, Mixture(held) if held else None

    def first_examples(
        self, vocabulary: Vocabulary, form: Form, count: int
    ) -> Iterator[tuple[str, Example]]:
        """The first few to train on, of each task, with that task's name if it has one."""
        arrangement = self.arrangement(vocabulary, form)
        parts: Sequence[DataFiles] = self._tasks or [self]
        for inputs in parts:
            for example in inputs.first_of(arrangement, count):
                yield getattr(inputs, "name", ""), example

    def evaluation_rows(
        self, vocabulary: Vocabulary, form: Form = _LANGUAGE_MODEL, rules: int = RULES
    ) -> Rows:
        arrangement = self.arrangement(vocabulary, form, rules)
        if self.evaluation or not self.tasks:
            found = self.held_out_rows(arrangement)
        else:
            held = {
                task.name: rows for task in self._tasks if (rows := task.held_out_rows(arrangement))
            }
            found = Mixture(held) if held else None
        if found is None:
            raise UserError("This run has no evaluation data. Name some with --data.")
        return found
