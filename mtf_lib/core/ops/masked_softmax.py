"""A masked softmax, with a gradient that keeps only its result."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.ops.local import align, on_slices


def softmax(logits: mtf.Tensor, visible: mtf.Tensor, extra_logit: bool = False) -> mtf.Tensor:
    """Softmax over the `visible` entries of the last dimension, computed in float32.

    With `extra_logit`, a logit of 0 takes its share too.
    """

    def forward(part: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        scores = tf.cast(part, tf.float32)
        scores = tf.where(align(mask, visible.shape, logits.shape), scores, tf.float32.min)
        # With the largest logit subtracted, no exponential overflows.
        peak = tf.reduce_max(scores, -1, keepdims=True)
        peak = tf.maximum(peak, 0) if extra_logit else peak
        weights = tf.exp(scores - peak)
        total = tf.reduce_sum(weights, -1, keepdims=True)
        if extra_logit:
            total += tf.exp(-peak)
        return tf.cast(weights / total, part.dtype)

    def backward(weights: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        weights = tf.cast(weights, tf.float32)
        dy = tf.cast(dy, tf.float32)
        return tf.cast(weights * (dy - tf.reduce_sum(weights * dy, -1, keepdims=True)), y.dtype)

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        return [on_slices(backward, [y, dy], y.shape, y.dtype, name="softmax_gradient"), None]

    y = on_slices(
        forward,
        [logits, visible],
        logits.shape,
        logits.dtype,
        name="softmax",
        whole=[logits.shape[-1]],
        gradient=gradient,
    )
    return y
