"""Stochastic video generation with a learned prior (Denton and Fergus, 2018)."""

from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.layers.frame_coder import FrameCoder
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.lstm import LSTM
from mtf_lib.models.bases.video_model import Forecast, Moment, VideoModel
from mtf_lib.system.settings import Count, InstanceOf, NonNegative


@dataclass(frozen=True, kw_only=True)
class Emily(VideoModel):
    """Three LSTMs over the codes of frames give a posterior, a prior and the next code.

    The decoder also reads the features of the last frame that was given.

    Attributes:
        coder: Turns a frame into a code, and back.
        units: Those of each LSTM.
        latent_size: The numbers of each frame's latent.
        kl_weight: That of the posterior's KL divergence from the prior.
    """

    coder: Annotated[FrameCoder, InstanceOf(FrameCoder)] = FrameCoder()
    units: Count = 256
    latent_size: Count = 64
    kl_weight: NonNegative = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_halves(self.coder.halvings, "coder")

    @property
    def _lstms(self) -> dict[str, LSTM]:
        return {
            "posterior": LSTM(self.units),
            "prior": LSTM(self.units),
            "next": LSTM(self.units, 2),
        }

    def begin(
        self, first: mtf.Tensor, seen: mtf.Tensor | None, random: RandomStream
    ) -> tuple[Any, None]:
        first = mtf.cast(first, self.dtype)
        _, skips = self.coder.encode(first)
        return ({name: lstm.zeros(first) for name, lstm in self._lstms.items()}, skips), None

    def next_frame(self, moment: Moment, state: Any) -> Forecast:
        """Its latent is the posterior's where the next frame is known, and else the prior's."""
        memories, old_skips = dict(state[0]), state[1]
        (last,) = moment.frames
        code, skips = self.coder.encode(mtf.cast(last, self.dtype))
        next_code, _ = self.coder.encode(mtf.cast(moment.target, self.dtype))
        is_given = mtf.cast(moment.is_given, self.dtype)
        skips = [old + (new - old) * is_given for old, new in zip(old_skips, skips, strict=True)]
        code = moment.modulated(code, "action", moment.action)

        def read(name: str, x: mtf.Tensor, outputs: list[mtf.Dimension]) -> mtf.Tensor:
            with scope(name):
                memories[name], y = self._lstms[name].step(None, memories[name], x)
                return linear(y, "output", [y.shape[-1]], outputs, use_bias=True)

        both, latents = mtf.Dimension("_moments", 2), mtf.Dimension("_latents", self.latent_size)
        inferred = mtf.to_float(read("posterior", next_code, [both, latents]))
        prior = mtf.to_float(read("prior", code, [both, latents]))
        mean, log_variance = mtf.unstack(prior + (inferred - prior) * moment.is_known, both)
        prior_mean, prior_log_variance = mtf.unstack(prior, both)
        log_ratio = log_variance - prior_log_variance
        squares = mtf.square(mean - prior_mean) * mtf.exp(-prior_log_variance)
        divergence = mtf.reduce_sum(
            mtf.exp(log_ratio) - log_ratio - 1 + squares, reduced_dim=latents
        )
        latent = mean + moment.random.normal("latent", mean.shape.dims) * mtf.exp(log_variance / 2)
        x = join([code, mtf.cast(latent, self.dtype)], "_inputs")
        predicted = mtf.tanh(read("next", x, [code.shape[-1]]))
        frame = self.coder.decode(predicted, skips, last.shape[-1])
        return Forecast(frame, (memories, skips), predicted, divergence * (self.kl_weight / 2))
