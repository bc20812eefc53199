"""A recurrent network with a continuous stack, queue or deque (Grefenstette et al., 2015)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ops import indices
from mtf_lib.core.variables import scope
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.pair_model import Encoded, PairModel
from mtf_lib.system.settings import Count, OneOf

State = tuple[mtf.Tensor, ...]


def _strength_before(strengths: Sequence[mtf.Tensor], end: int, is_queue: bool) -> list[mtf.Tensor]:
    """For each slot, the total strength that lies between it and one end of the memory."""
    before = []
    for side, strength in enumerate(strengths):
        slots = strength.shape[-1]
        newer = mtf.cumsum(strength, slots, exclusive=True)
        older = mtf.reduce_sum(strength, reduced_dim=slots) - newer - strength
        if side != end:
            before.append(older + mtf.reduce_sum(strengths[end], reduced_dim=slots))
        else:
            before.append(older if is_queue else newer)
    return before


def _pushed(slots: mtf.Tensor, new: mtf.Tensor) -> mtf.Tensor:
    """`slots` with `new` as the first, and without the last, which has never been filled."""
    dim = slots.shape.get_dim_by_name("_slots")
    first = mtf.to_float(mtf.equal(indices(new.mesh, dim), 0))
    return mtf.shift(slots, 1, dim, wrap=False) + new * first


def operate(
    strengths: Sequence[mtf.Tensor],
    values: Sequence[mtf.Tensor],
    controls: Sequence[State],
    is_queue: bool,
) -> tuple[State, State, State]:
    """Pops, pushes and reads. Gives the new strengths, the new values, and what is read.

    Each sequence has an entry for each end: one for a stack or a queue, and two for a deque. An
    end's slots hold what was pushed there, the newest first. Its controls are (pop, push, value).
    """
    for end, (pop, _, _) in enumerate(controls):
        pairs = zip(strengths, _strength_before(strengths, end, is_queue), strict=True)
        strengths = [mtf.relu(strength - mtf.relu(pop - before)) for strength, before in pairs]
    strengths = [_pushed(x, push) for x, (_, push, _) in zip(strengths, controls, strict=True)]
    values = [_pushed(x, value) for x, (_, _, value) in zip(values, controls, strict=True)]
    reads = []
    for end, (_, _, like) in enumerate(controls):
        sides = zip(strengths, _strength_before(strengths, end, is_queue), values, strict=True)
        terms = [
            mtf.einsum([strength - mtf.relu(strength - mtf.relu(1 - before)), value], like.shape)
            for strength, before, value in sides
        ]
        reads.append(mtf.add_n(terms))
    return tuple(strengths), tuple(values), tuple(reads)


@dataclass(frozen=True, kw_only=True)
class NeuralStack(PairModel):
    """A tanh network reads a token and the memory, and then pops and pushes by fractions.

    The encoder's last state, with its memory, starts the decoder. There is a slot for every token.
    The recurrence is in float32.

    Attributes:
        memory: The kind of memory.
        units: Those of the recurrent network.
        slot_size: The features of a value in the memory.
    """

    memory: Annotated[str, OneOf("stack", "queue", "deque")] = "stack"
    units: Count = 256
    slot_size: Count = 64

    @property
    def _ends(self) -> int:
        return 2 if self.memory == "deque" else 1

    def _step(self, state: State, token: mtf.Tensor) -> tuple[State, mtf.Tensor]:
        """The state is the hidden values, and then each end's strengths, values and read."""
        hidden, *of_ends = state
        strengths, values, reads = (of_ends[n * self._ends :][: self._ends] for n in range(3))
        units = hidden.shape[-1]
        x = join([token, hidden, *reads], "_inputs")
        hidden = mtf.tanh(linear(x, "recurrent", [x.shape[-1]], [units], use_bias=True))

        def emit(name: str, *outputs: mtf.Dimension) -> mtf.Tensor:
            return linear(hidden, name, [units], outputs, use_bias=True)

        controls = [
            (
                # A network that pops much from the start learns to ignore its memory.
                mtf.sigmoid(emit(f"pop_{end}") - 1),
                mtf.sigmoid(emit(f"push_{end}")),
                mtf.tanh(emit(f"value_{end}", read.shape[-1])),
            )
            for end, read in enumerate(reads)
        ]
        memory = operate(strengths, values, controls, self.memory == "queue")
        return (hidden, *memory[0], *memory[1], *memory[2]), hidden

    def _run(
        self, name: str, ids: mtf.Tensor, first: State, forward: Pass
    ) -> tuple[State, mtf.Tensor]:
        with scope(name):
            x = mtf.to_float(forward.context.dropout(self.embed(ids), self.dropout_rate))
        return forward.recur(name, self._step, first, x)

    def encode(self, ids: mtf.Tensor, forward: Pass) -> Encoded:
        """Reads the input into an empty memory."""
        slots = mtf.Dimension("_slots", ids.shape[-1].size)
        width = mtf.Dimension("slot_width", self.slot_size)
        of_ends = [dims for dims in ([slots], [slots, width], [width]) for _ in range(self._ends)]
        shapes = [[mtf.Dimension("_units", self.units)], *of_ends]
        first = tuple(mtf.zeros(ids.mesh, shape) for shape in shapes)
        state, outputs = self._run("encoder", ids, first, forward)
        return Encoded(outputs, forward.is_real, state)

    def decode(self, ids: mtf.Tensor, encoded: Encoded, forward: Pass) -> mtf.Tensor:
        """Goes on from the encoder's state, with an empty slot more for each target."""
        more = [0, forward.context.cache_size or ids.shape[-1].size]
        first = tuple(
            mtf.pad(x, more, "_slots") if "_slots" in x.shape.dimension_names else x
            for x in encoded.state
        )
        _, hidden = self._run("decoder", ids, first, forward)
        outputs = mtf.Dimension("_outputs", self.units)
        return mtf.tanh(
            linear(hidden, "decoder/output", [hidden.shape[-1]], [outputs], use_bias=True)
        )
