"""Examples that are whatever arrays a model names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.data.arrays import ArrayRows, DatasetRows, npz_rows
from mtf_lib.data.examples.base import Examples
from mtf_lib.data.features import REAL, Feature
from mtf_lib.data.images.rows import ImageRows
from mtf_lib.data.in_memory import name_in_messages
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.tasks import DataFiles

_Self = TypeVar("_Self", bound="ArrayExamples")


@dataclass(frozen=True)
class ArrayExamples(Examples):
    """Each example has the same `arrays`, and a row of a batch to itself. Files are `.npz`."""

    medium = "arrays"
    description = "no text, but the arrays that a user's model names"

    arrays: tuple[Feature, ...]

    @property
    def count_names(self) -> tuple[str, ...]:
        """The unit that the logs count in: examples, since a loss is averaged over those."""
        return ("examples",)

    def features(self, length: int = 1, target_length: int | None = None) -> list[Feature]:
        """An example's arrays, and the flag REAL, which is false in rows that only fill a batch."""
        return [*self.arrays, Feature(REAL, (), "bool")]

    def mask(self, batch: Mapping[str, mtf.Tensor]) -> mtf.Tensor:
        """[batch]: true for each real example, and false for the rows that only fill the batch."""
        return batch[REAL]

    def only(self: _Self, features: Sequence[Feature]) -> _Self:
        """This example format with just the arrays `features`, to predict without labels."""
        return replace(self, arrays=tuple(features))

    def _read(self, data: DataFiles, setting: str) -> ArrayRows | ImageRows:
        """The rows of the files that the setting 'train' or 'evaluation' names."""
        return npz_rows(data.listed(setting), self.arrays)

    def training_rows(self, data: DataFiles, row_format: RowFormat) -> tuple[Rows, Rows | None]:
        """The rows to train on, and any to evaluate on: their own files, or the held-out share."""
        rows = self._read(data, "train")
        if data.holdout and not data.evaluation:
            return rows.holding_out(data.holdout)
        return rows, self.held_out_rows(data, row_format)

    def held_out_rows(self, data: DataFiles, row_format: RowFormat) -> Rows | None:
        """The rows of the evaluation files, or else the held-out share of training's, or None."""
        if data.evaluation:
            return self._read(data, "evaluation")
        if not data.holdout:
            return None
        _, held_out = self.training_rows(data, row_format)
        return held_out

    def rows_in_memory(
        self, given: Any, data: DataFiles, row_format: RowFormat, training: bool
    ) -> Rows:
        """The rows of `given`, which is a dict of arrays or a `tf.data.Dataset`.

        `training` only decides what messages call the data. `data` and `row_format`, the settings
        for files and for text, are unused.
        """
        name = name_in_messages(training)
        if isinstance(given, Mapping):
            return ArrayRows([given], self.arrays, name)
        return DatasetRows(given, self.arrays, name)
