"""Position-wise feed-forward layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from mtf_lib.core.compat import mtf
from mtf_lib.core.errors import check_choice, check_count, check_number
from mtf_lib.layers.context import Context, Output, State
from mtf_lib.layers.dense import dense

ACTIVATIONS = {"relu": mtf.relu, "gelu": mtf.gelu, "swish": mtf.swish}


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

    def __post_init__(self) -> None:
        check_count("FeedForward.d_ff", self.d_ff)
        check_choice("FeedForward.activation", self.activation, ACTIVATIONS)
        check_number("FeedForward.dropout_rate", self.dropout_rate, below=1)

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        def linear(y: mtf.Tensor, name: str, outputs: mtf.Dimension) -> mtf.Tensor:
            return dense(y, name, [y.shape[-1]], [outputs])

        return Output(feed_forward(self, x, mtf.Dimension("d_ff", self.d_ff), linear, context))
