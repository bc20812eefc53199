"""Multi-head, multi-query and grouped self-attention."""

from dataclasses import dataclass

from mtf_lib.core import ops
from mtf_lib.core.compat import mtf
from mtf_lib.core.errors import UserError, check_count, check_number, check_part
from mtf_lib.layers.context import Context, Output, State, as_memory
from mtf_lib.layers.dense import dense
from mtf_lib.layers.rotary import Rotary


@dataclass(frozen=True)
class SelfAttention:
    """Causal attention within each packed example.

    Attributes:
        num_kv_heads: None gives each query head its own keys and values. 1 is multi-query
            attention, whose one head is replicated. Otherwise each serves a group of query
            heads, and the groups are what the dimension `heads` counts and a layout splits.
        scale_logits: Divide logits by sqrt(d_kv). If false, queries start that much smaller
            instead, as in Mesh TensorFlow and T5.
    """

    num_heads: int
    d_kv: int
    num_kv_heads: int | None = None
    rotary: Rotary | None = None
    scale_logits: bool = False
    dropout_rate: float = 0.0

    def __post_init__(self) -> None:
        check_count("SelfAttention.num_heads", self.num_heads)
        check_count("SelfAttention.d_kv", self.d_kv)
        check_number("SelfAttention.dropout_rate", self.dropout_rate, below=1)
        check_part("SelfAttention.rotary", self.rotary or Rotary())
        if self.num_kv_heads is not None:
            check_count("SelfAttention.num_kv_heads", self.num_kv_heads)
            if self.num_heads % self.num_kv_heads:
                raise UserError(
                    f"SelfAttention.num_kv_heads ({self.num_kv_heads}) must divide "
                    f"num_heads ({self.num_heads})."
                )

    def _heads(self) -> tuple[list[mtf.Dimension], list[mtf.Dimension]]:
        """The head dimensions of the queries, and of the keys and values."""
        groups = self.num_kv_heads or self.num_heads
        if groups == 1:
            return [mtf.Dimension("heads", self.num_heads)], []
        heads = [mtf.Dimension("heads", groups)]
        if groups == self.num_heads:
            return heads, heads
        return [*heads, mtf.Dimension("heads_per_group", self.num_heads // groups)], heads

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        d_model, d_kv = x.shape[-1], mtf.Dimension("d_kv", self.d_kv)
        query_heads, kv_heads = self._heads()
        scale = self.d_kv**-0.5

        query = dense(
            x, "query", [d_model], [*query_heads, d_kv], 1 if self.scale_logits else scale
        )
        key = dense(x, "key", [d_model], [*kv_heads, d_kv])
        value = dense(x, "value", [d_model], [*kv_heads, d_kv])
        if self.scale_logits:
            query *= scale
        if self.rotary:
            query, key = (self.rotary(y, context.tokens.position) for y in (query, key))

        if state:
            keys, values = state
            state = tuple(
                ops.write(cache, new, context.tokens.index)
                for cache, new in ((keys, key), (values, value))
            )
            keys, values = state
        else:
            keys, values = (_heads_first(as_memory(y), kv_heads) for y in (key, value))
            if context.cache_size is not None:
                room = [0, context.cache_size - keys.shape[-2].size]
                state = tuple(mtf.pad(y, room, "memory_length") for y in (keys, values))

        attended = self._attend(_heads_first(query, query_heads), keys, values, context)
        attended = mtf.transpose(attended, query.shape)
        return Output(dense(attended, "output", [*query_heads, d_kv], [d_model]), state)

    def _attend(
        self, query: mtf.Tensor, keys: mtf.Tensor, values: mtf.Tensor, context: Context
    ) -> mtf.Tensor:
        tokens, memory = context.tokens, context.memory
        visible = mtf.logical_and(
            mtf.equal(tokens.segment, memory.segment), mtf.greater_equal(tokens.index, memory.index)
        )
        memory_length, d_kv = keys.shape.dims[-2:]
        logits = mtf.einsum([query, keys], query.shape - d_kv + memory_length)
        weights = context.dropout(ops.softmax(logits, visible), self.dropout_rate)
        return mtf.einsum([weights, values], query.shape)


def _heads_first(x: mtf.Tensor, heads: list[mtf.Dimension]) -> mtf.Tensor:
    """[batch, heads, length, d_kv], the order in which each head's product is one matrix."""
    batch, *rest = x.shape - heads
    return mtf.transpose(x, [batch, *heads, *rest])
