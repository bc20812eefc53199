"""Glow (Kingma and Dhariwal, 2018): an invertible map of images to Gaussian noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import Constant, weight
from mtf_lib.layers.flows import FlowStep
from mtf_lib.layers.images import conv2d, grid_dims
from mtf_lib.models.bases.image_generator import ImageGenerator
from mtf_lib.system.settings import Count, Whole

_FEATURES = "_flow"
_DOWN = mtf.Dimension("_down", 2)
_ACROSS = mtf.Dimension("_across", 2)


def _total(x: mtf.Tensor) -> mtf.Tensor:
    return mtf.reduce_sum(x, output_shape=x.shape.dims[:1])


def _fold(x: mtf.Tensor) -> mtf.Tensor:
    """Makes one pixel of each 2x2, with four times the features."""
    batch, rows, columns, features = x.shape
    rows, columns = grid_dims(x.mesh, rows.size // 2, columns.size // 2)
    x = mtf.reshape(x, [batch, rows, _DOWN, columns, _ACROSS, features])
    x = mtf.transpose(x, [batch, rows, columns, _DOWN, _ACROSS, features])
    return mtf.reshape(x, [batch, rows, columns, mtf.Dimension(_FEATURES, 4 * features.size)])


def _unfold(x: mtf.Tensor) -> mtf.Tensor:
    """The inverse of `_fold`."""
    batch, rows, columns, features = x.shape
    features = mtf.Dimension(_FEATURES, features.size // 4)
    x = mtf.reshape(x, [batch, rows, columns, _DOWN, _ACROSS, features])
    x = mtf.transpose(x, [batch, rows, _DOWN, columns, _ACROSS, features])
    return mtf.reshape(x, [batch, *grid_dims(x.mesh, 2 * rows.size, 2 * columns.size), features])


@dataclass(frozen=True, kw_only=True)
class Glow(ImageGenerator):
    """Each level folds the image, runs its steps, and turns half of the features into latents.

    The last level turns them all.

    Attributes:
        num_levels: How often the image is halved. Each level but the last sets half its channels
            aside.
        level_steps: The steps of each level.
        d_model: The channels within a coupling's network.
        pixel_levels: It reads each value as one of this many equal parts of 0 to 255.
    """

    uses_batch_statistics = True

    num_levels: Count = 3
    level_steps: Annotated[int, Whole(most=1024)] = 32
    d_model: Count = 512
    pixel_levels: Annotated[int, Whole(least=2, most=256)] = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_halves(self.num_levels, "num_levels")

    def _network(self, x: mtf.Tensor, outputs: mtf.Dimension) -> mtf.Tensor:
        x = mtf.relu(conv2d(mtf.cast(x, self.dtype), "input", self.d_model, 3))
        x = mtf.relu(conv2d(x, "hidden", self.d_model, 1))
        return conv2d(x, "output", outputs, 3, gain=0)

    def _steps(self, level: int) -> list[FlowStep]:
        return [FlowStep(f"level_{level}/step_{n}", self._network) for n in range(self.level_steps)]

    def _prior(self, level: int, kept: mtf.Tensor) -> list[mtf.Tensor]:
        """The mean and the log-deviation of a level's latents, given the features that go on.

        The last level's are learned constants, and `kept` only gives their shape.
        """
        both = mtf.Dimension(_FEATURES, 2 * kept.shape[-1].size)
        name = f"level_{level}/prior"
        if level < self.num_levels - 1:
            return mtf.split(conv2d(kept, name, both, 3, gain=0), both, 2)
        return mtf.split(weight(kept.mesh, name, [both], Constant(0)), both, 2)

    def transform(self, x: mtf.Tensor, training: bool) -> tuple[list[mtf.Tensor], mtf.Tensor]:
        """Each level's standard normal latents, and the log-determinant of that whole map."""
        x = mtf.rename_dimension(x, x.shape[-1].name, _FEATURES)
        latents = []
        terms = []
        for level in range(self.num_levels):
            x = _fold(x)
            for step in self._steps(level):
                x, log_determinant = step.forward(x, training)
                terms.append(_total(log_determinant))
            x, z = mtf.split(x, x.shape[-1], 2) if level < self.num_levels - 1 else (x, x)
            mean, log_stddev = self._prior(level, x)
            latents.append((z - mean) * mtf.exp(-log_stddev))
            terms.append(-_total(mtf.broadcast(log_stddev, z.shape)))
        return latents, mtf.add_n(terms)

    def inverse(self, latents: list[mtf.Tensor]) -> mtf.Tensor:
        """The input for which `transform` gives those latents."""
        x = latents[-1]
        for level in reversed(range(self.num_levels)):
            mean, log_stddev = self._prior(level, x)
            z = latents[level] * mtf.exp(log_stddev) + mean
            x = mtf.concat([x, z], _FEATURES) if level < self.num_levels - 1 else z
            for step in reversed(self._steps(level)):
                x = step.inverse(x)
            x = _unfold(x)
        return mtf.rename_dimension(x, _FEATURES, "_colors")

    def scaled(self, image: mtf.Tensor, noise: mtf.Tensor | float) -> mtf.Tensor:
        """Values from -0.5 to 0.5. `noise`, from 0 to 1, is the place within a value's level."""
        level = mtf.floordiv(image * self.pixel_levels, 256)
        return (mtf.to_float(level) + noise) / self.pixel_levels - 0.5

    def loss(self, batch: Any, training: bool) -> Mapping[str, mtf.Tensor]:
        """The negative log-density of each value with noise one level wide, in nats and bits."""
        image = batch["image"]
        noise = self.noise_for(image, training).uniform("within_level", image.shape.dims)
        latents, log_determinant = self.transform(self.scaled(image, noise), training)
        squares = mtf.add_n([_total(mtf.square(z)) for z in latents])
        nats = (squares / 2 - log_determinant) / (math.prod(self.size) * self.colors)
        nats += math.log(2 * math.pi) / 2 + math.log(self.pixel_levels)
        return {"loss": nats, "bits_per_dim": nats / math.log(2)}

    def to_latents(self, image: mtf.Tensor) -> list[mtf.Tensor]:
        """The latents of the middle of each value's level."""
        latents, _ = self.transform(self.scaled(image, 0.5), training=False)
        return latents

    def from_latents(self, latents: list[mtf.Tensor]) -> mtf.Tensor:
        """The images of some latents, with each level as one value from 0 to 255."""
        top = self.pixel_levels - 1.0
        level = (self.inverse(latents) + 0.5) * self.pixel_levels
        return mtf.to_float(mtf.to_int32(mtf.minimum(mtf.maximum(level, 0.0), top))) * (255 / top)

    def draw(self, batch: Any, random: RandomStream, temperature: float) -> mtf.Tensor:
        """The images of latents whose deviation is the temperature."""
        number = batch["number"]
        latents = []
        for level in range(1, self.num_levels + 1):
            grid = grid_dims(number.mesh, *(side >> level for side in self.size))
            size = self.colors * 2**level * (2 if level == self.num_levels else 1)
            dims = [*number.shape, *grid, mtf.Dimension(_FEATURES, size)]
            latents.append(random.normal("latents", dims) * temperature)
        return self.from_latents(latents)
