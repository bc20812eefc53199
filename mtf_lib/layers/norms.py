"""Normalization over the last dimension, computed in float32."""

from collections.abc import Callable
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.variables import Constant, weight
from mtf_lib.system.checks import check_number

Norm = Callable[[mtf.Tensor], mtf.Tensor]


def _scaled_to_unit_rms(x: mtf.Tensor, epsilon: float) -> mtf.Tensor:
    features = x.shape[-1]
    mean_square = mtf.reduce_mean(mtf.square(x), reduced_dim=features)
    return x * mtf.rsqrt(mean_square + epsilon) * weight(x.mesh, "scale", [features], Constant(1))


@dataclass(frozen=True)
class RMSNorm:
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        check_number("RMSNorm.epsilon", self.epsilon)

    def __call__(self, x: mtf.Tensor) -> mtf.Tensor:
        return mtf.cast(_scaled_to_unit_rms(mtf.cast(x, tf.float32), self.epsilon), x.dtype)


@dataclass(frozen=True)
class LayerNorm:
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        check_number("LayerNorm.epsilon", self.epsilon)

    def __call__(self, x: mtf.Tensor) -> mtf.Tensor:
        features = x.shape[-1]
        y = mtf.cast(x, tf.float32)
        y = _scaled_to_unit_rms(y - mtf.reduce_mean(y, reduced_dim=features), self.epsilon)
        return mtf.cast(y + weight(x.mesh, "bias", [features], Constant(0)), x.dtype)
