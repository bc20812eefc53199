"""Tensor2Tensor's basic models of the next frame (Kaiser et al., 2019)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ops import indices
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.layers.images import conv2d
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.lstm import ConvLSTM
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.models.bases.video_model import Forecast, Moment, VideoModel
from mtf_lib.system.settings import Count, InstanceOf, NonNegative, Whole

_LEVELS = mtf.Dimension("_levels", 256)
_MOST_DOUBLINGS = 2


@dataclass(frozen=True, kw_only=True)
class BasicNextFrame(VideoModel):
    """A U-Net over the last frames, stacked as channels, with a softmax for each value.

    Attributes:
        d_model: The channels at full size. The first two halvings each double them.
        middle_layers: The convolutions at the smallest size.
        latent: A `GaussianLatent` or a `DiscreteLatent`, which joins the middle.
        memory: A `ConvLSTM`, of which two then stand in the middle.
        loss_cutoff: A value's loss below this is ignored.
    """

    d_model: Count = 64
    halvings: Annotated[int, Whole(least=0)] = 6
    middle_layers: Annotated[int, Whole(0, 64)] = 2
    latent: Annotated[Callable[..., Any], InstanceOf("__call__")] | None = None
    memory: Annotated[ConvLSTM, InstanceOf(ConvLSTM)] | None = None
    loss_cutoff: NonNegative = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_halves(self.halvings, "halvings")

    @property
    def window(self) -> int:
        return self.input_frames

    def begin(
        self, first: mtf.Tensor, seen: mtf.Tensor | None, random: RandomStream
    ) -> tuple[Any, None]:
        like = mtf.cast(first, self.dtype)
        return [
            self.memory.zeros(like, self.halvings) for _ in range(2)
        ] if self.memory else [], None

    def _layer(
        self, x: mtf.Tensor, name: str, channels: int, window: int, **options: Any
    ) -> mtf.Tensor:
        with scope(name):
            return LayerNorm()(mtf.relu(conv2d(x, "kernel", channels, window, **options)))

    def next_frame(self, moment: Moment, state: Any) -> Forecast:
        """The likeliest level of each value."""
        frames = [mtf.cast(x * 2 - 1, self.dtype) for x in (*moment.frames, moment.target)]
        x = conv2d(join(frames[:-1], "_stacked"), "input", self.d_model, 1)
        # A convolution alone cannot tell where in the frame it is.
        for name, dim in zip(("row", "column"), x.shape.dims[1:3], strict=True):
            place = mtf.one_hot(
                indices(x.mesh, dim), mtf.Dimension("_places", dim.size), dtype=x.dtype
            )
            x += linear(place, name, [place.shape[-1]], [x.shape[-1]])
        skips = []
        for number in range(self.halvings):
            skips.append(x)
            channels = self.d_model << min(number + 1, _MOST_DOUBLINGS)
            x = self._layer(x, f"halving_{number}", channels, 4, stride=2)
        x = moment.modulated(x, "action", moment.action)
        penalty = None
        if self.latent:
            seen = join(frames, "_stacked") if moment.sees_future else None
            with scope("latent"):
                latent, penalty = self.latent(x, seen, moment.random)
            x = moment.modulated(x, "latent", latent)
        for number in range(self.middle_layers):
            x += self._layer(x, f"middle_{number}", x.shape[-1].size, 3)
        new_state = []
        for number, old in enumerate(state):
            assert self.memory
            new, hidden = self.memory.step(f"memory_{number}", old, x)
            x += conv2d(hidden, f"memory_{number}_output", x.shape[-1].size, 1)
            new_state.append(new)
        features = x
        for number, skip in reversed(list(enumerate(skips))):
            x = moment.modulated(x, f"action_{number}", moment.action)
            x = self._layer(
                x, f"doubling_{number}", skip.shape[-1].size, 4, stride=2, transposed=True
            )
            x = self._layer(x + skip, f"joining_{number}", skip.shape[-1].size, 1)
        colors = moment.target.shape[-1]
        logits = linear(
            x, "logits", [x.shape[-1]], [colors, _LEVELS], use_bias=True, gives_logits=True
        )
        frame = mtf.to_float(mtf.argmax(mtf.stop_gradient(logits), _LEVELS)) / 255
        return Forecast(frame, new_state, features, penalty, logits)

    def frame_error(self, forecast: Forecast, truth: mtf.Tensor) -> mtf.Tensor:
        """The mean cross-entropy of the values, above `loss_cutoff`."""
        levels = mtf.one_hot(mtf.to_int32(truth * 255 + 0.5), _LEVELS)
        picked = mtf.reduce_sum(forecast.logits * levels, reduced_dim=_LEVELS)
        nats = mtf.reduce_logsumexp(forecast.logits, _LEVELS) - picked
        return mtf.reduce_mean(mtf.relu(nats - self.loss_cutoff), output_shape=truth.shape.dims[:1])
