"""Glow over frames (Kumar et al., 2020)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers.images import conv2d
from mtf_lib.layers.joining import join
from mtf_lib.models.bases.video_model import Forecast, Moment, VideoModel
from mtf_lib.models.images.glow import Glow
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, NonNegative, Whole


@dataclass(frozen=True, kw_only=True)
class VideoGlow(VideoModel):
    """One Glow turns each frame into latents. Convolutions predict those from the earlier ones.

    Attributes:
        num_levels: How often the flow halves a frame.
        level_steps: The flow's steps at each size.
        pixel_levels: The levels to which each value is rounded.
        temperature: Multiplies the deviation with which it draws.
    """

    uses_batch_statistics = True

    num_levels: Count = 3
    level_steps: Annotated[int, Whole(most=1024)] = 24
    d_model: Count = 512
    pixel_levels: Annotated[int, Whole(least=2, most=256)] = 256
    temperature: NonNegative = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_halves(self.num_levels, "num_levels")
        if self.reward_classes:
            raise UserError("VideoGlow learns only the likelihood of frames, and so no rewards.")

    @property
    def window(self) -> int:
        return self.input_frames

    @property
    def _flow(self) -> Glow:
        names = "image_size colors activation_dtype num_levels level_steps d_model pixel_levels"
        return Glow(**{name: getattr(self, name) for name in names.split()})

    def _prior(
        self, level: int, earlier: list[mtf.Tensor], action: mtf.Tensor | None
    ) -> tuple[mtf.Tensor, mtf.Tensor]:
        """The mean and the log-deviation of one level's latents, from those of earlier frames."""
        features = earlier[0].shape[-1]
        with scope(f"level_{level}/motion"):
            x = mtf.cast(join(earlier, "_stacked"), self.dtype)
            x = Moment.modulated(mtf.relu(conv2d(x, "input", self.d_model, 3)), "action", action)
            for name in "first", "second":
                x += mtf.relu(conv2d(x, name, self.d_model, 3))
            mean, log_stddev = (conv2d(x, name, features, 3, gain=0) for name in ("mean", "stddev"))
        return mtf.to_float(mean), mtf.to_float(log_stddev)

    def next_frame(self, moment: Moment, state: Any) -> Forecast:
        """The frame of latents that are drawn from that prior."""
        by_frame = [self._flow.to_latents(mtf.to_int32(x * 255 + 0.5)) for x in moment.frames]
        latents = []
        for level, earlier in enumerate(zip(*by_frame, strict=True)):
            mean, log_stddev = self._prior(level, list(earlier), moment.action)
            noise = moment.random.normal("latents", mean.shape.dims) * self.temperature
            latents.append(mean + noise * mtf.exp(log_stddev))
        return Forecast(self._flow.from_latents(latents) / 255, state, latents[-1])

    def _nats(self, batch: Any, training: bool) -> mtf.Tensor:
        """The mean negative log-density of the values to predict, each given the true past."""
        clips = batch["frames"]
        rows, frames, *image = clips.shape
        noise = self._flow.noise_for(clips, training).uniform("within_level", clips.shape.dims)
        x = self._flow.scaled(clips, noise)
        x = mtf.reshape(x, [mtf.Dimension("batch", rows.size * frames.size), *image])
        latents, log_determinant = self._flow.transform(x, training)

        def of_window(x: mtf.Tensor, first: int) -> mtf.Tensor:
            """`output_frames` of each clip from `first`, as rows of a batch."""
            _, *rest = x.shape
            x = mtf.slice(
                mtf.reshape(x, [rows, frames, *rest]), first, self.output_frames, "_frames"
            )
            return mtf.reshape(x, [mtf.Dimension("batch", rows.size * self.output_frames), *rest])

        action = None
        if self.num_actions:
            action = of_window(mtf.reshape(batch["actions"], x.shape[:1]), self.input_frames - 1)
            action = mtf.one_hot(action, mtf.Dimension("_actions", self.num_actions))
        nats = -of_window(log_determinant, self.input_frames)
        for level, z in enumerate(latents):
            *earlier, target = (of_window(z, first) for first in range(self.input_frames + 1))
            mean, log_stddev = self._prior(level, earlier, action)
            terms = mtf.square((target - mean) * mtf.exp(-log_stddev)) / 2 + log_stddev
            nats += mtf.reduce_sum(terms, output_shape=nats.shape)
        nats = mtf.reshape(nats, [rows, mtf.Dimension("_frames", self.output_frames)])
        return nats / mtf.Shape(image).size + math.log(math.sqrt(2 * math.pi) * self.pixel_levels)

    def loss(self, batch: Any, training: bool) -> Mapping[str, mtf.Tensor]:
        """That in nats and in bits. Evaluation adds the figures of the frames that it draws."""
        with scope("predictor"):
            nats = self._nats(batch, training)
        figures = {} if training else super().loss(batch, training)
        return {**figures, "loss": nats, "bits_per_dim": nats / math.log(2)}
