"""One vector for each example of a packed row."""

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.layers.context import Context
from mtf_lib.layers.tokens import as_memory


def pooled(hidden: mtf.Tensor, context: Context, pooling: str = "mean") -> mtf.Tensor:
    """At each token, the 'mean' of its example's hidden states, or that of its 'first' token.

    A row packs several examples, and `context` says which one each token belongs to.
    """
    tokens = context.tokens
    is_pooled = mtf.equal(tokens.segment, context.memory.segment)
    if pooling == "first":
        is_pooled = mtf.logical_and(is_pooled, mtf.equal(context.memory.position, 0))
    weights = mtf.to_float(is_pooled)
    count = mtf.maximum(mtf.reduce_sum(weights, output_shape=tokens.segment.shape), 1.0)
    return mtf.einsum([mtf.cast(weights / count, hidden.dtype), as_memory(hidden)], hidden.shape)
