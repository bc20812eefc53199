"""Scheduled sampling (Bengio et al., 2015), in two parallel passes (Duckworth et al., 2019)."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.ramp import ramp
from mtf_lib.core.random import RandomStream
from mtf_lib.interfaces.decoder import Decoder
from mtf_lib.interfaces.loss import Loss, MaskedBatch
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.interfaces.objective import Frozen
from mtf_lib.objectives.likelihood import Likelihood
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import CountOrZero, Settings, Share


@dataclass(frozen=True, kw_only=True)
class ScheduledSampling(Settings, Likelihood):
    """The usual loss, of a pass that reads some of the model's own tokens, not the true ones.

    Those are drawn from a first pass over the true tokens, which has no dropout and no gradient.

    Attributes:
        share: Of the earlier targets, how many are replaced, from 0 to 1.
        warmup_steps: The share rises to that from 0, in a line.
    """

    share: Share = 0.5
    warmup_steps: CountOrZero = 50_000

    def mixed_inputs(
        self, model: TokenModel, batch: MaskedBatch, random: RandomStream
    ) -> mtf.Tensor:
        """The batch's `inputs`, with some of those that were targets drawn from the model."""
        first = model.predict_targets(batch)
        noise = random.gumbel("scheduled_token", first.logits.shape.dims)
        drawn = ops.argmax(mtf.to_float(first.logits) + noise, first.classes)
        share = ramp(drawn.mesh, self.warmup_steps) * self.share
        is_chosen = mtf.less(random.uniform("scheduled_place", drawn.shape.dims), share)
        was_target = first.shifted(-1, batch["segment"]).mask
        drawn_before = mtf.shift(drawn, 1, drawn.shape[-1], wrap=False)
        return ops.select(mtf.logical_and(is_chosen, was_target), drawn_before, batch["inputs"])

    def losses(
        self, model: TokenModel, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """The mean cross-entropy of the second pass. Evaluation reads only true tokens."""
        if not (isinstance(model, TokenModel) and isinstance(model.make_decoder(), Decoder)):
            raise UserError(
                f"ScheduledSampling needs a model that writes a token at a time, unlike "
                f"{type(model).__name__}."
            )
        if random:
            inputs = self.mixed_inputs(model, batch, random)
            batch = MaskedBatch({**batch, "inputs": inputs}, batch.mask)
        return super().losses(model, batch, random, frozen)
