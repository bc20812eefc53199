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
    """Declares the weights of a linear map, a variable of [*copies, *inputs, *outputs].

    They start normal, with standard deviation `gain / sqrt(fan-in)`. `copies` are dimensions that
    count independent matrices, such as one for each expert.
    """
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
    """A dense layer, `x W + b`, which replaces the dimensions `inputs` of `x` by `outputs`.

    W is the variable `name`, and the bias `NAME_bias`. At initialization, the result's standard
    deviation is `gain` times that of `x`.
    """
    y = project(x, matrix(x.mesh, name, inputs, outputs, x.dtype, gain), inputs)
    if use_bias:
        y += weight(x.mesh, f"{name}_bias", outputs, Constant(0), x.dtype, use="vector")
    return y
