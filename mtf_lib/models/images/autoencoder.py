"""A convolutional autoencoder of images, with any bottleneck."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ops import indices
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.interfaces.loss import Distinct
from mtf_lib.layers.bottlenecks.base import Bottleneck, Code
from mtf_lib.layers.images import conv2d, grid_dims
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.layers.pixels import PixelSoftmax
from mtf_lib.models.bases.image_generator import ImageGenerator
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, InstanceOf, Whole


def _total(x: mtf.Tensor) -> mtf.Tensor:
    return mtf.reduce_sum(x, output_shape=x.shape.dims[:1])


def _mean(x: mtf.Tensor) -> mtf.Tensor:
    return mtf.reduce_mean(x, output_shape=x.shape.dims[:1])


@dataclass(frozen=True, kw_only=True)
class Autoencoder(ImageGenerator):
    """Halves an image several times, codes each pixel that is left, and mirrors all that.

    Attributes:
        bottleneck: Turns the features of each remaining pixel into a code.
        d_model: The channels at full size. Each halving doubles them, up to `max_channels`.
        max_channels: The channels double with each halving, up to this many.
        residual_blocks: At each size. A block has two separable convolutions.
        output: Gives the distribution of each value of the image.
        stacked: The bottleneck of a second autoencoder, which halves the code and codes it again.
        shared_latents: If set, each image's source has an autoencoder too, and training swaps
            this many of their latents at random. A source then stands for an image.
    """

    bottleneck: Annotated[Bottleneck, InstanceOf(Bottleneck)]
    d_model: Count = 64
    max_channels: Count = 1024
    halvings: Annotated[int, Whole(least=0)] = 5
    residual_blocks: Annotated[int, Whole(least=0, most=64)] = 0
    output: Annotated[PixelSoftmax, InstanceOf(PixelSoftmax)] = PixelSoftmax()
    stacked: Annotated[Bottleneck, InstanceOf(Bottleneck)] | None = None
    shared_latents: Annotated[int, Whole(least=0)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_halves(self.halvings + bool(self.stacked), "halvings")
        if self.shared_latents > self.bottleneck.size or (self.shared_latents and self.stacked):
            raise UserError(
                "Autoencoder.shared_latents is at most the bottleneck's size, and 0 with `stacked`."
            )

    @property
    def source_size(self) -> Sequence[int] | None:
        """The dual form reads a source as large as the image."""
        return self.size if self.shared_latents else None

    def _level(self, x: mtf.Tensor, name: str, level: int, **shape: Any) -> mtf.Tensor:
        """A convolution to the channels of a level, and that level's residual blocks."""
        channels = min(self.d_model * 2**level, self.max_channels)
        with scope(name):
            x = LayerNorm()(mtf.relu(conv2d(x, "kernel", channels, **shape)))
            for block in range(self.residual_blocks if level else 0):
                with scope(f"block_{block}"):
                    y = mtf.relu(conv2d(x, "first", channels, 3, separable=True))
                    x = LayerNorm()(x + conv2d(y, "second", channels, 3, separable=True))
        return x

    def _encode(self, x: mtf.Tensor, part: str, random: RandomStream | None = None) -> Code:
        """The code of an image, or for the part 'stacked' that of a code."""
        bottleneck, levels = self._stage(part)
        with scope(f"{part}/encoder"):
            x = conv2d(x if part == "stacked" else self.centred(x), "input", self.d_model, 1)
            for level in levels:
                x = self._level(x, f"level_{level}", level + 1, window=4, stride=2)
        with scope(f"{part}/bottleneck"):
            return bottleneck(x, random)

    def _decode(self, x: mtf.Tensor, part: str) -> mtf.Tensor:
        """From a code's value to the features of each pixel, or for 'stacked' to the code below."""
        _, levels = self._stage(part)
        with scope(f"{part}/decoder"):
            x = self._level(mtf.cast(x, self.dtype), "input", levels.stop, window=1)
            for level in reversed(levels):
                x = self._level(x, f"level_{level}", level, window=4, stride=2, transposed=True)
            if part == "stacked":
                return conv2d(mtf.to_float(x), "output", self.bottleneck.latents, 1)
        return x

    def _stage(self, part: str) -> tuple[Bottleneck, range]:
        """A part's bottleneck, and the levels that it halves."""
        if part == "stacked" and self.stacked:
            return self.stacked, range(self.halvings, self.halvings + 1)
        return self.bottleneck, range(self.halvings)

    def _sharing(self, own: mtf.Tensor, other: mtf.Tensor, chosen: Any = 1.0) -> mtf.Tensor:
        """`own`, with those shared latents taken from `other` for which `chosen` is 1."""
        is_shared = mtf.less(indices(own.mesh, own.shape[-1]), self.shared_latents)
        return own + (other - own) * (mtf.to_float(is_shared) * chosen)

    def loss(self, batch: Any, training: bool) -> Mapping[str, Any]:
        """The nats of each value, with any KL divergence. Evaluation adds the squared error."""
        image = batch["image"]
        random = self.noise_for(image, training) if training else None
        parts = ["image", "source"] if self.shared_latents else ["image"]
        codes = [self._encode(batch[part], part, random) for part in parts]
        values = [code.value for code in codes]
        if random and self.shared_latents:
            chosen = mtf.to_float(random.bernoulli("swap", values[0].shape.dims, 0.5))
            values = [self._sharing(x, y, chosen) for x, y in (values, values[::-1])]
        nats = []
        for part, value in zip(parts, values, strict=True):
            hidden = self._decode(value, part)
            with scope(part):
                nats.append(_total(self.output.nats(hidden, batch[part])))
        penalties = []
        if self.stacked:
            below = mtf.stop_gradient(values[0])
            codes.append(self._encode(below, "stacked", random))
            penalties.append(_mean(mtf.square(self._decode(codes[-1].value, "stacked") - below)))
        nats += [_total(code.nats) for code in codes if code.nats]
        penalties += [_mean(code.penalty) for code in codes if code.penalty]

        loss = mtf.add_n(nats) / (len(parts) * image.shape.size // image.shape[0].size)
        figures: dict[str, Any] = {"loss": loss}
        if training:
            figures["objective"] = mtf.add_n([loss, *penalties])
        else:
            figures["squared_error"] = _mean(mtf.square(self.predict(batch) - mtf.to_float(image)))
        if codes[0].number:
            figures["codes_in_use"] = Distinct(codes[0].number, batch.mask)
        return figures

    def to_latents(self, image: mtf.Tensor) -> list[mtf.Tensor]:
        """The value of its topmost code."""
        value = self._encode(image, "image").value
        return [self._encode(value, "stacked").value if self.stacked else value]

    def from_latents(
        self, latents: list[mtf.Tensor], random: RandomStream | None = None, temperature: float = 1
    ) -> mtf.Tensor:
        """The images of such a code. With `random`, an autoregressive output is sampled."""
        (value,) = latents
        hidden = self._decode(self._decode(value, "stacked") if self.stacked else value, "image")
        with scope("image"):
            return self.output.paint(hidden, self.colors, random, temperature)

    def draw(self, batch: Any, random: RandomStream, temperature: float) -> mtf.Tensor:
        """The images of random codes, which take any shared latents from their sources."""
        part = "stacked" if self.stacked else "image"
        bottleneck, levels = self._stage(part)
        grid = grid_dims(batch["number"].mesh, *(side >> levels.stop for side in self.size))
        with scope(f"{part}/bottleneck"):
            value = bottleneck.draw(random, [*batch["number"].shape, *grid], temperature)
        if self.shared_latents:
            value = self._sharing(value, self._encode(batch["source"], "source").value)
        return self.from_latents([value], random, temperature)
