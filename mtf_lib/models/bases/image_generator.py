"""The base of the models that draw a whole image in one pass."""

from abc import abstractmethod
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.data.features import IMAGE
from mtf_lib.interfaces.painter import HasLatents
from mtf_lib.layers.evaluation_noise import random_by_image
from mtf_lib.models.bases.image_model import ImageModel
from mtf_lib.system.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ImageGenerator(ImageModel):
    """The base of a generative model of images. Write `draw`, and `loss` or an objective.

    One that also has `to_latents(image)` and `from_latents(latents)` can reconstruct images, and
    interpolate between them. The latents are a list of tensors.
    """

    @property
    def reads_labels(self) -> bool:
        """It reads none."""
        return False

    @abstractmethod
    def draw(self, batch: Batch, random: RandomStream, temperature: float) -> mtf.Tensor:
        """An image, from 0 to 255, for each `number` of the batch, which also has any `source`."""

    def noise_for(self, image: mtf.Tensor, training: bool) -> RandomStream:
        """Random numbers for a loss. Outside training each image seeds its own, so it repeats."""
        return image.graph.random if training else random_by_image(image)

    def predict(self, batch: Batch) -> mtf.Tensor:
        """Each image's reconstruction from its latents."""
        if not isinstance(self, HasLatents):
            raise UserError(f"A {type(self).__name__} has no latents of an image to give it back.")
        return self.from_latents(self.to_latents(batch[IMAGE]))
