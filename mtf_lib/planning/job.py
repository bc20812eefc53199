"""A training job, apart from where it runs."""

import functools
from contextlib import nullcontext
from dataclasses import dataclass

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.core.layout import Placement
from mtf_lib.core.step import Step
from mtf_lib.data.settings import Data
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.steps import evaluation_step
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.layers.repetition import sketching
from mtf_lib.planning.estimate import Estimate, estimate
from mtf_lib.system.errors import UserError


@dataclass(frozen=True)
class Job:
    """A model with the settings that decide what its steps cost.

    Attributes:
        trains: False stands for a model that is only run, whose step is then that of evaluation.
    """

    model: BaseModel
    update: Update
    data: Data
    objective: LoadedObjective = LoadedObjective()
    trains: bool = True

    def step(self, placement: Placement) -> Step:
        """The training step under a placement."""
        sizes = self.data.batch_size, self.data.sequence_length, self.data.target_length
        if not self.trains:
            return evaluation_step(self.model, placement, *sizes, self.objective)
        return training_step(self.model, self.update, placement, *sizes, self.objective)

    def evaluation_bytes(self, placement: Placement, hardware: Hardware) -> int:
        """What a device needs to evaluate a microbatch, beside the variables."""
        microbatch = self.data.in_microbatches(self.update.microbatches)
        rows = placement.round_up("batch", microbatch.batch_size)
        lengths = microbatch.sequence_length, microbatch.target_length
        with sketching() if self._can_loop else nullcontext():
            step = evaluation_step(self.model, placement, rows, *lengths, self.objective)
        return estimate(step, hardware).working_bytes

    def sketch(self, placement: Placement) -> Step:
        """A training step for quick cost estimates, with repeated layers built once, as a loop.

        It costs nearly what the real step does. A model that cannot loop gets the real step.
        """
        if self._can_loop:
            with sketching():
                return self.step(placement)
        return self.step(placement)

    @functools.cached_property
    def _can_loop(self) -> bool:
        """Whether the step can be built with its layers as a loop, for quicker estimates."""
        try:
            with sketching():
                self.step(Placement())
        except UserError:
            return False
        return True

    def estimate(self, placement: Placement, hardware: Hardware) -> Estimate:
        """The time and the memory of the real training step."""
        return estimate(self.step(placement), hardware)
