"""The plainest classifier of images."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.layers.linear import linear
from mtf_lib.models.bases.image_classifier import ImageClassifier
from mtf_lib.system.settings import Count, Rate, Whole


@dataclass(frozen=True, kw_only=True)
class FullyConnected(ImageClassifier):
    """Each layer is dense, with `d_model` units, and then has dropout and a ReLU."""

    d_model: Count = 256
    num_layers: Annotated[int, Whole(most=4096)] = 2
    dropout_rate: Rate = 0.0

    def represent(self, x: mtf.Tensor, random: RandomStream | None) -> mtf.Tensor:
        """The last layer's units."""
        units = mtf.Dimension("channels", self.d_model)
        for number in range(self.num_layers):
            if number:
                x = mtf.rename_dimension(x, "channels", "in_channels")
            x = linear(x, f"layer_{number}", x.shape.dims[1:], [units], use_bias=True)
            # In bfloat16, the rate and the scale would be rounded.
            kept = mtf.dropout(mtf.to_float(x), random is not None, rate=self.dropout_rate)
            x = mtf.relu(mtf.cast(kept, x.dtype))
        return x
