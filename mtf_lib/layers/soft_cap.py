"""Soft capping, which bounds logits smoothly, as in Gemma 2."""

from mtf_lib.compat.tensorflow import mtf, tf


def soft_cap(x: mtf.Tensor, cap: float) -> mtf.Tensor:
    """`cap * tanh(x / cap)`: close to `x` while that is small, and never beyond `cap` either way.

    It is computed in float32, and has the type of `x`.
    """
    capped = mtf.tanh(mtf.cast(x, tf.float32) / cap) * cap
    return mtf.cast(capped, x.dtype)
