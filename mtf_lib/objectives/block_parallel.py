"""Training heads that guess later tokens, for blockwise parallel decoding (Stern et al., 2018)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.interfaces.loss import Loss, MaskedBatch, Mean
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.interfaces.objective import Frozen, Metrics
from mtf_lib.interfaces.predictions import Predictions
from mtf_lib.layers.guess_heads import MAX_GUESSES, GuessHeads
from mtf_lib.objectives.likelihood import Likelihood
from mtf_lib.objectives.token_heads import hidden_states
from mtf_lib.system.settings import Count, NonNegative, Settings, Whole


@dataclass(frozen=True, kw_only=True)
class BlockParallel(Settings, Likelihood):
    """The usual loss, plus the mean loss of heads that predict the 2nd, 3rd, ... token ahead.

    Attributes:
        guesses: The number of those heads.
        d_ff: The hidden units of each. None is twice `d_model`.
        weight: Multiplies their loss.
    """

    guesses: Annotated[int, Whole(most=MAX_GUESSES)] = 3
    d_ff: Count | None = None
    weight: NonNegative = 1.0

    def _ahead(self, model: Any, own: Predictions, batch: MaskedBatch) -> list[Predictions]:
        """Each head's predictions, for the targets that follow those of the model's `own`."""
        hidden = hidden_states(self, model, own)
        heads = GuessHeads(self.guesses, self.d_ff or 2 * hidden.shape[-1].size)
        return [
            replace(
                own.shifted(distance, batch["segment"]), output=replace(own.output, hidden=state)
            )
            for distance, state in enumerate(heads(hidden), 1)
        ]

    def losses(
        self, model: TokenModel, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """The logs' `loss` is the model's own, and each head's is beside it."""
        own = model.predict_targets(batch, random)
        loss = own.cross_entropy()
        heads = [x.cross_entropy() for x in self._ahead(model, own, batch)]
        extra = mtf.add_n([x.minimized for x in heads]) * (self.weight / self.guesses)
        metrics: Mapping[str, Mean] = {f"guess_{n}_loss": x.mean for n, x in enumerate(heads, 1)}
        return replace(loss, minimized=loss.minimized + extra, metrics=metrics)

    def metrics(self, model: TokenModel, batch: MaskedBatch, frozen: Frozen) -> Metrics:
        """The usual figures, and the share of each head's guesses that are right."""
        own = model.predict_targets(batch)
        figures = dict(self._metrics_of(own, batch))
        for number, head in enumerate(self._ahead(model, own, batch), 1):
            is_right = mtf.to_float(mtf.equal(head.scores().rank, 0))
            figures[f"guess_{number}_accuracy"] = Mean.of(is_right, head.mask)
        return figures
