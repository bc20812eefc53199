"""Normalization over the last dimension, computed in float32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.variables import Constant, Normal, untrained, weight
from mtf_lib.system.settings import NonNegative, Settings, Takes

# Any function from a tensor to one of the same shape can be a norm.
Norm = Annotated[Callable[[mtf.Tensor], mtf.Tensor], Takes("x")]


def _rms_norm(x: mtf.Tensor, epsilon: float) -> mtf.Tensor:
    """`x` over its root mean square along the last dimension, times a learned `scale`."""
    features = x.shape[-1]
    mean_square = mtf.reduce_mean(mtf.square(x), reduced_dim=features)
    normalized = x * mtf.rsqrt(mean_square + epsilon)
    return normalized * weight(x.mesh, "scale", [features], Constant(1))


@dataclass(frozen=True)
class RMSNorm(Settings):
    """`scale * x / sqrt(mean(x^2) + epsilon)`, with a learned scale for each feature."""

    epsilon: NonNegative = 1e-6

    def __call__(self, x: mtf.Tensor) -> mtf.Tensor:
        """Divides by the root mean square of the last dimension, in float32, and scales."""
        normalized = _rms_norm(mtf.cast(x, tf.float32), self.epsilon)
        return mtf.cast(normalized, x.dtype)


@dataclass(frozen=True)
class LayerNorm(Settings):
    """`scale * (x - mean) / sqrt(variance + epsilon) + bias`, both learned for each feature."""

    epsilon: NonNegative = 1e-6

    def __call__(self, x: mtf.Tensor) -> mtf.Tensor:
        """Standardizes the last dimension, in float32, and applies a learned scale and bias."""
        features = x.shape[-1]
        y = mtf.cast(x, tf.float32)
        centered = y - mtf.reduce_mean(y, reduced_dim=features)
        y = _rms_norm(centered, self.epsilon) + weight(x.mesh, "bias", [features], Constant(0))
        return mtf.cast(y, x.dtype)


def with_unit_spectral_norm(kernel: mtf.Tensor, name: str) -> mtf.Tensor:
    """A kernel of [..., outputs] over its largest singular value (Miyato et al., 2018).

    Each step of training takes one power iteration, whose vector is `NAME_singular_vector`.
    """

    def unit(x: mtf.Tensor) -> mtf.Tensor:
        return mtf.stop_gradient(x * mtf.rsqrt(mtf.reduce_sum(mtf.square(x)) + 1e-12))

    matrix = mtf.to_float(kernel)
    *inputs, outputs = kernel.shape
    kept = untrained(kernel.mesh, f"{name}_singular_vector", [outputs], Normal(1.0))
    image = mtf.einsum([matrix, unit(mtf.einsum([matrix, kept], inputs))], [outputs])
    mtf.assign(kept, unit(image))
    return mtf.cast(matrix / mtf.reduce_sum(image * unit(image)), kernel.dtype)
