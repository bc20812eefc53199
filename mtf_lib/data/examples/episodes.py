"""Examples that are steps in an environment, which training plays for itself."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtf_lib.data.examples.arrays import ArrayExamples
from mtf_lib.data.features import Example, HostBatch
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.tasks import DataFiles
from mtf_lib.system.errors import UserError

EPISODE = "episode"


class EpisodeRows(Rows):
    """Only the numbers of some episodes."""

    def __init__(self, count: int, name: str) -> None:
        self._count = count
        self.fingerprint = f"{count} episodes of {name}"

    def __len__(self) -> int:
        return self._count

    def epochs(self, rows: int) -> None:
        """Play has none."""

    def examples(self, row: int, draw: Sequence[int] = ()) -> list[Example]:
        return [{EPISODE: np.asarray(row)}]

    def _batch(self, batch_size: int, rows: Mapping[int, Iterable[Example]]) -> HostBatch:
        """A last batch is short, and has no padding."""
        return {EPISODE: np.array([example[EPISODE] for (example,) in rows.values()])}


@dataclass(frozen=True)
class EpisodeExamples(ArrayExamples):
    """A row is one instance of the `environment`. `arrays` are what a step takes of its play."""

    medium = "episodes"
    description = "steps in an environment"

    environment: str = ""
    eval_episodes: int = 0

    def training_rows(self, data: DataFiles, row_format: RowFormat) -> tuple[Rows, Rows | None]:
        return EpisodeRows(1, self.environment), self.held_out_rows(data, row_format)

    def rows_in_memory(
        self, given: Any, data: DataFiles, row_format: RowFormat, training: bool
    ) -> Rows:
        """None stands for the environment. Observations are for `predict`."""
        if given is None:
            return EpisodeRows(1 if training else max(self.eval_episodes, 1), self.environment)
        if len(self.arrays) > 1:
            raise UserError("A policy learns from its environment, so give None as the data.")
        return super().rows_in_memory(given, data, row_format, training)

    def held_out_rows(self, data: DataFiles, row_format: RowFormat) -> Rows | None:
        if data.train or data.evaluation or data.holdout:
            raise UserError(
                "A policy learns from its --environment, so it takes no data. See "
                "Environment.eval_episodes."
            )
        return EpisodeRows(self.eval_episodes, self.environment) if self.eval_episodes else None
