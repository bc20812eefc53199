"""Examples that are a picture, a question about it, and its answers."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtf_lib.data.examples.arrays import ArrayExamples
from mtf_lib.data.examples.base import Classes
from mtf_lib.data.features import IMAGE, Example, HostBatch
from mtf_lib.data.images.pictures import decode_image, fitted
from mtf_lib.data.images.sources import image_bytes
from mtf_lib.data.readers.media_tables import MediaFile, media_records
from mtf_lib.data.reading import Notes, Reading
from mtf_lib.data.records import Record
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows, array_batch, read_in_threads
from mtf_lib.data.splitting import SplitData
from mtf_lib.data.tasks import DataFiles
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

QUESTION = "question"
QUESTION_LENGTH = "question_length"
ANSWERS = "answers"
MAX_ANSWERS = 10
# In `answers`: a place that is not used, and an answer that is none of the model's.
NO_ANSWER = -1
UNKNOWN_ANSWER = -2
_COLUMNS = (
    ("image", "file_name", "path", "file", "filename", "image_path"),
    ("question",),
    ("answers", "answer", "label"),
)


class Question(NamedTuple):
    """A picture, what is asked of it, and what each annotator has answered."""

    where: str
    image: MediaFile
    text: str
    answers: Sequence[str] = ()


def _answers(record: Record, column: str) -> list[str]:
    """One answer, a list of them or of VQA's dicts, or in a table several that '|' parts."""
    value = record.values[column]
    if not isinstance(value, list):
        value = record.text(column, numbers_too=True).split("|")
    texts = (str(x.get("answer", "") if isinstance(x, Mapping) else x) for x in value)
    answers = [" ".join(text.lower().split()) for text in texts if text.strip()]
    if not 0 < len(answers) <= MAX_ANSWERS:
        raise UserError(f"{record.where}: '{column}' needs 1 to {MAX_ANSWERS} answers.")
    return answers


def read_questions(patterns: Sequence[str], reading: Reading, answered: bool) -> list[Question]:
    """The rows of some tables of pictures and questions, with their answers if they are wanted."""
    if not patterns:
        raise UserError("This model needs --data: a table of images, questions and answers.")
    notes = Notes()
    questions = []
    for pattern in patterns:
        rows = media_records(pattern, _COLUMNS[: 2 + answered], reading, notes)
        for file, record, (text, *rest) in rows:
            answers = _answers(record, *rest) if answered else ()
            questions.append(Question(record.where, file, record.text(text).strip(), answers))
    if not questions:
        raise UserError(f"{patterns[0]} holds no question.")
    if empty := [x.where for x in questions if not x.text]:
        log.warning("%d question(s) are empty. The first is at %s.", len(empty), empty[0])
    return questions


@dataclass(frozen=True)
class QuestionExamples(ArrayExamples):
    """Its `arrays` are among the image, the question's tokens, their count, and the answers.

    Attributes:
        labels: The answers that the model can give. If it has none yet, a new run takes the
            `most_labels` commonest of its data.
    """

    medium = "questions"
    description = "a picture, a question and its answers"

    labels: tuple[str, ...] = ()
    has_own_labels: bool = False
    most_labels: int = 3000

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.labels

    def classes_for_a_new_run(
        self, data: DataFiles, inherited: bool, suggested: Sequence[str] = ()
    ) -> Classes | None:
        if self.has_own_labels and not inherited:
            return None
        questions = read_questions(data.listed("train"), data.reading(), answered=True)
        counts = Counter(answer for question in questions for answer in question.answers)
        if len(counts) < 2:
            raise UserError(f"Every answer of {data.listed('train')[0]} is '{min(counts)}'.")
        commonest = sorted(answer for answer, _ in counts.most_common(self.most_labels))
        return None if self.has_own_labels and set(commonest) <= set(self.labels) else commonest

    def training_rows(self, data: DataFiles, row_format: RowFormat) -> tuple[Rows, Rows | None]:
        return _QuestionData(data, self, row_format).training_rows()

    def held_out_rows(self, data: DataFiles, row_format: RowFormat) -> Rows | None:
        return _QuestionData(data, self, row_format).held_out_rows()


class QuestionRows(Rows):
    """Questions, one to a row. Answers that the model lacks, and cut questions, are counted."""

    def __init__(
        self, questions: Sequence[Question], examples: QuestionExamples, row_format: RowFormat
    ) -> None:
        self._questions = questions
        self._features = examples.arrays
        self._shapes = {x.name: x.shape for x in examples.arrays}
        self._numbers = {label: number for number, label in enumerate(examples.labels)}
        self._ids = row_format.vocabulary.encode_all([x.text for x in questions])
        (room,) = self._shapes[QUESTION]
        too_long = [x for x, ids in zip(questions, self._ids, strict=True) if len(ids) > room]
        if too_long and row_format.truncate == "error":
            raise UserError(f"{too_long[0].where}: the question has more than {room} tokens.")
        if too_long:
            log.warning("%d question(s) are cut to sequence_length, %d.", len(too_long), room)
        kept = slice(-room, None) if row_format.truncate == "start" else slice(room)
        self._ids = [ids[kept] for ids in self._ids]
        if unknown := sum(x not in self._numbers for q in questions for x in q.answers):
            log.warning("%d answer(s) are none of the model's, and count as missed.", unknown)
        digest = hashlib.sha256(ascii(examples).encode())
        for x in questions:
            digest.update(ascii((x.image.name.rpartition("/")[2], x.text, x.answers)).encode())
        self.fingerprint = digest.hexdigest()[:32]

    def __len__(self) -> int:
        return len(self._questions)

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        question, ids = self._questions[row], self._ids[row]
        file = question.image
        content = file.content() if file.content else image_bytes(file.name)
        image = decode_image(content, file.name)
        answers = [self._numbers.get(answer, UNKNOWN_ANSWER) for answer in question.answers]
        yield {
            IMAGE: fitted(image, self._shapes[IMAGE]),
            QUESTION: np.pad(ids, (0, self._shapes[QUESTION][0] - len(ids))),
            QUESTION_LENGTH: np.asarray(len(ids)),
            ANSWERS: np.array(answers + [NO_ANSWER] * (MAX_ANSWERS - len(answers))),
        }

    def _batch(self, batch_size: int, rows: Mapping[int, Iterable[Example]]) -> HostBatch:
        return array_batch(self._features, batch_size, read_in_threads(rows))


@dataclass(frozen=True)
class _QuestionData(SplitData[list[Question]]):
    """Some `files` of questions."""

    examples: QuestionExamples
    row_format: RowFormat

    def open(self, setting: str) -> list[Question]:
        is_answered = any(x.name == ANSWERS for x in self.examples.arrays)
        return read_questions(self.files.listed(setting), self.files.reading(), is_answered)

    def describe(self, opened: list[Question]) -> tuple[str, int, str]:
        return "The data", len(opened), "questions"

    def rows(self, opened: list[Question], span: range, training: bool) -> Rows:
        return QuestionRows(opened[span.start : span.stop], self.examples, self.row_format)
