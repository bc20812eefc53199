"""Stochastic variational video prediction (Babaeizadeh et al., 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.layers.images import conv2d
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.lstm import ConvLSTM
from mtf_lib.layers.moving_pixels import filtered_copies
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.layers.video_latents import GaussianLatent
from mtf_lib.models.bases.video_model import Forecast, Moment, VideoModel
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, InstanceOf, Whole

# How often the image has been halved at each of the seven cells.
_HALVINGS = (1, 1, 2, 2, 3, 2, 1)
_MIDDLE = 4
_KERNEL = [mtf.Dimension("_down", 5), mtf.Dimension("_across", 5)]


@dataclass(frozen=True, kw_only=True)
class SV2P(VideoModel):
    """A U-Net of convolutional LSTMs. Masks blend the last frame, moved copies and a drawn one.

    Attributes:
        channels: Those of the seven cells.
        cell_window: The side of each cell's convolution.
        num_kernels: Each makes one moved copy.
        latent: One is drawn for a whole clip. With None the model is deterministic.
    """

    channels: Sequence[Count] = (32, 32, 64, 64, 128, 64, 32)
    cell_window: Annotated[int, Whole(most=31)] = 5
    num_kernels: Count = 10
    latent: Annotated[GaussianLatent, InstanceOf(GaussianLatent)] | None = GaussianLatent()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_halves(max(_HALVINGS), "channels")
        if len(self.channels) != len(_HALVINGS):
            raise UserError(f"{type(self).__name__}.channels takes a list of seven numbers.")

    def _empty_cells(self, first: mtf.Tensor) -> list[Any]:
        like = mtf.cast(first, self.dtype)
        sizes = zip(self.channels, _HALVINGS, strict=True)
        return [ConvLSTM(channels).zeros(like, halvings) for channels, halvings in sizes]

    def begin(
        self, first: mtf.Tensor, seen: mtf.Tensor | None, random: RandomStream
    ) -> tuple[Any, mtf.Tensor | None]:
        """The cells' states, and the clip's latent."""
        latent = divergence = None
        if self.latent:
            with scope("latent"):
                latent, divergence = self.latent(first, seen, random)
        return (self._empty_cells(first), latent), divergence

    def next_frame(self, moment: Moment, state: Any) -> Forecast:
        cells, latent = state
        forecast = self._blend(moment, cells, latent)
        return forecast._replace(state=(forecast.state, latent))

    def _blend(self, moment: Moment, cells: list[Any], latent: mtf.Tensor | None) -> Forecast:
        """The next frame for one latent, and the cells' new states."""
        (last,) = moment.frames
        x = mtf.cast(last * 2 - 1, self.dtype)
        skips: list[mtf.Tensor] = []
        new_cells = []
        for number, (channels, halvings) in enumerate(zip(self.channels, _HALVINGS, strict=True)):
            with scope(f"cell_{number}"):
                if halvings > len(skips):
                    skips.append(x)
                    x = conv2d(x, "halving", channels, 3, stride=2)
                elif halvings < len(skips):
                    x = conv2d(x, "doubling", channels, 3, stride=2, transposed=True)
                    x = join([x, skips.pop()], "_inputs")
                if number == _MIDDLE:
                    x = moment.modulated(x, "action", moment.action)
                    x = moment.modulated(x, "latent", latent)
                cell, x = ConvLSTM(channels, self.cell_window).step("gates", cells[number], x)
                x = LayerNorm()(x)
            new_cells.append(cell)
            if number == _MIDDLE:
                middle = x
        x = mtf.relu(conv2d(x, "doubling", self.channels[-1], 3, stride=2, transposed=True))
        x = mtf.to_float(join([x, skips.pop()], "_inputs"))

        batch, *dims = middle.shape
        inputs = mtf.Dimension("_inputs", mtf.Shape(dims).size)
        copies = mtf.Dimension("_copies", self.num_kernels)
        flat = mtf.reshape(mtf.to_float(middle), [batch, inputs])
        kernels = mtf.softplus(linear(flat, "kernels", [inputs], [copies, *_KERNEL], use_bias=True))
        kernels /= mtf.reduce_sum(kernels, output_shape=[batch, copies])
        drawn = mtf.sigmoid(conv2d(x, "drawn", last.shape[-1], 1))
        whole = mtf.stack([last, drawn], copies.name, last.shape.ndims)
        layers = mtf.concat([whole, filtered_copies(last, kernels)], copies.name)
        masks = mtf.softmax(conv2d(x, "masks", layers.shape[-1], 1), layers.shape[-1])
        return Forecast(mtf.reduce_sum(layers * masks, output_shape=last.shape), new_cells, middle)
