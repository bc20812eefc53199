"""Tensor2Tensor's unit of convolution over text: ReLU, a convolution, and a layer norm."""

import functools
from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.variables import scope
from mtf_lib.layers.context import Context, Output, State
from mtf_lib.layers.convolution_nd import convolution
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.system.settings import Count, Settings


@dataclass(frozen=True)
class ConvUnit(Settings):
    """`norm(convolution(relu(x)))` along rows that hold one example each. Padding reads as zeros.

    In a causal pass, its window ends at each token.

    Attributes:
        separable_groups: If set, each channel is convolved by itself, and then they are mixed
            within this many groups.
    """

    channels: Count
    window: Count
    _: KW_ONLY
    dilation: Count = 1
    separable_groups: Count | None = None

    def _convolve(self, x: mtf.Tensor, padding: str) -> mtf.Tensor:
        outputs = mtf.Dimension("channels", self.channels)
        slide = functools.partial(
            convolution, x, "kernel", "length", dilation=self.dilation, padding=padding
        )
        if not self.separable_groups:
            return slide(outputs, self.window)
        y = slide(x.shape[-1], self.window, groups=x.shape[-1].size)
        return convolution(y, "mixing", "length", outputs, 1, groups=self.separable_groups)

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Maps [..., features] to [..., channels]. Its decoding state is its last window."""
        x = ops.select(mtf.not_equal(context.tokens.segment, 0), mtf.relu(x), 0)
        span = (self.window - 1) * self.dilation + 1
        if state:
            (recent,) = state
            dim = recent.shape.get_dim_by_name("_recent")
            is_older = mtf.less(ops.indices(x.mesh, dim), span - 1)
            recent = ops.select(is_older, mtf.shift(recent, -1, dim, wrap=False), x)
            y = self._convolve(mtf.rename_dimension(recent, dim.name, "length"), "valid")
            y = mtf.reshape(y, [dim for dim in y.shape if dim.name != "length"])
            state = (recent,)
        else:
            y = self._convolve(x, "causal" if context.causal else "same")
            if context.cache_size:
                size = x.shape.get_dim_by_name("length").size
                last = mtf.slice(mtf.pad(x, [span, 0], "length"), size, span, "length")
                state = (mtf.rename_dimension(last, "length", "_recent"),)
        with scope("norm"):
            return Output(LayerNorm()(y), state)
