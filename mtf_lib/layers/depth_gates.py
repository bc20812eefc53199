"""The gates through which a Universal Transformer can pass its state, from step to step."""

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import Constant, scope, weight
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.lstm import lstm_cell
from mtf_lib.layers.residual import NamedNorm

GATES = ("highway", "skip", "gru", "lstm", "depth")


def _dense(name: str, first: mtf.Tensor, second: mtf.Tensor) -> mtf.Tensor:
    """An affine map of two tensors of [..., d_model] to a third."""
    both = join([first, second], "_inputs")
    return linear(both, name, [both.shape[-1]], [first.shape[-1]], use_bias=True)


class DepthGate:
    """Makes each step's state from the last one and from the block's result. It serves one pass.

    Args:
        kind: One of `GATES`.
        inputs: The state before the first of `num_steps` steps.
    """

    def __init__(self, kind: str, inputs: mtf.Tensor, norm: NamedNorm, num_steps: int) -> None:
        self._combine = {
            "highway": self._highway,
            "skip": self._skip,
            "gru": self._gru,
            "lstm": self._lstm,
            "depth": self._depth,
        }[kind]
        self._inputs = inputs
        self._norm = norm
        self._depths = mtf.Dimension("_depths", num_steps + 1)
        self._cell = mtf.zeros_like(inputs)
        self._results = [inputs]

    def __call__(self, state: mtf.Tensor, result: mtf.Tensor) -> mtf.Tensor:
        """The next state, from the block's `result` for `state`."""
        with scope("gate"):
            return self._combine(state, result)

    def _transform_gate(self, state: mtf.Tensor, result: mtf.Tensor) -> mtf.Tensor:
        normalized = self._norm(state, "state_norm"), self._norm(result)
        return mtf.sigmoid(_dense("transform", *normalized) - 1)

    def _highway(self, state: mtf.Tensor, result: mtf.Tensor) -> mtf.Tensor:
        """Part of the way from the state to the result."""
        return state + self._transform_gate(state, result) * (result - state)

    def _skip(self, state: mtf.Tensor, result: mtf.Tensor) -> mtf.Tensor:
        """Part of the way from the stack's input to the result."""
        return self._inputs + self._transform_gate(state, result) * (result - self._inputs)

    def _gru(self, state: mtf.Tensor, result: mtf.Tensor) -> mtf.Tensor:
        """A gated recurrent unit, whose input is the normalized result."""
        x = self._norm(result)
        update = mtf.sigmoid(_dense("update", x, state) + 1)
        reset = mtf.sigmoid(_dense("reset", x, state) + 1)
        return x + update * (mtf.tanh(_dense("candidate", x, reset * state)) - x)

    def _lstm(self, state: mtf.Tensor, result: mtf.Tensor) -> mtf.Tensor:
        """An LSTM cell, whose input is the normalized result."""
        self._cell, hidden = lstm_cell(self._norm(result), self._cell, state)
        return hidden

    def _depth(self, state: mtf.Tensor, result: mtf.Tensor) -> mtf.Tensor:
        """A mean of the input and all the results so far, by a softmax over their scores."""
        self._results.append(result)
        stacked = mtf.stack(self._results, self._depths.name)
        so_far = stacked.shape[0]
        bias = weight(state.mesh, "bias", [self._depths], Constant(0), state.dtype)
        scores = linear(self._norm(stacked), "scores", [state.shape[-1]], [])
        scores += mtf.slice(bias, 0, so_far.size, so_far.name)
        return mtf.reduce_sum(stacked * mtf.softmax(scores, so_far), reduced_dim=so_far)
