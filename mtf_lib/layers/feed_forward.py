"""Position-wise feed-forward layers."""

from dataclasses import dataclass

from mtf_lib.core.compat import mtf
from mtf_lib.core.errors import check_choice, check_count, check_number
from mtf_lib.layers.context import Context, Output, State
from mtf_lib.layers.dense import dense

ACTIVATIONS = {"relu": mtf.relu, "gelu": mtf.gelu, "swish": mtf.swish}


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
        d_model, d_ff = x.shape[-1], mtf.Dimension("d_ff", self.d_ff)
        activation = ACTIVATIONS[self.activation]
        hidden = dense(x, "input", [d_model], [d_ff])
        if self.gated:
            hidden *= activation(dense(x, "gate", [d_model], [d_ff]))
        else:
            hidden = activation(hidden)
        hidden = context.dropout(hidden, self.dropout_rate)
        return Output(dense(hidden, "output", [d_ff], [d_model]))
