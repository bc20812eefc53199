"""Attention within packed examples as one operation, so that a runner can give it a kernel."""

import math

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.kernels import call_kernel

# The plain forms take [rows, length, heads, d_kv]. Each key serves a run of the queries' heads.


def _grouped(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    return tf.reshape(query, [*key.shape[:3], -1, query.shape[-1]])


def _weights(query: tf.Tensor, key: tf.Tensor, segment: tf.Tensor, causal: bool) -> tf.Tensor:
    logits = tf.cast(tf.einsum("btkgd,bskd->bkgts", _grouped(query, key), key), tf.float32)
    visible, index = tf.equal(segment[:, :, None], segment[:, None]), tf.range(key.shape[1])
    visible = visible & (index[:, None] >= index) if causal else visible
    return tf.nn.softmax(tf.where(visible[:, None, None], logits, tf.float32.min))


def attention(
    query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, segment: tf.Tensor, causal: bool
) -> tf.Tensor:
    weights = tf.cast(_weights(query, key, segment, causal), value.dtype)
    return tf.reshape(tf.einsum("bkgts,bskd->btkgd", weights, value), query.shape)


def attention_gradient(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    segment: tf.Tensor,
    dy: tf.Tensor,
    causal: bool,
) -> tuple[tf.Tensor, ...]:
    weights, dy = _weights(query, key, segment, causal), _grouped(dy, key)
    slopes = tf.cast(tf.einsum("btkgd,bskd->bkgts", dy, value), tf.float32)
    slopes = weights * (slopes - tf.reduce_sum(weights * slopes, -1, keepdims=True))
    weights, slopes = tf.cast(weights, dy.dtype), tf.cast(slopes, dy.dtype)
    return (
        tf.reshape(tf.einsum("bkgts,bskd->btkgd", slopes, key), query.shape),
        tf.einsum("bkgts,btkgd->bskd", slopes, _grouped(query, key)),
        tf.einsum("bkgts,btkgd->bskd", weights, dy),
    )


def _with_one_heads_axis(part: tf.Tensor) -> tf.Tensor:
    if part.shape.rank == 2:
        return part
    return tf.reshape(part, [*part.shape[:2], math.prod(part.shape[2:-1]), part.shape[-1]])


class FusedAttention(mtf.Operation):
    """Takes queries, keys and values of [batch, length, *heads, d_kv], and each token's segment.

    Given the gradient of that result too, it gives the gradients of the first three.
    """

    is_product = True

    def __init__(self, *inputs: mtf.Tensor, causal: bool) -> None:
        super().__init__(list(inputs), name="attention")
        self._causal, self.is_gradient = causal, len(inputs) > 4
        like = inputs[:3] if self.is_gradient else inputs[:1]
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype, index=n) for n, x in enumerate(like)]
        self._unsplittable_dims = frozenset(inputs[0].shape[n].name for n in (1, -1))

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        if self.is_gradient:
            raise NotImplementedError("Fused attention has no second derivative.")
        return [*FusedAttention(*self.inputs, *grad_ys, causal=self._causal).outputs, None]

    def _local(self, *parts: tf.Tensor) -> tuple[tf.Tensor, ...]:
        flat = list(map(_with_one_heads_axis, parts))
        specs = tuple(map(tf.TensorSpec.from_tensor, flat[: len(self.outputs)]))
        plain = attention_gradient if self.is_gradient else attention
        found = call_kernel(plain, flat, specs, causal=self._causal)
        return tuple(tf.reshape(y, x.shape) for y, x in zip(found, parts, strict=False))

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh_impl = lowering.mesh_impl(self)
        results = mesh_impl.slicewise(self._local, *(lowering.tensors[x] for x in self.inputs))
        for output, result in zip(self.outputs, results, strict=True):
            ops.lower_as_sum(lowering, output, result, self.inputs[0].shape)
