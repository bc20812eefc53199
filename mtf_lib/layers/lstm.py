"""Long short-term memory (Hochreiter and Schmidhuber, 1997)."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers.context import Context, State
from mtf_lib.layers.images import conv2d, grid_dims
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.stack import MAX_LAYERS
from mtf_lib.system.settings import Count, Rate, Settings, Whole

_GATES = mtf.Dimension("_gates", 4)


def _gated(gates: mtf.Tensor, cell: mtf.Tensor) -> State:
    """The next (cell, hidden), from the gates input, candidate, forget and output."""
    write, candidate, keep, show = mtf.unstack(gates, _GATES)
    cell = mtf.sigmoid(keep + 1) * cell + mtf.sigmoid(write) * mtf.tanh(candidate)
    return cell, mtf.sigmoid(show) * mtf.tanh(cell)


def lstm_cell(x: mtf.Tensor, cell: mtf.Tensor, hidden: mtf.Tensor) -> State:
    """The next (cell, hidden) of one layer."""
    both = join([x, hidden], "_inputs")
    gates = linear(both, "gates", [both.shape[-1]], [_GATES, cell.shape[-1]], use_bias=True)
    return _gated(gates, cell)


@dataclass(frozen=True)
class LSTM(Settings):
    """Layers of LSTM cells, for `Pass.recur` or `scan`. Dropout acts on each layer's input.

    Its state is each layer's cell and hidden values in turn, along the dimension `units`.
    """

    units: Count
    num_layers: Annotated[int, Whole(most=MAX_LAYERS)] = 1
    dropout_rate: Rate = 0.0

    def zeros(self, like: mtf.Tensor) -> State:
        """The state before any input, in the type of `like`."""
        zeros = mtf.zeros(like.mesh, [mtf.Dimension("units", self.units)], like.dtype)
        return (zeros,) * (2 * self.num_layers)

    def step(
        self, context: Context | None, state: State, x: mtf.Tensor
    ) -> tuple[State, mtf.Tensor]:
        """Reads one input of each row. Gives the new state, and the last layer's hidden values."""
        new_state: State = ()
        for number in range(self.num_layers):
            with scope(f"layer_{number}"):
                x = context.dropout(x, self.dropout_rate) if context else x
                new_state += lstm_cell(x, *state[2 * number : 2 * number + 2])
            x = new_state[-1]
        return new_state, x


@dataclass(frozen=True)
class ConvLSTM(Settings):
    """An LSTM cell whose gates are convolutions over an image (Shi et al., 2015).

    Attributes:
        channels: Those of its state and its output.
        window: The side of its convolution.
    """

    channels: Count
    window: Annotated[int, Whole(most=31)] = 5

    def zeros(self, like: mtf.Tensor, halvings: int = 0) -> State:
        """The state before any input, for images that are those of `like` halved so often."""
        batch, *grid, _ = like.shape
        grid = grid_dims(like.mesh, *(dim.size >> halvings for dim in grid))
        dims = [batch, *grid, mtf.Dimension("channels", self.channels)]
        return (mtf.zeros(like.mesh, dims, like.dtype),) * 2

    def step(self, name: str, state: State, x: mtf.Tensor) -> tuple[State, mtf.Tensor]:
        """Reads one image of each row, with the kernel `name`. Gives the new state and output."""
        cell, hidden = state
        # A channel's four gates are neighbours, so that splitting the channels keeps them together.
        gates = conv2d(join([x, hidden], "_inputs"), name, 4 * self.channels, self.window)
        cell, hidden = _gated(mtf.reshape(gates, [*cell.shape, _GATES]), cell)
        return (cell, hidden), hidden
