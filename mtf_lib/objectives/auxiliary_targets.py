"""Training a decoder to remember: more softmaxes predict the targets of a few places back."""

from dataclasses import dataclass, replace
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import training_only
from mtf_lib.interfaces.loss import Loss, MaskedBatch
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.interfaces.objective import Frozen
from mtf_lib.layers.embedding import Embedding, vocab_dimension
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.objectives.likelihood import Likelihood
from mtf_lib.objectives.token_heads import hidden_states
from mtf_lib.system.settings import NonNegative, Settings, Whole

MAX_SHIFTS = 16


@dataclass(frozen=True, kw_only=True)
class AuxiliaryTargets(Settings, Likelihood):
    """The usual loss, plus those of output layers for the targets 1 to `shifts` places back.

    Attributes:
        shifts: The number of further output layers, each for a target one place earlier.
        weight: Multiplies the sum of their losses.
    """

    shifts: Annotated[int, Whole(most=MAX_SHIFTS)] = 4
    weight: NonNegative = 1.0

    def losses(
        self, model: TokenModel, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """The logs' `loss` is the model's own, and each other output layer's is beside it."""
        own = model.predict_targets(batch, random)
        hidden = hidden_states(self, model, own)
        features = hidden.shape[-1]
        others = {}
        for shift in range(1, self.shifts + 1):
            output = Embedding(
                f"back_{shift}", vocab_dimension(own.classes), features, features.size**-0.5
            )
            with training_only(hidden.graph), hidden.graph.declaring(is_head=True):
                logits = LazyLogits(hidden, own.classes, output.table(hidden.mesh, hidden.dtype))
            earlier = replace(own.shifted(-shift, batch["segment"]), output=logits)
            others[f"{output.name}_loss"] = earlier.cross_entropy()
        loss = own.cross_entropy()
        extra = mtf.add_n([x.minimized for x in others.values()]) * self.weight
        metrics = {name: x.mean for name, x in others.items()}
        return replace(loss, minimized=loss.minimized + extra, metrics=metrics)
