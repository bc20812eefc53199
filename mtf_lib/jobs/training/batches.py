"""The inputs of each training step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.core.step import Step
from mtf_lib.data.arrays import as_dtype
from mtf_lib.data.rows import Rows
from mtf_lib.interfaces.objective import Objective
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.runners.base import Arrays
from mtf_lib.system.errors import UserError


@dataclass(frozen=True)
class TrainingBatches:
    """Batches from the endless shuffled stream of `rows`, or drawn by an objective on policy.

    Attributes:
        samples: What the objective has given, with its last batch, to be logged.
    """

    run: LoadedRun
    objective: Objective
    step: Step
    rows: Rows
    batch_size: int
    total_steps: int
    samples: list[Mapping[str, Any]] = field(default_factory=list)

    def _counters(self, step: int) -> dict[str, np.ndarray]:
        """The inputs that a step takes beside its batch, after that many updates."""
        counters = {"seed": self.run.seed, "step": step, "total_steps": self.total_steps}
        return {name: np.asarray(value) for name, value in counters.items()}

    def _drawn(self, progress: Progress) -> Arrays:
        """The next step's inputs for an on-policy objective, which makes them with the model.

        The objective's `draw_batch` is given the data's next batch, and its result is checked
        against the names, types and shapes that the step takes.
        """
        every_row = range(self.batch_size)
        batch = next(self.rows.shuffled(self.batch_size, every_row, self.run.seed, progress.rows))
        drawn = self.objective.draw_batch(self.run, batch, progress.step)
        method = f"{type(self.objective).__name__}.draw_batch"
        inputs = self._counters(progress.step)
        for name, tensor in self.step.inputs.items():
            if name in inputs:
                continue
            if not isinstance(drawn, Mapping) or name not in drawn:
                raise UserError(f"{method} must return a dict of arrays, with '{name}' among them.")
            inputs[name] = as_dtype(drawn[name], tensor.dtype.name, f"'{name}' of {method}")
            if list(inputs[name].shape) != tensor.shape.to_integer_list:
                raise UserError(
                    f"'{name}' of {method} has the shape {list(inputs[name].shape)}, not "
                    f"{tensor.shape}."
                )
        self.samples[:] = drawn.get("samples", ())
        return inputs

    def upto(self, progress: Progress, end: int) -> tuple[Iterator[Arrays], int]:
        """The inputs of the training steps from `progress` on, and the step number that they reach.

        That is `end`, except that an on-policy objective gives one batch at a time, since each is
        made with the latest weights.
        """
        if self.objective.on_policy:
            return iter([self._drawn(progress)]), progress.step + 1
        places = self.run.runner.local_rows(self.batch_size)
        batches = self.rows.shuffled(self.batch_size, places, self.run.seed, progress.rows)
        numbered = zip(range(progress.step, end), batches, strict=False)
        return (batch | self._counters(step) for step, batch in numbered), end
