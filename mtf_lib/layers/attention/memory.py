"""Transformer-XL's attention (Dai et al., 2019): to a chunk, and to a memory of earlier ones."""

from dataclasses import dataclass, field, replace

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.layers.attention.key_values import KeyValues
from mtf_lib.layers.attention.local import LocalAttention
from mtf_lib.layers.attention.mask import Mask
from mtf_lib.layers.context import Context, Output, State
from mtf_lib.layers.tokens import Tokens
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, CountOrZero


def _twice(x: mtf.Tensor) -> mtf.Tensor:
    return mtf.concat([x, x], "memory_length")


@dataclass(frozen=True, kw_only=True)
class MemoryAttention(LocalAttention):
    """A token sees its own chunk so far, and the `memory_size` tokens before that chunk.

    No gradient flows into those. All the chunks of a row are computed together, which gives what
    taking them in order would, and leaves no state for a checkpoint to hold.

    Attributes:
        chunk_size: The tokens of a chunk.
        memory_size: The tokens before its chunk that a token also sees.
    """

    radius: int = field(default=0, init=False)
    chunk_size: Count = 64
    memory_size: CountOrZero = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "radius", self.chunk_size + self.memory_size)

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Maps [..., d_model] to the same. Its decoding state is the latest keys and values."""
        context.refuse_pages(self)
        if context.bidirectional:
            raise UserError("MemoryAttention is for a causal stack.")
        return super().__call__(x, context, state)

    def _chunk_start(self, queries: Tokens) -> mtf.Tensor:
        return queries.position - mtf.mod(queries.position, self.chunk_size)

    def _mask(
        self, queries: Tokens, keys: Tokens, context: Context, same_tokens: bool = False
    ) -> Mask:
        """The causal mask, without the keys that lie before the memory."""
        is_remembered = mtf.less_equal(self._chunk_start(queries) - self.memory_size, keys.position)
        mask = super()._mask(queries, keys, context, same_tokens)
        return replace(mask, condition=is_remembered)

    def _key_values(self, x: mtf.Tensor, context: Context) -> KeyValues:
        """In training, each is twice as wide: as its own chunk reads it, and as later ones do."""
        own = super()._key_values(x, context)
        if not context.training:
            return own
        remembered = super()._key_values(mtf.stop_gradient(x), context)
        pairs = zip(own.tensors, remembered.tensors, strict=True)
        return KeyValues.from_tensors(mtf.concat([a, b], a.shape[-1].name) for a, b in pairs)

    def _attend(
        self, query: mtf.Tensor, key_values: KeyValues, mask: Mask, context: Context
    ) -> mtf.Tensor:
        """In training, lists each key in both its forms, of which the mask shows a query one."""
        memory = key_values if key_values.is_memory else key_values.as_memory()
        if not context.training:
            return super()._attend(query, memory, mask, context)
        size = memory.memory_length.size
        memory = memory.mapped(lambda x: mtf.concat(mtf.split(x, x.shape[-1], 2), "memory_length"))
        keys = mask.keys.mapped(_twice, _twice(mask.keys.index))
        is_second_form = mtf.greater_equal(ops.indices(query.mesh, memory.memory_length), size)
        is_earlier = mtf.greater(self._chunk_start(mask.queries), keys.position)
        mask = self._mask(mask.queries, keys, context)
        condition = mtf.logical_and(mask.condition, mtf.equal(is_earlier, is_second_form))
        return super()._attend(query, memory, replace(mask, condition=condition), context)
