"""Kim's convolutional classifier of sentences (2014)."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.layers.convolution_nd import convolution
from mtf_lib.layers.joining import join
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.text_classifier import TextClassifier
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count


@dataclass(frozen=True, kw_only=True)
class TextCNN(TextClassifier):
    """Looks for phrases of several widths, and classifies how well each filter's best one fits.

    Attributes:
        windows: The tokens that each of its convolutions reads.
        num_filters: For each of `windows`.
    """

    windows: Sequence[int] = (2, 3, 4, 5)
    num_filters: Count = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.windows, list | tuple) and self.windows):
            raise UserError(f"TextCNN.windows takes a list of sizes, not {self.windows!r}.")

    def represent(self, ids: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """Each filter's largest activation, over the windows around the text's tokens."""
        x = forward.masked(self.embed(ids))
        filters = mtf.Dimension("channels", self.num_filters)
        peaks = []
        for number, window in enumerate(self.windows):
            y = convolution(x, f"filters_{number}", "length", filters, window, use_bias=True)
            peaks.append(mtf.reduce_max(forward.masked(mtf.relu(y)), reduced_dim=ids.shape[-1]))
        return join(peaks, "_features")
