"""Bottlenecks that choose one vector of a table. A layout may split that along `codes`."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.ramp import ramp
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import Constant, Normal, untrained, weight
from mtf_lib.layers.bottlenecks.base import Bottleneck, Code, straight_through
from mtf_lib.system.settings import Count, CountOrZero, NonNegative, Rate

_FIRST_TEMPERATURE = 1.2
_LAST_TEMPERATURE = 0.2
# The first vectors together weigh as much as this share of one batch, so data soon moves them.
_FIRST_WEIGHT = 1e-3
_TINY = 1e-30


@dataclass(frozen=True)
class _Codebook(Bottleneck):
    """Each of `num_codes` codes has a vector of `size`.

    Attributes:
        num_codes: The vectors to choose among.
    """

    num_codes: Count

    @property
    def vocab_size(self) -> int:
        return self.num_codes

    @property
    def _codes(self) -> mtf.Dimension:
        return mtf.Dimension("codes", self.num_codes)

    @abstractmethod
    def _table(self, mesh: mtf.Mesh) -> mtf.Tensor:
        """The vectors, [codes, _latents]."""

    def _log_shares(self, mesh: mtf.Mesh) -> mtf.Tensor | float:
        """The logarithm of how often each code is used, as far as that is known."""
        return 0.0

    def look_up(self, index: mtf.Tensor) -> mtf.Tensor:
        return ops.take(self._table(index.mesh), index)

    def draw(
        self, random: RandomStream, places: list[mtf.Dimension], temperature: float
    ) -> mtf.Tensor:
        """The vectors of random codes, whatever the temperature."""
        noise = random.gumbel("code", [*places, self._codes])
        return self.look_up(ops.argmax(noise + self._log_shares(noise.mesh), self.num_codes))


@dataclass(frozen=True)
class GumbelBottleneck(_Codebook):
    """Training mixes the vectors by a noisy softmax (Jang et al., 2016). Otherwise the best wins.

    Attributes:
        warmup_steps: Over these, the softmax's temperature falls from 1.2 to 0.2.
    """

    _: KW_ONLY
    warmup_steps: CountOrZero = 10_000

    def _table(self, mesh: mtf.Mesh) -> mtf.Tensor:
        return weight(mesh, "table", [self._codes, self.latents], Normal(1.0), use="table")

    def __call__(
        self, x: mtf.Tensor, random: RandomStream | None, mask: mtf.Tensor | None = None
    ) -> Code:
        logits = self._project(x, outputs=self._codes)
        if not random:
            index = ops.argmax(logits, self.num_codes)
            return Code(self.look_up(index), index)
        logits += random.gumbel("noise", logits.shape.dims)
        fall = ramp(x.mesh, self.warmup_steps) * (_FIRST_TEMPERATURE - _LAST_TEMPERATURE)
        shares = mtf.softmax(logits / (_FIRST_TEMPERATURE - fall), self._codes)
        value = mtf.einsum([shares, self._table(x.mesh)], reduced_dims=[self._codes])
        return Code(value, ops.argmax(mtf.stop_gradient(logits), self.num_codes))


@dataclass(frozen=True)
class VectorQuantizer(_Codebook):
    """Gives the nearest vector, with the gradient of `x` (van den Oord et al., 2017).

    Each vector is the moving mean of the inputs that chose it, in the whole batch.

    Attributes:
        decay: Of those moving averages.
        commitment: The weight of the inputs' mean squared distance from their vectors.
        samples: If set, training takes the mean of this many vectors, drawn by a softmax of their
            negative squared distances. That is EM (Roy et al., 2018).
    """

    _: KW_ONLY
    decay: Rate = 0.999
    commitment: NonNegative = 0.25
    samples: CountOrZero = 0

    def _averages(self, mesh: mtf.Mesh) -> tuple[mtf.Tensor, mtf.Tensor]:
        """Each code's share of the places, and the sum of its inputs over all the places."""
        first_share = _FIRST_WEIGHT / self.num_codes
        shares = untrained(mesh, "shares", [self._codes], Constant(first_share))
        return shares, untrained(mesh, "sums", [self._codes, self.latents], Normal(first_share))

    def _table(self, mesh: mtf.Mesh) -> mtf.Tensor:
        shares, sums = self._averages(mesh)
        return sums / mtf.maximum(shares, _TINY)

    def _log_shares(self, mesh: mtf.Mesh) -> mtf.Tensor:
        shares, _ = self._averages(mesh)
        return mtf.log(mtf.maximum(shares, _TINY))

    def _move_averages(self, x: mtf.Tensor, choices: mtf.Tensor, mask: mtf.Tensor | None) -> None:
        """`choices` is how much each place of `x` has chosen each code."""
        places = x.shape - self.latents
        choices = (choices if mask is None else ops.select(mask, choices, 0)) / places.size
        shares, sums = self._averages(x.mesh)
        new_shares = mtf.reduce_sum(choices, output_shape=shares.shape)
        for average, new in (shares, new_shares), (sums, mtf.einsum([choices, x], sums.shape)):
            mtf.assign(average, average * self.decay + new * (1 - self.decay))

    def __call__(
        self, x: mtf.Tensor, random: RandomStream | None, mask: mtf.Tensor | None = None
    ) -> Code:
        x = self._project(x)
        fixed = mtf.stop_gradient(x)
        table = self._table(x.mesh)
        # The negative squared distance, but for a term that all codes share.
        nearness = mtf.einsum([fixed, table], reduced_dims=[self.latents]) * 2
        nearness -= mtf.reduce_sum(mtf.square(table), reduced_dim=self.latents)
        index = ops.argmax(nearness, self.num_codes)
        if not random:
            return Code(self.look_up(index), index)
        choices = mtf.one_hot(index, self._codes)
        if self.samples:
            draws = mtf.Dimension("_draws", self.samples)
            noise = random.gumbel("noise", [*index.shape, draws, self._codes])
            drawn = mtf.one_hot(ops.argmax(noise + nearness, self.num_codes), self._codes)
            choices = mtf.reduce_mean(drawn, reduced_dim=draws)
        self._move_averages(fixed, choices, mask)
        value = mtf.stop_gradient(mtf.einsum([choices, table], x.shape))
        distance = mtf.reduce_mean(mtf.square(x - value), reduced_dim=self.latents)
        return Code(straight_through(value, x), index, penalty=distance * self.commitment)
