"""ByteNet (Kalchbrenner et al., 2016): translation by dilated convolutions, with no attention."""

import math
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ops import indices
from mtf_lib.core.rows import take_along
from mtf_lib.core.variables import scope
from mtf_lib.layers.conv_unit import ConvUnit
from mtf_lib.layers.joining import join
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.pair_model import Encoded, PairModel
from mtf_lib.system.settings import Count, Whole

_STRETCH = 1.5
_DILATIONS = 1, 2, 4, 8


@dataclass(frozen=True, kw_only=True)
class ByteNet(PairModel):
    """The input is filled up to 1.5 times its length, and target i reads its encoding at i."""

    num_layers: Annotated[int, Whole(most=4096)] = 4
    window: Count = 3

    def _blocks(self, name: str, x: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """Residual blocks, each of a norm and four convolutions that reach ever further."""
        for number in range(self.num_layers):
            with scope(f"{name}/block_{number}"):
                with scope("norm"):
                    y = LayerNorm()(x)
                for dilation in _DILATIONS:
                    unit = ConvUnit(self.d_model, self.window, dilation=dilation)
                    y = forward.apply(f"dilation_{dilation}", unit, y)
                x += forward.context.dropout(y, self.dropout_rate)
        return x

    def encode(self, ids: mtf.Tensor, forward: Pass) -> Encoded:
        """Encodes the input and the padding that stretches it."""
        length = ids.shape[-1]
        places = indices(ids.mesh, mtf.Dimension("length", math.ceil(length.size * _STRETCH)))
        tokens = mtf.reduce_sum(mtf.to_float(forward.is_real), reduced_dim=length)
        stretched = forward.with_segment(
            mtf.to_int32(mtf.greater(tokens * _STRETCH, mtf.to_float(places)))
        )
        x = self.embed(take_along(forward.masked(ids), length, places), as_dim="channels")
        return Encoded(stretched.masked(self._blocks("encoder", x, stretched)), stretched.is_real)

    def decode(self, ids: mtf.Tensor, encoded: Encoded, forward: Pass) -> mtf.Tensor:
        """Joins each token to the encoding at its place, and convolves those causally."""
        source = take_along(encoded.value, "length", forward.context.tokens.position)
        x = join([self.embed(ids, "target_embedding"), source], "_both")
        x = forward.apply("decoder/first", ConvUnit(self.d_model, self.window), x)
        return self._blocks("decoder", x, forward)
