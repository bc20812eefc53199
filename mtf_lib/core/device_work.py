"""One device's work in a step, as a list of instructions on values of known sizes."""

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
        """The number of bytes that this slice of a tensor takes on one device."""
        return self.elements * self.dtype.size


@dataclass(eq=False)
class Instruction:
    """One operation of a compiled step.

    Attributes:
        kind: 'cheap' if a compiler fuses it with its neighbours, 'pass' if it is a pass over
            memory of its own, 'product', 'same' for a barrier that gives its input out again,
            'loop', or the name of a collective.
        flops: The floating-point operations of one device.
        axes: For a collective, the mesh axes that it goes over.
        sent: For a collective, the larger of the bytes that a device gives and gets.
        body: For a loop, the work of one iteration.
        iterations: For a loop, the number of iterations.
        useful_iterations: For a loop, how often its body's `model_flops` count.
        model_flops: The operations of all devices, without those that are done again or by several.
        is_eight_bit: It is a product in int8 or FP8.
    """

    kind: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    flops: int = 0
    axes: Axes = ()
    sent: int = 0
    body: "Work | None" = None
    iterations: int = 1
    useful_iterations: int = 1
    model_flops: int = 0
    is_eight_bit: bool = False


@dataclass
class Work:
    """The instructions of a step or of a loop's body, in order, and the values that it gives."""

    instructions: list[Instruction] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @property
    def model_flops(self) -> int:
        """The useful FLOPs of all devices, counting every iteration of each loop.

        Recomputed work, and work that several devices duplicate, counts once.
        """
        return sum(
            instruction.useful_iterations * instruction.body.model_flops
            if instruction.body
            else instruction.model_flops
            for instruction in self.instructions
        )

    def prune(self) -> None:
        """Eliminates dead code: removes the instructions that `self.outputs` do not depend on."""
        wanted = set(self.outputs)
        needed = []
        for instruction in reversed(self.instructions):
            if not wanted.isdisjoint(instruction.outputs):
                needed.append(instruction)
                wanted.update(instruction.inputs)
        self.instructions = needed[::-1]

    def take_loop_invariants(self, parameters: Iterable[Value]) -> list[Instruction]:
        """Removes and returns a loop body's invariant collectives and what feeds them, in order.

        This models a compiler's hoisting. An instruction is invariant if it depends neither on
        `parameters`, the values that change each iteration, nor on a barrier (kind 'same').
        """
        varying = set(parameters)
        invariant = Work()
        for instruction in self.instructions:
            if instruction.kind == "same" or not varying.isdisjoint(instruction.inputs):
                varying.update(instruction.outputs)
                continue
            invariant.instructions.append(instruction)
            if instruction.axes:
                invariant.outputs += instruction.outputs
        invariant.prune()
        moved = set(invariant.instructions)
        self.instructions = [
            instruction for instruction in self.instructions if instruction not in moved
        ]
        return invariant.instructions
