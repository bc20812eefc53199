"""One device's work in a step, as a list of tasks on values of known sizes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from mtf_lib.compat.tensorflow import tf
from mtf_lib.core.layout import Axes


@dataclass(eq=False)
class Value:
    """The size and type of one device's slice of a tensor.

    Attributes:
        per_row: It belongs to the batch's rows, and not to the weights.
        pending: The mesh axes over which it is still to be summed.
    """

    elements: int
    dtype: tf.DType
    per_row: bool
    pending: Axes = ()

    @property
    def size(self) -> int:
        """Its number of bytes."""
        return self.elements * self.dtype.size


@dataclass(eq=False)
class Task:
    """One operation of a compiled step.

    Attributes:
        kind: 'cheap' if a compiler fuses it with its neighbours, 'pass' if it is a pass over
            memory of its own, 'product', 'same' for a barrier that gives its input out again,
            'loop', or the name of a collective.
        flops: The floating-point operations of one device.
        axes: For a collective, the mesh axes that it goes over.
        sent: For a collective, the larger of the bytes that a device gives and gets.
        body: For a loop, the work of one iteration.
        turns: For a loop, the number of iterations.
        model_flops: The operations of all devices, without those that are done again or by several.
    """

    kind: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    flops: int = 0
    axes: Axes = ()
    sent: int = 0
    body: "Work | None" = None
    turns: int = 1
    model_flops: int = 0


@dataclass
class Work:
    """The tasks of a step or of a loop's body, in order, and the values that it gives."""

    tasks: list[Task] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @property
    def model_flops(self) -> int:
        """The sum of its tasks' `model_flops`, with every iteration of each loop."""
        return sum(
            task.turns * task.body.model_flops if task.body else task.model_flops
            for task in self.tasks
        )

    def prune(self) -> None:
        """Removes the tasks that its outputs do not need."""
        wanted = set(self.outputs)
        needed = []
        for task in reversed(self.tasks):
            if not wanted.isdisjoint(task.outputs):
                needed.append(task)
                wanted.update(task.inputs)
        self.tasks = needed[::-1]

    def take_loop_invariants(self, parameters: Iterable[Value]) -> list[Task]:
        """Removes and gives the collectives that a compiler moves out of a loop, and their sources.

        Those are the ones that depend neither on the body's `parameters` nor on a barrier.
        """
        varying = set(parameters)
        invariant = Work()
        for task in self.tasks:
            if task.kind == "same" or not varying.isdisjoint(task.inputs):
                varying.update(task.outputs)
                continue
            invariant.tasks.append(task)
            if task.axes:
                invariant.outputs += task.outputs
        invariant.prune()
        moved = set(invariant.tasks)
        self.tasks = [task for task in self.tasks if task not in moved]
        return invariant.tasks
