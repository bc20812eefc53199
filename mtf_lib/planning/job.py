"""A training job, apart from where it runs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.core.layout import Placement
from mtf_lib.core.stacking import CannotLoop
from mtf_lib.core.step import Step
from mtf_lib.data.settings import Data
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.steps import evaluation_step
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.layers.repetition import sketching
from mtf_lib.layers.stack import Stack
from mtf_lib.planning.estimate import Estimate, estimate
from mtf_lib.planning.savings import Savings, stacks_of, with_stacks


def _sketched(build: Callable[[], Step]) -> Step:
    """Builds a step with its layers as a loop, or if they cannot loop, one by one."""
    with suppress(CannotLoop), sketching():
        return build()
    return build()


def _changed(stack: Stack, changes: dict[str, Any]) -> Stack:
    """A stack with those of `changes` that its class leaves open."""
    open_settings = {x.name for x in fields(stack) if x.init}
    return replace(stack, **{name: x for name, x in changes.items() if name in open_settings})


@dataclass(frozen=True)
class Job:
    """A model with the settings that decide what its steps cost.

    Attributes:
        trains: False stands for a model that is only run, whose step is then that of evaluation.
        decodes: It generates text while it trains, for which every device needs all the layers.
    """

    model: BaseModel
    update: Update
    data: Data
    objective: LoadedObjective = LoadedObjective()
    trains: bool = True
    decodes: bool = False

    def saving(self, savings: Savings) -> "Job":
        """The same job with those changes to its settings."""
        of_stacks = {"recompute": savings.recompute, "stage_rounds": savings.stage_rounds}
        changes = {name: x for name, x in of_stacks.items() if x is not None}
        stacks = {name: _changed(x, changes) for name, x in stacks_of(self.model).items()}
        update = replace(self.update, microbatches=savings.microbatches or self.update.microbatches)
        return replace(self, model=with_stacks(self.model, stacks), update=update)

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
        step = _sketched(
            lambda: evaluation_step(self.model, placement, rows, *lengths, self.objective)
        )
        return estimate(step, hardware).working_bytes

    def sketch(self, placement: Placement) -> Step:
        """A training step for quick cost estimates, with repeated layers built once, as a loop.

        It costs nearly what the real step does. A model that cannot loop gets the real step.
        """
        return _sketched(lambda: self.step(placement))

    def estimate(self, placement: Placement, hardware: Hardware) -> Estimate:
        """The time and the memory of the real training step."""
        return estimate(self.step(placement), hardware)
