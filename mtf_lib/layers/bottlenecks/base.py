"""What every bottleneck does."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.layers.linear import linear
from mtf_lib.system.settings import Count, Settings


class Code(NamedTuple):
    """What a bottleneck makes of each place of its input.

    Attributes:
        value: [..., _latents], in float32.
        number: That of a discrete code.
        nats: A term of the negative log-likelihood, which is to be summed over the places.
        penalty: A term to minimize, which is to be averaged over them.
    """

    value: mtf.Tensor
    number: mtf.Tensor | None = None
    nats: mtf.Tensor | None = None
    penalty: mtf.Tensor | None = None


def straight_through(value: mtf.Tensor, smooth: mtf.Tensor) -> mtf.Tensor:
    """`value`, with the gradient of `smooth`."""
    return mtf.stop_gradient(value) + (smooth - mtf.stop_gradient(smooth))


@dataclass(frozen=True)
class Bottleneck(Settings, ABC):
    """The base of the bottlenecks, which turn the features of each place into `size` latents.

    Attributes:
        size: The numbers or bits of a latent.
    """

    size: Count

    @property
    def latents(self) -> mtf.Dimension:
        """The last dimension of a code's value."""
        return mtf.Dimension("_latents", self.size)

    @property
    def vocab_size(self) -> int | None:
        """How many codes there are, if they are discrete."""
        return None

    def _project(
        self, x: mtf.Tensor, name: str = "projection", outputs: mtf.Dimension | None = None
    ) -> mtf.Tensor:
        """An affine map of the last dimension, in float32, by default to the latents."""
        x = mtf.rename_dimension(mtf.to_float(x), x.shape[-1].name, "_features")
        return linear(x, name, [x.shape[-1]], [outputs or self.latents], use_bias=True)

    @abstractmethod
    def __call__(
        self, x: mtf.Tensor, random: RandomStream | None, mask: mtf.Tensor | None = None
    ) -> Code:
        """The code of [batch, ..., features]. With `random` it is as in training, and noisy.

        Any statistics of the batch cover only the places where `mask` is true.
        """

    @abstractmethod
    def draw(
        self, random: RandomStream, places: list[mtf.Dimension], temperature: float
    ) -> mtf.Tensor:
        """The value of a random code at each of `places`."""

    def look_up(self, index: mtf.Tensor) -> mtf.Tensor:
        """The value of the discrete code with each number."""
        raise NotImplementedError
