"""Stochastic adversarial video prediction (Lee et al., 2018)."""

from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.interfaces.loss import Loss, Mean
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.convolution_nd import convolution
from mtf_lib.layers.joining import join
from mtf_lib.models.bases.video_model import Forecast, Moment
from mtf_lib.models.video.sv2p import SV2P
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, NonNegative, OneOf

_LEAK = 0.1


@dataclass(frozen=True)
class _WithCritics(Objective):
    """One critic judges clips from the posterior, and one those from the prior."""

    def losses(self, model: "SAVP", batch: Any, random: Any, frozen: Any) -> dict[str, Loss]:
        inferred = model.rollout(batch, random, sees_future=True, training=True)
        drawn = model.rollout(batch, random, sees_future=False)
        figures = {k: Mean.of(x, batch.mask) for k, x in model.figures(batch, inferred).items()}
        fooling, judging = [], []
        for name, outputs in ("posterior", inferred), ("prior", drawn):
            real, fake = (
                model.critic(name, x) for x in (model.true_frames(batch), outputs["frames"])
            )
            fooling.append(mtf.softplus(-fake))
            judging.append(mtf.softplus(-real) + mtf.softplus(fake))
        adversarial = Mean.of(mtf.add_n(fooling), batch.mask)
        minimized = figures.pop("objective").value + adversarial.value * model.critic_weight
        loss = figures.pop("loss")
        metrics = {"adversarial_loss": adversarial, **figures}
        return {
            "": Loss(loss, metrics=metrics, minimized=minimized, variables="predictor/*"),
            "critic": Loss(Mean.of(mtf.add_n(judging), batch.mask), variables="critics/*"),
        }

    def metrics(self, model: "SAVP", batch: Any, frozen: Any) -> dict[str, Mean]:
        """Those of any model of video."""
        return {name: Mean.of(x, batch.mask) for name, x in model.loss(batch, False).items()}


@dataclass(frozen=True, kw_only=True)
class SAVP(SV2P):
    """SV2P with the absolute error, a latent for each frame, and critics of whole clips.

    Attributes:
        critic_weight: That of their verdicts in the predictor's loss. With 0 there are none.
        critic_channels: Those of a critic's first convolution. Each later one doubles them.
        error: That of each value. Where little moves, the absolute one may only teach copying.
    """

    critic_weight: NonNegative = 0.01
    critic_channels: Count = 32
    error: Annotated[str, OneOf("absolute", "squared")] = "absolute"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.latent:
            raise UserError("SAVP needs its latent. For a deterministic model, use SV2P.")

    def begin(
        self, first: mtf.Tensor, seen: mtf.Tensor | None, random: RandomStream
    ) -> tuple[Any, None]:
        return self._empty_cells(first), None

    def next_frame(self, moment: Moment, state: Any) -> Forecast:
        """Its latent is inferred from the next frame where that is known, and else drawn."""
        assert self.latent
        (last,) = moment.frames
        with scope("latent"):
            pair = join([last, moment.target], "_stacked")
            latent, divergence = self.latent(last, pair, moment.random)
            if not moment.sees_future:
                drawn, _ = self.latent(last, None, moment.random)
                latent = latent * moment.is_known + drawn * (1 - moment.is_known)
        return self._blend(moment, state, latent)._replace(penalty=divergence)

    def frame_error(self, forecast: Forecast, truth: mtf.Tensor) -> mtf.Tensor:
        """The mean absolute or squared error."""
        if self.error == "squared":
            return super().frame_error(forecast, truth)
        return mtf.reduce_mean(mtf.abs(forecast.frame - truth), output_shape=truth.shape.dims[:1])

    def critic(self, name: str, clips: mtf.Tensor) -> mtf.Tensor:
        """A logit for each clip, from three-dimensional convolutions with spectral norm."""
        x = clips * 2 - 1
        names = x.shape.dimension_names[1:4]
        with scope(f"critics/{name}"):
            for number in range(4):
                is_last = number == 3
                size = 1 if is_last else self.critic_channels << number
                x = convolution(
                    x if number == 0 else mtf.leaky_relu(x, _LEAK),
                    f"layer_{number}",
                    names,
                    mtf.Dimension("_logit" if is_last else "channels", size),
                    3,
                    stride=1 if is_last else (1, 2, 2),
                    use_bias=True,
                    spectral_norm=True,
                )
                # Its maps soon get too small to split.
                for old in (name for name in names if name in ("rows", "columns")):
                    x = mtf.rename_dimension(x, old, f"_{old}")
                names = x.shape.dimension_names[1:4]
        return mtf.reduce_mean(x, output_shape=x.shape.dims[:1])

    def default_objective(self) -> Objective:
        """Its own loss, and with a `critic_weight` the game with its critics."""
        return _WithCritics() if self.critic_weight else super().default_objective()
