"""Attention within packed examples as one operation, so that a runner can give it a kernel.

The plain forms here take queries, keys and values of [rows, length, heads, d_kv], and segments of
[rows, length]. Each head of keys serves a group of consecutive heads of queries. In their einsums,
b is the row, t the query's token, s the key's, k the keys' head, g the head in its group, and d
is d_kv. A runner finds its kernels by the names `attention` and `attention_gradient`.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.kernels import call_kernel


@dataclass(frozen=True)
class AttentionRule:
    """What a kernel does beside keeping packed examples apart. Kernels get it as keywords.

    Attributes:
        causal: A query sees no later key.
        window: A query sees only this many keys, up to and with its own. It needs `causal`.
        cap: Logits become `cap * tanh(logits / cap)`.
    """

    causal: bool
    window: int | None = None
    cap: float | None = None


def _group_heads(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Groups the query heads by the key head that they share, for grouped-query attention.

    From [rows, length, heads, d_kv] to [rows, length, key heads, heads per key head, d_kv].
    """
    rows, length, key_heads, d_kv = key.shape
    return tf.reshape(query, [rows, length, key_heads, -1, d_kv])


def _over_d_kv(grouped: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """The float32 product of each query with each key, or of tensors in their shapes."""
    return tf.einsum("btkgd,bskd->bkgts", tf.cast(grouped, tf.float32), tf.cast(key, tf.float32))


def _logits(query: tf.Tensor, key: tf.Tensor, cap: float | None) -> tf.Tensor:
    """Float32 attention logits, [rows, key heads, heads per key head, queries, keys].

    `query` and `key` are [rows, length, heads, d_kv]. `cap` is a soft cap on the logits' size.
    """
    logits = _over_d_kv(_group_heads(query, key), key)
    return logits if cap is None else cap * tf.tanh(logits / cap)


def _attention_weights(logits: tf.Tensor, segment: tf.Tensor, rule: AttentionRule) -> tf.Tensor:
    """The softmax of attention `logits` over the keys that each query may see.

    `segment`, [rows, length], numbers the examples packed into a row: a token sees only its own
    example, and of that what `rule` allows.
    """
    visible = tf.equal(segment[:, :, None], segment[:, None])
    _, length = segment.shape
    index = tf.range(length)
    if rule.causal:
        visible &= index[:, None] >= index
    if rule.window:
        visible &= index[:, None] - index < rule.window
    return tf.nn.softmax(tf.where(visible[:, None, None], logits, tf.float32.min))


def attention(
    query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, segment: tf.Tensor, **options: Any
) -> tf.Tensor:
    """Unscaled dot-product attention, `softmax(query . key) . value`, in the shape of `query`.

    The inputs are [rows, length, heads, d_kv]; keys and values may have fewer heads than queries.
    `segment`, [rows, length], numbers the examples packed into a row, and a token sees only its
    own. `options` are the fields of an `AttentionRule`.
    """
    rule = AttentionRule(**options)
    weights = _attention_weights(_logits(query, key, rule.cap), segment, rule)
    weights = tf.cast(weights, value.dtype)
    return tf.reshape(tf.einsum("bkgts,bskd->btkgd", weights, value), query.shape)


def attention_gradient(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    segment: tf.Tensor,
    dy: tf.Tensor,
    **options: Any,
) -> tuple[tf.Tensor, ...]:
    """The backward pass of attention: the gradients of `query`, `key` and `value`.

    Those and `dy`, the output's gradient, are [rows, length, heads, d_kv]. `segment`, [rows,
    length], numbers the examples packed into a row. The attention weights are recomputed.
    `options` are the fields of an `AttentionRule`.
    """
    rule = AttentionRule(**options)
    logits = _logits(query, key, rule.cap)
    weights = _attention_weights(logits, segment, rule)
    dy = _group_heads(dy, key)
    d_weights = _over_d_kv(dy, value)
    d_logits = weights * (d_weights - tf.reduce_sum(weights * d_weights, -1, keepdims=True))
    if rule.cap is not None:
        d_logits *= 1 - tf.square(logits / rule.cap)
    weights = tf.cast(weights, dy.dtype)
    d_logits = tf.cast(d_logits, dy.dtype)
    d_query = tf.reshape(tf.einsum("bkgts,bskd->btkgd", d_logits, key), query.shape)
    d_key = tf.einsum("bkgts,btkgd->bskd", d_logits, _group_heads(query, key))
    d_value = tf.einsum("bkgts,btkgd->bskd", weights, dy)
    return d_query, d_key, d_value


def _merge_head_axes(part: tf.Tensor) -> tf.Tensor:
    """Flattens [rows, length, *heads, d_kv] to one head axis; rank-2 segment ids pass through."""
    if part.shape.rank == 2:
        return part
    rows, length, *heads, d_kv = part.shape
    return tf.reshape(part, [rows, length, math.prod(heads), d_kv])


class FusedAttention(mtf.Operation):
    """Attention over whole rows, or its gradient, as one operation.

    Its inputs are queries, keys and values of [batch, length, *heads, d_kv], and segments of
    [batch, length]. Its output has the shape of the queries. Given that output's gradient as a
    fifth input, it has three outputs instead: the gradients of the queries, keys and values.
    """

    is_product = True

    def __init__(self, *inputs: mtf.Tensor, rule: AttentionRule) -> None:
        """Attention of (query, key, value, segment), or with a fifth input `dy` its gradient.

        The first three are [batch, length, *heads, d_kv], and `segment`, [batch, length], numbers
        the examples packed into a row. `length` and `d_kv` may not be split over devices.
        """
        super().__init__(list(inputs), name="attention")
        query, key, value, _segment, *dy = inputs
        self.rule = rule
        self.is_gradient = bool(dy)
        shaped_like = [query, key, value] if self.is_gradient else [query]
        self._outputs = [
            mtf.Tensor(self, x.shape, x.dtype, index=index) for index, x in enumerate(shaped_like)
        ]
        _batch, length, *_heads, d_kv = query.shape
        self._unsplittable_dims = frozenset([length.name, d_kv.name])

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        """The gradients of query, key and value, as one fused operation. Segments have none."""
        if self.is_gradient:
            raise NotImplementedError("Fused attention has no second derivative.")
        d_query, d_key, d_value = FusedAttention(*self.inputs, *grad_ys, rule=self.rule).outputs
        return [d_query, d_key, d_value, None]

    def _on_one_device(self, *parts: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Runs attention or its gradient on one device's input slices, by a fast kernel if any.

        Returns the slices of (output,), or of the gradients of (query, key, value).
        """
        arguments = [_merge_head_axes(part) for part in parts]
        # Each output has the shape of the input at the same place.
        specs = tuple(tf.TensorSpec.from_tensor(x) for x in arguments[: len(self.outputs)])
        plain_form = attention_gradient if self.is_gradient else attention
        results = call_kernel(plain_form, arguments, specs, **asdict(self.rule))
        return tuple(tf.reshape(y, x.shape) for y, x in zip(results, parts, strict=False))

    def lower(self, lowering: mtf.Lowering) -> None:
        """Emits the TensorFlow operations for each device, whose slices hold whole sequences."""
        slices = [lowering.tensors[x] for x in self.inputs]
        results = lowering.mesh_impl(self).slicewise(self._on_one_device, *slices)
        query, *_ = self.inputs
        for output, result in zip(self.outputs, results, strict=True):
            # Keys that all heads share get a part of their gradient from each device.
            ops.lower_as_sum(lowering, output, result, query.shape)
