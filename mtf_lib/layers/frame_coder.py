"""Turning a frame into a vector, and a vector into a frame."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers.images import conv2d
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.system.settings import Count, Settings, Whole

_LEAK = 0.2


def _activated(x: mtf.Tensor, name: str) -> mtf.Tensor:
    with scope(name):
        return mtf.leaky_relu(LayerNorm()(x), _LEAK)


@dataclass(frozen=True)
class FrameCoder(Settings):
    """Strided convolutions down to a code, and transposed ones back.

    Attributes:
        size: The numbers of a code.
        channels: After the first halving. Each further one doubles them.
    """

    size: Count = 128
    channels: Count = 64
    halvings: Annotated[int, Whole(most=14)] = 4

    def encode(self, frame: mtf.Tensor) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
        """The code of a frame from 0 to 1, and its features after each halving."""
        x = frame * 2 - 1
        skips = []
        for number in range(self.halvings):
            name = f"encoder/halving_{number}"
            x = _activated(conv2d(x, name, self.channels << number, 4, stride=2), f"{name}_norm")
            skips.append(x)
        batch, *dims = x.shape
        inputs, code = (
            mtf.Dimension("_inputs", mtf.Shape(dims).size),
            mtf.Dimension("_code", self.size),
        )
        x = linear(mtf.reshape(x, [batch, inputs]), "encoder/code", [inputs], [code], use_bias=True)
        return mtf.tanh(x), skips

    def decode(
        self, code: mtf.Tensor, skips: list[mtf.Tensor], colors: mtf.Dimension
    ) -> mtf.Tensor:
        """A frame from 0 to 1, drawn from a code and the features of some other frame."""
        _, *smallest = skips[-1].shape
        flat = mtf.Dimension("_outputs", mtf.Shape(smallest).size)
        x = linear(code, "decoder/grid", [code.shape[-1]], [flat], use_bias=True)
        x = mtf.reshape(x, skips[-1].shape)
        for number, skip in reversed(list(enumerate(skips))):
            name = f"decoder/doubling_{number}"
            x = join([_activated(x, f"{name}_norm"), skip], "_inputs")
            channels = self.channels << number - 1 if number else colors
            x = conv2d(x, name, channels, 4, stride=2, transposed=True)
        return mtf.sigmoid(x)
