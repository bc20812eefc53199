"""Xception (Chollet, 2016): a classifier of separable convolutions, as Tensor2Tensor has it."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.layers.images import conv2d, max_pool
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.models.bases.image_classifier import ImageClassifier
from mtf_lib.system.settings import Count, Rate, Whole

# An image with more rows is first halved four times.
_MOST_SMALL_ROWS = 200


def _unit(
    x: mtf.Tensor,
    name: str,
    channels: int,
    window: int = 3,
    stride: int = 1,
    separable: bool = True,
) -> mtf.Tensor:
    """A convolution, and a layer norm."""
    with scope(name):
        y = conv2d(x, "kernel", channels, window, stride, separable=separable, use_bias=False)
        return LayerNorm()(y)


def _halving(x: mtf.Tensor, name: str, channels: int) -> mtf.Tensor:
    """Two separable units and a pooling, beside a strided shortcut."""
    with scope(name):
        x = mtf.relu(x)
        y = _unit(mtf.relu(_unit(x, "first", channels)), "second", channels)
        return max_pool(y) + _unit(x, "shortcut", channels, window=1, stride=2, separable=False)


@dataclass(frozen=True, kw_only=True)
class Xception(ImageClassifier):
    """Each of `num_layers` blocks is `norm(x + three separable units)`, with `d_model` channels."""

    d_model: Count = 768
    num_layers: Annotated[int, Whole(most=4096)] = 8
    dropout_rate: Rate = 0.0

    def _entry(self, x: mtf.Tensor) -> mtf.Tensor:
        if self.size[0] <= _MOST_SMALL_ROWS:
            return _unit(x, "entry", self.d_model, separable=False)
        x = _unit(x, "entry/first", 32, stride=2, separable=False)
        x = _unit(mtf.relu(x), "entry/second", 64, separable=False)
        for number, channels in enumerate((128, 256, self.d_model)):
            x = _halving(x, f"entry/halving_{number}", min(channels, self.d_model))
        return x

    def represent(self, x: mtf.Tensor, random: RandomStream | None) -> mtf.Tensor:
        """The features after the blocks and a last halving."""
        x = self._entry(x)
        for block in range(self.num_layers):
            with scope(f"block_{block}"):
                y = x
                for number in range(3):
                    y = _unit(mtf.relu(y), f"unit_{number}", self.d_model)
                # In bfloat16, the rate and the scale would be rounded.
                y = mtf.to_float(LayerNorm()(x + y))
                x = mtf.cast(mtf.dropout(y, random is not None, rate=self.dropout_rate), x.dtype)
        return mtf.relu(_halving(x, "exit", self.d_model))
