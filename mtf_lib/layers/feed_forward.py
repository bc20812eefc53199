"""Position-wise feed-forward layers."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.layers.context import Context, Output, State
from mtf_lib.layers.linear import linear
from mtf_lib.system.checks import check_choice, check_count, check_number, check_switches


def _exact_gelu(x: mtf.Tensor) -> mtf.Tensor:
    def share_below(z: tf.Tensor) -> tf.Tensor:
        return (1 + tf.math.erf(z / math.sqrt(2))) / 2

    def backward(z: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        return dy * (share_below(z) + z * tf.exp(-z * z / 2) / math.sqrt(2 * math.pi))

    return ops.elementwise(
        lambda z: z * share_below(z), x, gradient=lambda dy: [ops.elementwise(backward, x, dy)]
    )


def _relu(x: mtf.Tensor) -> mtf.Tensor:
    """Its gradient reads its result, which the next product keeps anyway."""
    y = ops.elementwise(tf.nn.relu, x, gradient=lambda dy: [ops.select(mtf.greater(y, 0), dy, 0)])
    return y


# 'gelu' is the approximation by tanh, as in T5 and GPT-2.
ACTIVATIONS = {"relu": _relu, "gelu": mtf.gelu, "gelu_exact": _exact_gelu, "swish": mtf.swish}


@dataclass(frozen=True, kw_only=True)
class TwoLayers:
    """`activation(x W_in) W_out`, or if gated, `(activation(x W_gate) * x W_in) W_out`."""

    activation: str = "relu"
    gated: bool = False
    dropout_rate: float = 0.0

    def __post_init__(self) -> None:
        check_switches(self)
        name = type(self).__name__
        check_choice(f"{name}.activation", self.activation, ACTIVATIONS)
        check_number(f"{name}.dropout_rate", self.dropout_rate, below=1)

    def _through(
        self,
        x: mtf.Tensor,
        hidden: mtf.Dimension,
        linear: Callable[[mtf.Tensor, str, mtf.Dimension], mtf.Tensor],
        context: Context,
    ) -> mtf.Tensor:
        """`linear(x, name, outputs)` maps the last dimension of `x` by the weight of that name."""
        activation = ACTIVATIONS[self.activation]
        y = linear(x, "input", hidden)
        y = y * activation(linear(x, "gate", hidden)) if self.gated else activation(y)
        return linear(context.dropout(y, self.dropout_rate), "output", x.shape[-1])


@dataclass(frozen=True)
class FeedForward(TwoLayers):
    """Two linear maps of each token, with `d_ff` hidden units between them."""

    d_ff: int
    _: KW_ONLY
    use_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("FeedForward.d_ff", self.d_ff)

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        def project(y: mtf.Tensor, name: str, outputs: mtf.Dimension) -> mtf.Tensor:
            return linear(y, name, [y.shape[-1]], [outputs], use_bias=self.use_bias)

        return Output(self._through(x, mtf.Dimension("d_ff", self.d_ff), project, context))
