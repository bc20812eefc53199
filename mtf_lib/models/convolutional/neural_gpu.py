"""The Neural GPU (Kaiser and Sutskever, 2016), and its diagonal form (Freivalds et al., 2018)."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ops import indices
from mtf_lib.core.scan import scan
from mtf_lib.core.variables import scope
from mtf_lib.interfaces.loss import Mean
from mtf_lib.layers.convolution_nd import convolution
from mtf_lib.models.bases.aligned_model import AlignedModel
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.system.settings import Count, NonNegative, Whole

# A hard gate pays for inputs beyond this, where it is about to lose its gradient.
_SATURATION = 0.9


def _between_0_and_1(x: mtf.Tensor) -> mtf.Tensor:
    return mtf.relu(x) - mtf.relu(x - 1)


def _moved(x: mtf.Tensor) -> mtf.Tensor:
    """[batch, length, channels], with a third of the channels moved left, and a third right."""
    _, length, channels = x.shape
    third = mtf.floordiv(indices(x.mesh, channels) * 3, channels.size)
    copies = [mtf.shift(x, -1, length, wrap=False), x, mtf.shift(x, 1, length, wrap=False)]
    return mtf.add_n([y * mtf.cast(mtf.equal(third, n), x.dtype) for n, y in enumerate(copies)])


@dataclass(frozen=True, kw_only=True)
class NeuralGPU(AlignedModel):
    """Applies the same convolutional GRUs to the whole input, once for each of its tokens.

    Attributes:
        num_layers: The GRUs in a step.
        diagonal: The gates are hard, and what is kept of the state moves sideways.
        saturation_loss: With `diagonal`, the weight of the gates' mean input beyond 0.9.
    """

    num_layers: Annotated[int, Whole(most=4096)] = 1
    window: Count = 3
    diagonal: bool = False
    saturation_loss: NonNegative = 0.01

    def _gru(self, state: mtf.Tensor, forward: Pass) -> tuple[mtf.Tensor, mtf.Tensor]:
        """The next state, and how far the gates' inputs are saturated at each token."""
        channels = state.shape[-1]

        def convolve(x: mtf.Tensor, name: str) -> mtf.Tensor:
            return convolution(x, name, "length", channels, self.window, use_bias=True)

        def gate(x: mtf.Tensor) -> mtf.Tensor:
            return _between_0_and_1(
                (x + 1) / 2 if self.diagonal else mtf.sigmoid(x + 1) * 1.2 - 0.1
            )

        reset = convolve(state, "reset")
        update = convolve(state, "update")
        candidate = mtf.tanh(convolve(gate(reset) * state, "candidate"))
        candidate = forward.context.dropout(candidate, self.dropout_rate)
        kept = _moved(state) if self.diagonal else state
        excess = mtf.add_n([mtf.relu(mtf.abs(x) - _SATURATION) for x in (reset, update)])
        new_state = forward.masked(candidate + gate(update) * (kept - candidate))
        return new_state, mtf.reduce_mean(mtf.to_float(excess), reduced_dim=channels)

    def transform(self, ids: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """The state after as many steps as the input has tokens."""

        def step(state: mtf.Tensor, _: None) -> tuple[mtf.Tensor, mtf.Tensor | None]:
            excesses = []
            for number in range(self.num_layers):
                with scope(f"gru_{number}"):
                    state, excess = self._gru(state, forward)
                excesses.append(excess)
            return state, mtf.add_n(excesses) if self.diagonal else None

        takes_step = mtf.rename_dimension(forward.is_real, "length", "_repeats")
        first = forward.masked(self.embed(ids, as_dim="channels"))
        state, excess = scan(step, first, None, "_repeats", segment=mtf.to_int32(takes_step))
        if self.diagonal:
            counts = mtf.logical_and(takes_step, forward.is_real, excess.shape)
            forward.add_loss(
                "saturation_loss", Mean.of(excess, counts).value * self.saturation_loss
            )
        return state
