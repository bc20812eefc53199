"""The heads of blockwise parallel decoding (Stern et al., 2018), which guess later tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import TRAINING_ONLY, scope, training_only
from mtf_lib.layers.linear import linear

MAX_GUESSES = 15
_SCOPE = "guess"


@dataclass(frozen=True)
class GuessHeads:
    """Each of `count` heads adds a feed-forward network of `d_ff` units to the last hidden state.

    The model's own output layer then makes logits of that. Head 0 guesses the token after the next.
    Plain decoding and exports do without the heads, so their weights are among those of training.
    """

    count: int
    d_ff: int

    @classmethod
    def stored_in(cls, shapes: Mapping[str, tuple[int, ...]]) -> "GuessHeads | None":
        """The heads among a checkpoint's variables of these `shapes`, if it has any."""
        count = 0
        while f"{TRAINING_ONLY}/{_SCOPE}_{count}/input" in shapes:
            count += 1
        return cls(count, shapes[f"{TRAINING_ONLY}/{_SCOPE}_0/input"][-1]) if count else None

    def __call__(self, hidden: mtf.Tensor) -> list[mtf.Tensor]:
        """Each head's hidden state, from the model's: [..., d_model]."""
        d_model = hidden.shape[-1]
        d_ff = mtf.Dimension("d_ff", self.d_ff)
        # The model's output layer may have scaled it, and the heads should learn at any scale.
        scale = mtf.sqrt(mtf.reduce_mean(mtf.square(hidden), reduced_dim=d_model) + 1e-12)
        states = []
        with training_only(hidden.graph), hidden.graph.declaring(is_head=True):
            for number in range(self.count):
                with scope(f"{_SCOPE}_{number}"):
                    units = mtf.relu(linear(hidden / scale, "input", [d_model], [d_ff]))
                    change = linear(units, "output", [d_ff], [d_model], gain=0.1)
                states.append(hidden + change * scale)
        return states
