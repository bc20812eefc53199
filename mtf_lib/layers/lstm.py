"""Long short-term memory (Hochreiter and Schmidhuber, 1997)."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers.context import Context, State
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.stack import MAX_LAYERS
from mtf_lib.system.settings import Count, Rate, Settings, Whole

_GATES = mtf.Dimension("_gates", 4)


def lstm_cell(x: mtf.Tensor, cell: mtf.Tensor, hidden: mtf.Tensor) -> State:
    """The next (cell, hidden) of one layer. Its gates are input, candidate, forget and output."""
    both = join([x, hidden], "_inputs")
    gates = linear(both, "gates", [both.shape[-1]], [_GATES, cell.shape[-1]], use_bias=True)
    write, candidate, keep, show = mtf.unstack(gates, _GATES)
    cell = mtf.sigmoid(keep + 1) * cell + mtf.sigmoid(write) * mtf.tanh(candidate)
    return cell, mtf.sigmoid(show) * mtf.tanh(cell)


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

    def step(self, context: Context, state: State, x: mtf.Tensor) -> tuple[State, mtf.Tensor]:
        """Reads one input of each row. Gives the new state, and the last layer's hidden values."""
        new_state: State = ()
        for number in range(self.num_layers):
            with scope(f"layer_{number}"):
                x = context.dropout(x, self.dropout_rate)
                new_state += lstm_cell(x, *state[2 * number : 2 * number + 2])
            x = new_state[-1]
        return new_state, x
