"""A memory of slots that are addressed by content, and written once a chunk."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.variables import Normal, weight
from mtf_lib.layers.context import Context, Output, State
from mtf_lib.layers.linear import linear
from mtf_lib.layers.recurrence import recur
from mtf_lib.system.settings import Count, Positive, Settings

_EPSILON = 1e-6


def _unit_length(x: mtf.Tensor, features: mtf.Dimension) -> mtf.Tensor:
    return x * mtf.rsqrt(mtf.reduce_sum(mtf.square(x), reduced_dim=features) + _EPSILON)


@dataclass(frozen=True)
class NeuralMemory(Settings):
    """Reads what the example's earlier chunks have written, which starts from learned slots.

    A token's address w is the softmax of `sharpness` times the cosines of its query and the slots
    M. After each chunk, M becomes its tokens' mean of `(1 - e w) M + w c`, with an erase gate e and
    a candidate c.

    Attributes:
        num_slots: The slots of the memory.
        slot_size: The numbers of a slot.
        chunk_size: The tokens of a chunk, after each of which the slots are written.
        sharpness: Multiplies the cosines by which a slot is addressed.
    """

    num_slots: Count = 16
    slot_size: Count = 64
    chunk_size: Count = 64
    sharpness: Positive = 8.0

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Maps [..., d_model] to the same. Its state is the slots, and the chunk's sums so far."""
        context.refuse_pages(self)
        d_model = x.shape[-1]
        slots = mtf.Dimension("_slots", self.num_slots)
        width = mtf.Dimension("slot_width", self.slot_size)

        def project(name: str, outputs: mtf.Dimension) -> mtf.Tensor:
            return mtf.to_float(linear(x, name, [d_model], [outputs], use_bias=True))

        def step(old: State, token: State) -> tuple[State, mtf.Tensor]:
            memory, erased, written = old
            query, erase, candidate, position = token
            goes_on = mtf.not_equal(mtf.mod(position, self.chunk_size), 0)
            rewritten = memory + (written - memory * erased) / self.chunk_size
            memory = ops.select(goes_on, memory, rewritten)
            cosine = mtf.reduce_sum(_unit_length(memory, width) * query, reduced_dim=width)
            address = mtf.softmax(cosine * self.sharpness, slots)
            erased = ops.select(goes_on, erased, 0) + erase * address
            written = ops.select(goes_on, written, 0) + address * candidate
            return (memory, erased, written), mtf.reduce_sum(memory * address, reduced_dim=slots)

        tokens = (
            _unit_length(project("query", width), width),
            mtf.sigmoid(project("erase", slots)),
            mtf.relu(project("candidate", width)),
            context.tokens.position,
        )
        memory = weight(x.mesh, "slots", [slots, width], Normal(1.0), use="position_table")
        first = memory, mtf.zeros(x.mesh, [slots]), mtf.zeros(x.mesh, [slots, width])
        state, read = recur(step, first, tokens, context, state)
        y = linear(mtf.cast(read, x.dtype), "output", [width], [d_model])
        return Output(y, state if context.cache_size else ())
