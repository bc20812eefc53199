"""Bottlenecks of real numbers."""

from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ramp import ramp
from mtf_lib.core.random import RandomStream
from mtf_lib.layers.bottlenecks.base import Bottleneck, Code
from mtf_lib.system.settings import CountOrZero, NonNegative


@dataclass(frozen=True)
class TanhBottleneck(Bottleneck):
    """Numbers from -1 to 1. Training adds uniform noise of up to `noise` either way.

    Attributes:
        noise: Training adds uniform noise of up to this size.
    """

    _: KW_ONLY
    noise: NonNegative = 0.1

    def __call__(
        self, x: mtf.Tensor, random: RandomStream | None, mask: mtf.Tensor | None = None
    ) -> Code:
        y = mtf.tanh(self._project(x))
        if random:
            y += (random.uniform("noise", y.shape.dims) * 2 - 1) * self.noise
        return Code(y)

    def draw(
        self, random: RandomStream, places: list[mtf.Dimension], temperature: float
    ) -> mtf.Tensor:
        """Uniform numbers, from minus the temperature to the temperature."""
        return (random.uniform("code", [*places, self.latents]) * 2 - 1) * temperature


@dataclass(frozen=True)
class GaussianBottleneck(Bottleneck):
    """A variational autoencoder's (Kingma and Welling, 2013). Outside training it gives the mean.

    Attributes:
        kl_weight: Multiplies the KL divergence from N(0, 1), which rises over `warmup_steps`.
        warmup_steps: The steps over which `kl_weight` is reached.
    """

    _: KW_ONLY
    kl_weight: NonNegative = 1.0
    warmup_steps: CountOrZero = 0

    def __call__(
        self, x: mtf.Tensor, random: RandomStream | None, mask: mtf.Tensor | None = None
    ) -> Code:
        mean = self._project(x, "mean")
        log_variance = self._project(x, "log_variance")
        divergence = (mtf.square(mean) + mtf.exp(log_variance) - 1 - log_variance) / 2
        weight = ramp(x.mesh, self.warmup_steps) * self.kl_weight
        y = mean
        if random:
            y += random.normal("noise", mean.shape.dims) * mtf.exp(log_variance / 2)
        return Code(y, nats=mtf.reduce_sum(divergence, reduced_dim=self.latents) * weight)

    def draw(
        self, random: RandomStream, places: list[mtf.Dimension], temperature: float
    ) -> mtf.Tensor:
        """Normal numbers, whose deviation is the temperature."""
        return random.normal("code", [*places, self.latents]) * temperature
