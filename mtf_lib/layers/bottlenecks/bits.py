"""Bottlenecks whose latents are bits, held as -1 and 1 (Kaiser and Bengio, 2018)."""

from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.ramp import ramp
from mtf_lib.core.random import RandomStream
from mtf_lib.layers.bottlenecks.base import Bottleneck, Code, straight_through
from mtf_lib.system.settings import CountOrZero, NonNegative, Rate

# A prime just under 2^31.
_MODULUS = 2_147_483_629


def _signs(is_set: mtf.Tensor) -> mtf.Tensor:
    return mtf.to_float(is_set) * 2 - 1


@dataclass(frozen=True)
class _Bits(Bottleneck):
    """A code's number has its bits, the lowest first. Past 31 bits it is a hash of them."""

    @property
    def vocab_size(self) -> int:
        return 2**self.size

    def _place_values(self, mesh: mtf.Mesh) -> mtf.Tensor:
        values = [pow(2, place, _MODULUS) for place in range(self.size)]
        return mtf.import_tf_tensor(mesh, tf.constant(values, tf.int32), [self.latents])

    def code_of(self, y: mtf.Tensor) -> mtf.Tensor:
        """The number of the code whose bits are the signs of `y`."""
        terms = mtf.to_int32(mtf.greater(y, 0)) * self._place_values(y.mesh)
        return mtf.reduce_sum(terms, reduced_dim=self.latents)

    def look_up(self, index: mtf.Tensor) -> mtf.Tensor:
        index = mtf.broadcast(index, index.shape + self.latents)
        return _signs(mtf.mod(mtf.floordiv(index, self._place_values(index.mesh)), 2))

    def draw(
        self, random: RandomStream, places: list[mtf.Dimension], temperature: float
    ) -> mtf.Tensor:
        """Fair bits, whatever the temperature."""
        return _signs(random.bernoulli("code", [*places, self.latents], 0.5))


@dataclass(frozen=True)
class SignBottleneck(_Bits):
    """The signs of `tanh(x)`, with its gradient. This is Tensor2Tensor's `tanh_discrete`.

    Attributes:
        noise: The deviation of what training adds to `x`.
        flip_rate: The share of signs that training flips.
        ordered: That share rises with a bit's place, up to `flip_rate` for the last. The first
            bits then come to hold what matters most.
        warmup_steps: Over these, ever more latents are signs, and ever fewer the tanh itself.
    """

    _: KW_ONLY
    noise: NonNegative = 0.2
    flip_rate: Rate = 0.05
    ordered: bool = False
    warmup_steps: CountOrZero = 16_000

    def __call__(
        self, x: mtf.Tensor, random: RandomStream | None, mask: mtf.Tensor | None = None
    ) -> Code:
        x = self._project(x)
        if not random:
            return Code(_signs(mtf.greater(x, 0)), self.code_of(x))
        dims = x.shape.dims
        y = mtf.tanh(x + random.normal("noise", dims) * self.noise)
        flip_rate = self.flip_rate
        if self.ordered:
            flip_rate *= (mtf.to_float(ops.indices(x.mesh, self.latents)) + 1) / self.size
        flips = _signs(mtf.greater_equal(random.uniform("flip", dims), flip_rate))
        signs = straight_through(_signs(mtf.greater(y, 0)), y) * flips
        is_discrete = mtf.less(random.uniform("phase", dims), ramp(x.mesh, self.warmup_steps))
        return Code(ops.select(is_discrete, signs, y), self.code_of(y))


@dataclass(frozen=True)
class SemanticHash(_Bits):
    """A saturating sigmoid of `x`, which training rounds for up to half of its examples.

    Attributes:
        noise: The deviation of what training adds to `x`.
        warmup_steps: The share of rounded examples rises over these.
    """

    _: KW_ONLY
    noise: NonNegative = 0.5
    warmup_steps: CountOrZero = 10_000

    def __call__(
        self, x: mtf.Tensor, random: RandomStream | None, mask: mtf.Tensor | None = None
    ) -> Code:
        x = self._project(x)
        if not random:
            return Code(_signs(mtf.greater(x, 0)), self.code_of(x))
        x += random.normal("noise", x.shape.dims) * self.noise
        # That is 2 * clip(1.2 * sigmoid(x) - 0.1, 0, 1) - 1.
        y = mtf.minimum(mtf.maximum(mtf.tanh(x / 2) * 1.2, -1.0), 1.0)
        share = ramp(x.mesh, self.warmup_steps) / 2
        is_discrete = mtf.less(random.uniform("phase", x.shape.dims[:1]), share)
        signs = straight_through(_signs(mtf.greater(x, 0)), y)
        return Code(ops.select(is_discrete, signs, y), self.code_of(x))
