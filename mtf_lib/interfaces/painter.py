"""How a model gives whole images in one pass."""

from typing import Protocol, runtime_checkable

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream

# In the batch that a painter draws for: each picture's number, [batch].
NUMBER = "number"


@runtime_checkable
class Painter(Protocol):
    """A model that draws images. Those are [batch, rows, columns, _colors], from 0 to 255."""

    def draw(self, batch: Batch, random: RandomStream, temperature: float) -> mtf.Tensor:
        """An image for each `number` of the batch, which also has any `source`."""


@runtime_checkable
class HasLatents(Protocol):
    """A model that turns an image into latents, and those back into an image."""

    def to_latents(self, image: mtf.Tensor) -> list[mtf.Tensor]:
        """Some tensors of floats, each with `batch` first."""

    def from_latents(self, latents: list[mtf.Tensor]) -> mtf.Tensor:
        """The images of such tensors, or of a weighted mean of two images' tensors."""
