"""Adversarial training (Madry et al., 2017): learning from images that an attack has changed."""

from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.data.features import IMAGE, LABEL
from mtf_lib.interfaces.loss import Loss, MaskedBatch
from mtf_lib.interfaces.objective import Frozen, Metrics, Objective
from mtf_lib.layers.attacks import Attack
from mtf_lib.layers.evaluation_noise import random_by_image
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import InstanceOf, NonNegative, Rate, Settings


@dataclass(frozen=True, kw_only=True)
class AdversarialTraining(Settings, Objective):
    """A classifier's usual loss, on images that are attacked anew at each step.

    The attack sees the model as it is outside training.

    Attributes:
        attack: How the images are changed.
        epsilon: The most that a value, from 0 to 255, is changed by.
        clean_share: Training leaves this share of the images as they are.
    """

    attack: Annotated[Attack, InstanceOf(Attack)] = Attack()
    epsilon: NonNegative = 8.0
    clean_share: Rate = 0.0

    def _attacked(self, model: Any, batch: MaskedBatch, random: RandomStream) -> mtf.Tensor:
        if not model.classifies_images:
            raise UserError(
                f"AdversarialTraining is for a classifier of images, unlike {type(model).__name__}."
            )
        return self.attack(
            lambda x: model.predict({IMAGE: x}), batch[IMAGE], batch[LABEL], self.epsilon, random
        )

    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """The model's own loss and figures, of the attacked images."""
        assert random
        image = self._attacked(model, batch, random)
        is_clean = random.bernoulli("clean", batch.mask.shape.dims, self.clean_share)
        image = ops.select(is_clean, mtf.to_float(batch[IMAGE]), image)
        changed = MaskedBatch({**batch, IMAGE: image}, batch.mask)
        return model.default_objective().losses(model, changed, random, frozen)

    def metrics(self, model: Any, batch: MaskedBatch, frozen: Frozen) -> Metrics:
        """The figures under attack, and as `clean_NAME` those of the images themselves."""
        usual = model.default_objective()
        clean = usual.metrics(model, batch, frozen)
        image = self._attacked(model, batch, random_by_image(batch[IMAGE]))
        attacked = usual.metrics(model, MaskedBatch({**batch, IMAGE: image}, batch.mask), frozen)
        return {**attacked, **{f"clean_{name}": x for name, x in clean.items()}}
