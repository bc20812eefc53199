"""Latents that carry what a video's past does not tell of its future.

Each is called with `past`, features of [batch, ..., channels], and `seen`: frames that include the
future, stacked as channels. With none seen, it draws from its prior. It returns [batch, _latents],
and a loss for each clip.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.ramp import ramp
from mtf_lib.core.random import RandomStream
from mtf_lib.core.scan import scan
from mtf_lib.core.variables import scope
from mtf_lib.layers.bottlenecks.bits import SignBottleneck
from mtf_lib.layers.images import conv2d
from mtf_lib.layers.linear import linear
from mtf_lib.layers.losses import cross_entropy
from mtf_lib.layers.lstm import LSTM
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, CountOrZero, NonNegative, Settings, Whole

_SMALLEST_SIDE = 4


def _flat(x: mtf.Tensor) -> mtf.Tensor:
    """All of each row's values, in float32."""
    batch, *dims = x.shape
    return mtf.reshape(mtf.to_float(x), [batch, mtf.Dimension("_features", mtf.Shape(dims).size)])


def _summary(seen: mtf.Tensor, channels: int) -> mtf.Tensor:
    """The features of a tower of convolutions, which halve the frames down to 4 by 4."""
    x = conv2d(seen, "input", channels, 3)
    while max(x.shape.to_integer_list[1:3]) > _SMALLEST_SIDE:
        with scope(f"at_{x.shape[1].size}_by_{x.shape[2].size}"):
            x = conv2d(mtf.relu(LayerNorm()(x)), "kernel", channels, 3, stride=2)
    return _flat(mtf.relu(x))


@dataclass(frozen=True)
class GaussianLatent(Settings):
    """A variational latent, whose prior is N(0, 1).

    Attributes:
        size: The numbers of the latent.
        channels: Those of the convolutions that infer it.
        kl_weight: That of its KL divergence from the prior.
        noise_steps: Training begins with this many steps in which it is pure noise.
        free_steps: For this many more, its KL divergence costs nothing.
    """

    size: Count = 8
    _: KW_ONLY
    channels: Count = 32
    kl_weight: NonNegative = 1e-3
    noise_steps: CountOrZero = 0
    free_steps: CountOrZero = 0

    def __call__(
        self, past: mtf.Tensor, seen: mtf.Tensor | None, random: RandomStream
    ) -> tuple[mtf.Tensor, mtf.Tensor]:
        batch, latents = past.shape[0], mtf.Dimension("_latents", self.size)
        noise = random.normal("noise", [batch, latents])
        if seen is None:
            return noise, mtf.zeros(past.mesh, [batch])

        def is_after(steps: int) -> mtf.Tensor:
            return mtf.to_float(mtf.greater_equal(ramp(past.mesh, steps), 1.0))

        x = _summary(seen, self.channels)
        mean, log_variance = (
            linear(x, name, [x.shape[-1]], [latents], gain=0.1, use_bias=True)
            * is_after(self.noise_steps)
            for name in ("mean", "log_variance")
        )
        terms = mtf.square(mean) + mtf.exp(log_variance) - 1 - log_variance
        weight = is_after(self.noise_steps + self.free_steps) * (self.kl_weight / 2)
        divergence = mtf.reduce_sum(terms, reduced_dim=latents)
        return mean + noise * mtf.exp(log_variance / 2), divergence * weight


@dataclass(frozen=True)
class DiscreteLatent(Settings):
    """Bits, which an LSTM learns to predict from the past, `group_size` at a time.

    Attributes:
        size: The number of bits.
        channels: Those of the convolutions that infer them.
        group_size: The bits that the LSTM predicts at once.
        units: Those of the LSTM.
        warmup_steps: Over these, ever more of the bits are rounded in training.
        prior_weight: That of the LSTM's cross-entropy.
    """

    size: Count = 128
    _: KW_ONLY
    channels: Count = 32
    group_size: Annotated[int, Whole(most=16)] = 8
    units: Count = 128
    warmup_steps: CountOrZero = 40_000
    prior_weight: NonNegative = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size % self.group_size:
            raise UserError("DiscreteLatent.size must be a multiple of its group_size.")

    def _prior(
        self, past: mtf.Tensor, true_codes: mtf.Tensor | None, random: RandomStream
    ) -> tuple[mtf.Tensor, mtf.Tensor]:
        """The codes of the groups, which are drawn unless they are given, and each one's nats."""
        lstm, group = LSTM(self.units), SignBottleneck(self.group_size)
        units, codes = mtf.Dimension("units", self.units), mtf.Dimension("_codes", group.vocab_size)
        x = _flat(mtf.stop_gradient(past))
        start = linear(x, "start", [x.shape[-1]], [units], use_bias=True)

        def step(state: tuple, code: mtf.Tensor | None) -> tuple[tuple, tuple]:
            memory, bits = state
            memory, hidden = lstm.step(None, memory, bits)
            logits = linear(hidden, "logits", [units], [codes], use_bias=True)
            if code is None:
                code = ops.argmax(logits + random.gumbel("code", logits.shape.dims), codes.size)
            nats = cross_entropy(logits, code, codes.size).objective
            return (memory, group.look_up(code)), (code, nats)

        first = (start, mtf.tanh(start)), mtf.zeros(x.mesh, [x.shape[0], group.latents])
        groups = mtf.Dimension("_bit_groups", self.size // self.group_size)
        _, (found, nats) = scan(step, first, true_codes, groups)
        return found, nats

    def __call__(
        self, past: mtf.Tensor, seen: mtf.Tensor | None, random: RandomStream
    ) -> tuple[mtf.Tensor, mtf.Tensor]:
        batch, latents = past.shape[0], mtf.Dimension("_latents", self.size)
        group = SignBottleneck(self.group_size)
        if seen is None:
            with scope("prior"):
                codes, _ = self._prior(past, None, random)
            bits = mtf.reshape(group.look_up(codes), [batch, latents])
            return bits, mtf.zeros(past.mesh, [batch])
        bottleneck = SignBottleneck(self.size, warmup_steps=self.warmup_steps)
        x = _summary(seen, self.channels)
        groups = mtf.Dimension("_bit_groups", self.size // self.group_size)
        # The prior learns the bits as they are without training's noise.
        signs = mtf.reshape(bottleneck(x, None).value, [batch, groups, group.latents])
        with scope("prior"):
            _, nats = self._prior(past, group.code_of(signs), random)
        loss = mtf.reduce_mean(nats, reduced_dim=groups) * self.prior_weight
        return bottleneck(x, random).value, loss
