"""Tensor2Tensor's Transformer for speech."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ops import indices
from mtf_lib.core.variables import scope
from mtf_lib.layers.convolution_nd import convolution
from mtf_lib.layers.linear import linear
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.layers.sinusoids import Sinusoids
from mtf_lib.models.bases.speech_model import SpeechModel
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count


@dataclass(frozen=True, kw_only=True)
class SpeechTransformer(SpeechModel):
    """Two convolutions of stride 2, and a map across all bands, lead into a Transformer.

    Attributes:
        channels: Those of the two convolutions.
    """

    channels: Count = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_frames % 4:
            raise UserError(f"max_frames must be a multiple of 4, not {self.max_frames}.")

    def subsample(self, sound: mtf.Tensor, count: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
        """A quarter of the frames. Padding stays zero, so that its amount changes no result."""
        x = sound
        channels = mtf.Dimension("channels", self.channels)
        for number in range(2):
            with scope(f"halving_{number}"):
                x = convolution(x, "kernel", ["length", "_bands"], channels, 3, stride=2)
                count = mtf.floordiv(count + 1, 2)
                is_real = mtf.less(indices(x.mesh, x.shape[1]), count)
                x = mtf.relu(LayerNorm()(x)) * mtf.cast(is_real, x.dtype)
        d_model = mtf.Dimension("d_model", self.d_model)
        with scope("across_bands"):
            x = mtf.relu(LayerNorm()(linear(x, "kernel", x.shape.dims[2:], [d_model])))
        positions = Sinusoids(arrangement="concatenated")(indices(x.mesh, x.shape[1]), d_model)
        return x + mtf.cast(positions, x.dtype), count
