"""The experts: feed-forward networks of one shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import Normal, scope, weight
from mtf_lib.layers.context import Context
from mtf_lib.layers.feed_forward import ACTIVATIONS, feed_forward
from mtf_lib.system.checks import check_choice, check_count, check_number

SCOPE = "experts"

# Multiplies each row by the matrix of the expert that it was sent to.
Multiply = Callable[[mtf.Tensor, mtf.Tensor], mtf.Tensor]


@dataclass(frozen=True)
class Experts:
    """Each is a `FeedForward` with `hidden_size` for its `d_ff`."""

    hidden_size: int
    activation: str = "relu"
    gated: bool = False
    dropout_rate: float = 0.0

    def __post_init__(self) -> None:
        check_count("Experts.hidden_size", self.hidden_size)
        check_choice("Experts.activation", self.activation, ACTIVATIONS)
        check_number("Experts.dropout_rate", self.dropout_rate, below=1)

    def __call__(
        self, rows: mtf.Tensor, grid: Sequence[mtf.Dimension], multiply: Multiply, context: Context
    ) -> mtf.Tensor:
        def linear(x: mtf.Tensor, name: str, outputs: mtf.Dimension) -> mtf.Tensor:
            inputs = x.shape[-1]
            stddev = inputs.size**-0.5
            return multiply(
                x, weight(x.mesh, name, [*grid, inputs, outputs], Normal(stddev), x.dtype)
            )

        hidden = mtf.Dimension("expert_hidden", self.hidden_size)
        with scope(SCOPE):
            return feed_forward(self, rows, hidden, linear, context)
