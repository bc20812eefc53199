"""Position-wise feed-forward layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.layers.context import Context, Output, State
from mtf_lib.layers.dense import dense
from mtf_lib.system.checks import check_choice, check_count, check_number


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


class _Form(Protocol):
    @property
    def activation(self) -> str: ...
    @property
    def gated(self) -> bool: ...
    @property
    def dropout_rate(self) -> float: ...


def feed_forward(
    form: _Form,
    x: mtf.Tensor,
    hidden: mtf.Dimension,
    linear: Callable[[mtf.Tensor, str, mtf.Dimension], mtf.Tensor],
    context: Context,
) -> mtf.Tensor:
    """`linear(x, name, outputs)` maps the last dimension of `x` with the weight of that name."""
    activation = ACTIVATIONS[form.activation]
    y = linear(x, "input", hidden)
    y = y * activation(linear(x, "gate", hidden)) if form.gated else activation(y)
    return linear(context.dropout(y, form.dropout_rate), "output", x.shape[-1])


@dataclass(frozen=True)
class FeedForward:
    """`activation(x W_in) W_out`, or if gated, `(activation(x W_gate) * x W_in) W_out`."""

    d_ff: int
    activation: str = "relu"
    gated: bool = False
    dropout_rate: float = 0.0
    use_bias: bool = False

    def __post_init__(self) -> None:
        check_count("FeedForward.d_ff", self.d_ff)
        check_choice("FeedForward.activation", self.activation, ACTIVATIONS)
        check_number("FeedForward.dropout_rate", self.dropout_rate, below=1)

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        def linear(y: mtf.Tensor, name: str, outputs: mtf.Dimension) -> mtf.Tensor:
            return dense(y, name, [y.shape[-1]], [outputs], use_bias=self.use_bias)

        return Output(feed_forward(self, x, mtf.Dimension("d_ff", self.d_ff), linear, context))
