"""The linear map: the one place where a layer multiplies by a matrix of weights."""

import math
from collections.abc import Sequence

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.variables import Constant, Normal, weight


def matrix(
    mesh: mtf.Mesh,
    name: str,
    inputs: Sequence[mtf.Dimension],
    outputs: Sequence[mtf.Dimension],
    dtype: tf.DType,
    gain: float = 1.0,
    copies: Sequence[mtf.Dimension] = (),
) -> mtf.Tensor:
    """Weights of [*copies, *inputs, *outputs], whose first deviation is gain / sqrt(inputs)."""
    stddev = gain / math.sqrt(math.prod(dim.size for dim in inputs))
    with mesh.graph.declaring(inputs=tuple(dim.name for dim in inputs)):
        dims = [*copies, *inputs, *outputs]
        return weight(mesh, name, dims, Normal(stddev), dtype, use="matrix")


def project(x: mtf.Tensor, weights: mtf.Tensor, inputs: Sequence[mtf.Dimension]) -> mtf.Tensor:
    """The product of `x` and `weights`, summed over the dimensions `inputs`."""
    outputs = weights.shape - list(inputs)
    return mtf.einsum([x, weights], x.shape - list(inputs) + outputs)


def linear(
    x: mtf.Tensor,
    name: str,
    inputs: Sequence[mtf.Dimension],
    outputs: Sequence[mtf.Dimension],
    *,
    gain: float = 1.0,
    use_bias: bool = False,
) -> mtf.Tensor:
    """`x W + b`, with the dimensions `inputs` of `x` replaced by `outputs`.

    Args:
        name: That of the variable W. The bias is `NAME_bias`.
        gain: At first, the result's deviation is this many times that of `x`.
    """
    y = project(x, matrix(x.mesh, name, inputs, outputs, x.dtype, gain), inputs)
    if use_bias:
        y += weight(x.mesh, f"{name}_bias", outputs, Constant(0), x.dtype, use="vector")
    return y
