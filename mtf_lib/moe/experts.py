"""The experts: feed-forward networks of one shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers.context import Context
from mtf_lib.layers.feed_forward import TwoLayers
from mtf_lib.layers.linear import matrix
from mtf_lib.system.checks import check_count

SCOPE = "experts"

# Multiplies each row by the matrix of the expert that it was sent to.
Multiply = Callable[[mtf.Tensor, mtf.Tensor], mtf.Tensor]


@dataclass(frozen=True)
class Experts(TwoLayers):
    """Each is a `FeedForward` with `hidden_size` for its `d_ff`."""

    hidden_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("Experts.hidden_size", self.hidden_size)

    def __call__(
        self, rows: mtf.Tensor, grid: Sequence[mtf.Dimension], multiply: Multiply, context: Context
    ) -> mtf.Tensor:
        def linear(x: mtf.Tensor, name: str, outputs: mtf.Dimension) -> mtf.Tensor:
            weights = matrix(x.mesh, name, [x.shape[-1]], [outputs], x.dtype, copies=grid)
            return multiply(x, weights)

        hidden = mtf.Dimension("expert_hidden", self.hidden_size)
        with scope(SCOPE):
            return self._through(rows, hidden, linear, context)
