"""The linear map that attention and feed-forward layers are made of."""

import math
from collections.abc import Sequence

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import Constant, Normal, weight


def dense(
    x: mtf.Tensor,
    name: str,
    inputs: Sequence[mtf.Dimension],
    outputs: Sequence[mtf.Dimension],
    gain: float = 1.0,
    use_bias: bool = False,
) -> mtf.Tensor:
    """Replaces the dimensions `inputs` by `outputs`. At first it scales deviations by `gain`."""
    stddev = gain / math.sqrt(math.prod(dim.size for dim in inputs))
    kernel = weight(x.mesh, name, [*inputs, *outputs], Normal(stddev), x.dtype)
    y = mtf.einsum([x, kernel], x.shape - list(inputs) + list(outputs))
    return y + weight(x.mesh, f"{name}_bias", outputs, Constant(0), x.dtype) if use_bias else y
