"""Position-wise feed-forward layers."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.layers.context import Context, Output, State
from mtf_lib.layers.linear import linear
from mtf_lib.system.settings import Count, OneOf, Rate, Settings

# Maps the last dimension of a tensor, by the weight of the given name, to the given dimension.
Projection = Callable[[mtf.Tensor, str, mtf.Dimension], mtf.Tensor]


def _exact_gelu(x: mtf.Tensor) -> mtf.Tensor:
    """`x` times the standard normal distribution function at `x`."""

    def normal_cdf(z: tf.Tensor) -> tf.Tensor:
        return (1 + tf.math.erf(z / math.sqrt(2))) / 2

    def forward(z: tf.Tensor) -> tf.Tensor:
        return z * normal_cdf(z)

    def backward(z: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        return dy * (normal_cdf(z) + z * tf.exp(-z * z / 2) / math.sqrt(2 * math.pi))

    return ops.elementwise(forward, x, gradient=lambda dy: [ops.elementwise(backward, x, dy)])


def _relu(x: mtf.Tensor) -> mtf.Tensor:
    """ReLU, with a gradient that reads the output instead of `x`, to save memory.

    The matrix product that follows keeps the output for its own gradient anyway.
    """
    y = ops.elementwise(tf.nn.relu, x, gradient=lambda dy: [ops.select(mtf.greater(y, 0), dy, 0)])
    return y


# 'gelu' is the approximation by tanh, as in T5 and GPT-2.
ACTIVATIONS = {"relu": _relu, "gelu": mtf.gelu, "gelu_exact": _exact_gelu, "swish": mtf.swish}


@dataclass(frozen=True, kw_only=True)
class MLP(Settings):
    """The formula that `FeedForward` and the experts share.

    It is `activation(x W_in) W_out`, or if gated, `(activation(x W_gate) * x W_in) W_out`.

    Attributes:
        gated: The activated product is multiplied by a second product of the input.
    """

    activation: Annotated[str, OneOf(*ACTIVATIONS)] = "relu"
    gated: bool = False
    dropout_rate: Rate = 0.0

    def _apply_mlp(
        self, x: mtf.Tensor, hidden: mtf.Dimension, project: Projection, context: Context
    ) -> mtf.Tensor:
        """Applies a feed-forward network, perhaps gated: [..., d_model] to [..., hidden] and back.

        `project(x, weight name, output dimension)` computes each linear map, so that dense layers
        and experts can share this formula.
        """
        activation = ACTIVATIONS[self.activation]
        y = project(x, "input", hidden)
        if self.gated:
            y *= activation(project(x, "gate", hidden))
        else:
            y = activation(y)
        y = context.dropout(y, self.dropout_rate)
        return project(y, "output", x.shape[-1])


@dataclass(frozen=True)
class FeedForward(MLP):
    """Two linear maps of each token, with `d_ff` hidden units between them.

    Attributes:
        use_bias: Its products get biases.
    """

    d_ff: Count
    _: KW_ONLY
    use_bias: bool = False

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Maps each token of [..., d_model] to the same size, through `d_ff` hidden units."""

        def project(y: mtf.Tensor, name: str, outputs: mtf.Dimension) -> mtf.Tensor:
            return linear(y, name, [y.shape[-1]], [outputs], use_bias=self.use_bias)

        return Output(self._apply_mlp(x, mtf.Dimension("d_ff", self.d_ff), project, context))
