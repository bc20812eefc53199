"""What the jobs ask of a runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from mtf_lib.checkpoint.slices import Index, Slice, whole_arrays
from mtf_lib.cluster.hosts import Hosts
from mtf_lib.core.layout import Placement
from mtf_lib.core.step import Step
from mtf_lib.core.variable import Variable
from mtf_lib.runners.prefetch import InputWait
from mtf_lib.system.errors import UserError

Arrays = Mapping[str, np.ndarray]


class Advance(Protocol):
    """Runs a step on the next batches."""

    def __call__(self, count: int, ahead: int = 0) -> list[Arrays]:
        """Gives the outputs of the next `count` steps.

        A runner that `runs_ahead` also starts `ahead` more, whose outputs a later call must fetch.
        """


class Runner(ABC):
    """Holds the variables on the devices, and runs steps on them."""

    # The fewest steps worth starting at once.
    min_steps_at_once = 1
    # Whether its devices gain from being given steps before the last ones' outputs are read.
    runs_ahead = False
    # Whether it has `call_keeping`.
    keeps_arrays = False

    def __init__(self, placement: Placement, hosts: Hosts | None = None) -> None:
        """Sets up what all runners share. A runner holds variables on devices, and runs steps.

        `placement` is the mesh of devices, and how tensors are split over it. `hosts` are the job's
        processes, by default this one alone.
        """
        self.placement = placement
        self.hosts = hosts or Hosts()
        self.input_wait = InputWait()

    @property
    @abstractmethod
    def device_kind(self) -> str:
        """'cpu', or an accelerator's name."""

    @abstractmethod
    def describe(self) -> str:
        """The devices in use, in words."""

    @abstractmethod
    def initialize(self, variables: Sequence[Variable], seed: int) -> None:
        """Gives these variables their initial values, drawn with the random `seed`."""

    @abstractmethod
    def restore(
        self, variables: Sequence[Variable], read: Callable[[str, Index], np.ndarray]
    ) -> None:
        """Sets these variables from `read(name, index)`, asking only for the parts on this host.

        `read` gives the part of a saved variable that `index`, a tuple of slices, selects.
        """

    @abstractmethod
    def snapshot(self, names: Collection[str] | None = None) -> list[Slice]:
        """Copies of the parts of variables that this host should save. No two hosts' overlap.

        With `names`, only those variables are copied.
        """

    @abstractmethod
    def running(self, step: Step, batches: Iterable[Arrays]) -> AbstractContextManager[Advance]:
        """A context that gives a function `advance(count)`, to run the graph `step` on `batches`.

        Each call runs it on the next `count` batches, and returns a list of their outputs. Only one
        step may be running at a time.
        """

    @abstractmethod
    def tracing(self, folder: str) -> AbstractContextManager[object]:
        """Writes a profile of what this host does meanwhile, into a local folder."""

    def prepare(self, step: Step) -> None:  # noqa: B027
        """Compiles a step now, if that can be done apart from running it."""

    def expect(self, step: Step) -> None:  # noqa: B027
        """Announces a step, so that it may be compiled while data and weights are read."""

    def whole_variables(self) -> dict[str, np.ndarray]:
        """A whole copy of each variable, by name. All hosts of the job must call this together."""
        return whole_arrays(self.snapshot())

    def local_rows(self, batch_size: int) -> Sequence[int]:
        """The rows of a batch that this host's devices read. The others may be left as zeros."""
        return range(batch_size)

    def run(self, step: Step, batch: Arrays) -> Arrays:
        """Runs a step once, and returns its outputs."""
        with self.running(step, [batch]) as advance:
            (outputs,) = advance(1)
            return outputs

    def call(self, step: Step, batch: Arrays) -> Arrays:
        """Runs a step that changes no variable on one batch, and returns its outputs.

        A runner whose steps are slow to start overrides this, to keep the step ready for the next
        call.
        """
        return self.run(step, batch)

    def call_keeping(self, step: Step, batch: Arrays, kept: dict[str, Any]) -> Arrays:
        """Runs a step whose updates are no variables, but arrays that stay on the devices.

        They go into `kept`, in the place of any of the same names. An input that `batch` lacks
        comes from there too, and starts as zeros.
        """
        raise UserError("Decoding step by step needs the xla runner, on one host.")

    def close(self) -> None:  # noqa: B027
        """Lets go of the variables, and of the compiled steps."""
