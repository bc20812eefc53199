"""Which of a task's data is trained on, and which is evaluated on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from mtf_lib.data.rows import Rows
from mtf_lib.data.tasks import DataFiles
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

Opened = TypeVar("Opened")


@dataclass(frozen=True)
class SplitData(ABC, Generic[Opened]):
    """Gives the rows of some `files`. A subclass says how to open them, and how to make rows."""

    files: DataFiles

    @abstractmethod
    def open(self, setting: str) -> Opened:
        """Reads the files that the setting 'train' or 'evaluation' names."""

    @abstractmethod
    def describe(self, opened: Opened) -> tuple[str, int, str]:
        """The data's name, and its size with a unit, such as ('a.tsv', 200, 'pairs')."""

    @abstractmethod
    def rows(self, opened: Opened, span: range, training: bool) -> Rows:
        """The rows for a `span` of the data, counted in its unit."""

    def all_rows(self, opened: Opened, training: bool) -> Rows:
        """The rows for all of the data."""
        _, size, _ = self.describe(opened)
        return self.rows(opened, range(size), training)

    def _split(self, opened: Opened) -> tuple[range, range]:
        """The spans of the data to train on and to hold out for evaluation, which is its end."""
        name, size, unit = self.describe(opened)
        share = self.files.held_out_share
        cut = int(size * (1 - share))
        if share and not 0 < cut < size:
            raise UserError(f"{name} has {size} {unit}, too few to hold out {share}.")
        return range(cut), range(cut, size)

    def training_rows(self) -> tuple[Rows, Rows | None]:
        """The rows to train on, and those to evaluate on, if any."""
        opened = self.open("train")
        kept, held_out = self._split(opened)
        rows = self.rows(opened, kept, training=True)
        if self.files.evaluation:
            if self.files.holdout:
                log.warning("With evaluation data, the holdout is used for nothing. Set it to 0.")
            return rows, self.held_out_rows()
        return rows, self.rows(opened, held_out, training=False) if held_out else None

    def held_out_rows(self) -> Rows | None:
        """The rows to evaluate on, if any."""
        if self.files.evaluation:
            return self.all_rows(self.open("evaluation"), training=False)
        if not self.files.held_out_share:
            return None
        opened = self.open("train")
        _, held_out = self._split(opened)
        return self.rows(opened, held_out, training=False)
