"""SliceNet (Kaiser et al., 2017): translation by separable convolutions, with attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers.attention.full import CrossAttention, SelfAttention
from mtf_lib.layers.conv_unit import ConvUnit
from mtf_lib.layers.sinusoids import Sinusoids
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.pair_model import Encoded, PairModel
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, Whole


@dataclass(frozen=True, kw_only=True)
class SliceNet(PairModel):
    """Stacks of modules `x + y + g(x + y)`, with y = f(x). The decoder attends around each.

    Attributes:
        encoder_layers: The depth of the encoder.
        decoder_layers: The depth of the decoder.
        windows: Those of f's two convolutions, and then of g's.
        groups: The convolutions mix their channels within this many groups, in turn. Where a number
            does not divide `d_model`, it is their greatest common divisor.
    """

    d_model: Count = 768
    encoder_layers: Annotated[int, Whole(most=4096)] = 6
    decoder_layers: Annotated[int, Whole(most=4096)] = 4
    num_heads: Count = 8
    windows: Sequence[int] = (3, 7, 15, 31)
    groups: Sequence[int] = (2, 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.windows, list | tuple) and len(self.windows) == 4):
            raise UserError(f"SliceNet.windows takes a list of four sizes, not {self.windows!r}.")
        groups = self.groups if isinstance(self.groups, list | tuple) else ()
        if not (groups and all(isinstance(count, int) and count > 0 for count in groups)):
            raise UserError(f"SliceNet.groups takes a list of counts, not {self.groups!r}.")

    def _convolve(
        self, name: str, x: mtf.Tensor, forward: Pass, *slides: tuple[int, int]
    ) -> mtf.Tensor:
        """Separable convolutions in a row. Each of `slides` is a window and a dilation."""
        for number, (window, dilation) in enumerate(slides):
            groups = math.gcd(self.groups[number % len(self.groups)], self.d_model)
            unit = ConvUnit(self.d_model, window, dilation=dilation, separable_groups=groups)
            x = forward.apply(f"{name}_{number}", unit, x)
        return x

    def _module(self, x: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        slides = [(window, 1) for window in self.windows]
        x += self._convolve("narrow", x, forward, *slides[:2])
        x += self._convolve("wide", x, forward, *slides[2:])
        return forward.context.dropout(x, self.dropout_rate)

    def _with_positions(self, x: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        sinusoids = Sinusoids(arrangement="concatenated")
        return x + mtf.cast(sinusoids(forward.context.tokens.position, x.shape[-1]), x.dtype)

    def _attend(self, x: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """What two convolutions of `x` read of themselves, and then of the encoded input."""
        y = self._convolve("query", self._with_positions(x, forward), forward, (5, 1), (5, 4))
        y = mtf.rename_dimension(y, "channels", "d_model")
        heads = self.num_heads, max(self.d_model // self.num_heads, 1)
        y += forward.apply("attention", SelfAttention(*heads, scale_logits=True), y)
        y = forward.apply("cross_attention", CrossAttention(*heads, scale_logits=True), y)
        return mtf.rename_dimension(y, "d_model", "channels")

    def encode(self, ids: mtf.Tensor, forward: Pass) -> Encoded:
        """The input with its positions, through the encoder's modules."""
        x = self._with_positions(self.embed(ids, as_dim="channels"), forward)
        for number in range(self.encoder_layers):
            with scope(f"encoder/module_{number}"):
                x = self._module(x, forward)
        return Encoded(mtf.rename_dimension(x, "channels", "d_model"), forward.is_real)

    def decode(self, ids: mtf.Tensor, encoded: Encoded, forward: Pass) -> mtf.Tensor:
        """The target so far, through causal modules."""
        x = self.embed(ids, "target_embedding", as_dim="channels")
        with scope("decoder/first"):
            x += self._attend(x, forward)
        for number in range(self.decoder_layers):
            with scope(f"decoder/module_{number}"):
                x = self._module(x, forward)
                x += self._attend(x, forward)
        return x
