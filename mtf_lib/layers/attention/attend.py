"""The attention formula, and the choice among three ways to compute it.

logits  = soft_cap(query . key) + bias
weights = dropout(softmax(logits, over the keys that the mask shows))
result  = weights . value
"""

from collections.abc import Callable
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops, products
from mtf_lib.core.fused_attention import AttentionRule, FusedAttention
from mtf_lib.layers.attention.areas import attention_weights
from mtf_lib.layers.attention.key_values import KeyValues, head_dims, without_repeats
from mtf_lib.layers.attention.mask import Mask
from mtf_lib.layers.attention.paged import is_paged
from mtf_lib.layers.attention.recording import is_recording, record
from mtf_lib.layers.attention.relative_vectors import RelativeVectors
from mtf_lib.layers.attention.ring import attend_in_a_ring
from mtf_lib.layers.context import Context
from mtf_lib.layers.soft_cap import soft_cap
from mtf_lib.system.errors import UserError

# What to add to the logits, from the indices in the row of the queries and of the keys.
Bias = Callable[[mtf.Tensor, mtf.Tensor], mtf.Tensor]


def attend(
    query: mtf.Tensor,
    key: mtf.Tensor,
    value: mtf.Tensor,
    mask: Mask,
    context: Context,
    *,
    logit_cap: float | None = None,
    bias: Bias | None = None,
    extra_logit: bool = False,
    dropout_rate: float = 0.0,
    area_width: int = 1,
    area_height: int = 1,
    vectors: RelativeVectors | None = None,
    layer: object = None,
) -> mtf.Tensor:
    """Softmax attention: for each query, the weighted mean of the values that `mask` shows it.

    Over whole sequences it uses ring attention if `length` is split over devices, and otherwise a
    fused kernel if that supports the options. In any other case it writes out all the weights. All
    three give the same result, as does attention to a cache in pages.

    Args:
        query: [batch, ..., *heads, d_kv], already scaled.
        key: Whole rows, [batch, length, heads, d_kv]. Or a cache or windows, which are
            [batch, heads, ..., memory_length, d_kv].
        value: Like `key`, but its last dimension may be another. The result has that in the place
            of the queries' `d_kv`.
        logit_cap: The soft cap on the logits.
        extra_logit: A logit of 0 joins the softmax, and has no value.
        area_width: Attend to spans of up to this many keys.
        area_height: In an image, attend to rectangles of up to this many rows.
        vectors: Join the keys and the values, by their offsets from the query.
        layer: What a recording of the weights names as their source.
    """
    logits = _Logits(logit_cap, bias)
    key_values = KeyValues(key, value)
    if context.paged and is_paged(key):
        return context.paged.attend(query, key_values, mask, logit_cap, bias, extra_logit)
    needs_all_weights = area_width * area_height > 1 or vectors is not None or is_recording()
    if not key_values.is_memory and not needs_all_weights:
        if _has_split_length(query):
            return attend_in_a_ring(
                query, key_values, mask, context, logits, extra_logit, dropout_rate
            )
        if uses_kernel(query, value, mask, context, bias, extra_logit, dropout_rate):
            segment = mtf.broadcast(mask.queries.segment, query.shape.dims[:2])
            rule = AttentionRule(mask.causal, mask.causal_window, logit_cap)
            return FusedAttention(query, key, value, segment, rule=rule).outputs[0]

    memory = key_values if key_values.is_memory else key_values.as_memory()
    queries = _ordered_like_keys(query, memory.key)
    scores = logits(queries, memory.key, mask)
    if vectors:
        scores += vectors.logits(queries, mask, scores.shape)
    rectangles = {}
    if area_height > 1:
        if not context.grid:
            raise UserError("SelfAttention.area_height is for the decoder of an ImageTransformer.")
        rectangles = {"area_height": area_height, "row_length": context.grid[1].size}
    weights = attention_weights(scores, mask.visible(), area_width, extra_logit, **rectangles)
    record(layer, weights)
    weights = mtf.cast(context.dropout(weights, dropout_rate), value.dtype)
    d_kv = query.shape[-1]
    d_value = value.shape[-1]
    attended = ops.product(weights, memory.value, queries.shape - d_kv + d_value)
    if vectors:
        attended += vectors.attended(weights, mask, attended.shape)
    return mtf.transpose(attended, query.shape - d_kv + d_value)


@dataclass(frozen=True)
class _Logits:
    """The formula for logits, `soft_cap(query . key) + bias`, which the ring is given too."""

    cap: float | None
    bias: Bias | None

    def __call__(self, query: mtf.Tensor, key: mtf.Tensor, mask: Mask) -> mtf.Tensor:
        """Float32 logits, `soft_cap(query . key) + bias`, as [..., memory_length].

        `query` is [..., d_kv] and `key` [..., memory_length, d_kv]. `mask` is not applied here: it
        only supplies the token indices for the bias.
        """
        *_, memory_length, d_kv = key.shape
        logits = products.wide_product(query, key, query.shape - d_kv + memory_length)
        if self.cap is not None:
            logits = soft_cap(logits, self.cap)
        if self.bias is not None:
            logits += mtf.cast(self.bias(mask.queries.index, mask.keys.index), logits.dtype)
        return logits


def uses_kernel(
    query: mtf.Tensor,
    value: mtf.Tensor,
    mask: Mask,
    context: Context,
    bias: Bias | None,
    extra_logit: bool,
    dropout_rate: float,
) -> bool:
    """Whether `attend` takes the fused kernel for whole rows, given these of its arguments."""
    if is_recording() or _has_split_length(query):
        return False
    # A kernel could not draw the dropout that the other forms draw.
    has_dropout = context.training and dropout_rate > 0
    is_bare_softmax = bias is None and not extra_logit and not has_dropout
    return is_bare_softmax and mask.fits_kernel and _shapes_fit_kernel(query, value)


def _has_split_length(x: mtf.Tensor) -> bool:
    return "length" in x.shape.dimension_names and x.graph.placement.ways("length") > 1


def _shapes_fit_kernel(query: mtf.Tensor, value: mtf.Tensor) -> bool:
    """Whether the fused attention kernel takes these shapes.

    It needs [batch, length, *heads, d_kv], with the same `d_kv` for both, not split over devices.
    """
    return (
        query.shape.dimension_names[:2] == ["batch", "length"]
        and value.shape[-1] == query.shape[-1]
        and query.graph.placement.ways("d_kv") == 1
    )


def _ordered_like_keys(query: mtf.Tensor, key: mtf.Tensor) -> mtf.Tensor:
    """Transposes the queries to begin as the keys do, so that their product needs no transpose."""
    *leading, _memory_length, _d_kv = key.shape
    return mtf.transpose(query, without_repeats([*leading, *head_dims(query), *query.shape]))
