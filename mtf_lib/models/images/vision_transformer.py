"""The Vision Transformer (Dosovitskiy et al., 2020)."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ops import indices
from mtf_lib.core.random import RandomStream
from mtf_lib.core.rows import take_along
from mtf_lib.core.variables import Normal, weight
from mtf_lib.layers.context import Output
from mtf_lib.layers.images import conv2d
from mtf_lib.layers.stack import Stack
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.image_classifier import ImageClassifier
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, InstanceOf

_SMALL = Normal(0.02)


@dataclass(frozen=True, kw_only=True)
class VisionTransformer(ImageClassifier):
    """Reads a learned token, and then one for each square patch. The first is classified.

    Attributes:
        patch_size: The side of the square of pixels that becomes one token.
    """

    d_model: Count
    encoder: Annotated[Stack, InstanceOf(Stack)]
    patch_size: Count = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(side % self.patch_size for side in self.size):
            raise UserError(
                f"VisionTransformer.patch_size, {self.patch_size}, must divide image_size, which "
                f"is {self.image_size}."
            )

    def _tokens(self, x: mtf.Tensor, random: RandomStream | None) -> Output:
        """Every token's hidden state."""
        d_model = mtf.Dimension("d_model", self.d_model)
        patches = conv2d(x, "patches", d_model, self.patch_size, stride=self.patch_size)
        batch, rows, columns, _ = patches.shape
        in_order = mtf.Dimension("_patches", rows.size * columns.size)
        patches = mtf.reshape(patches, [batch, in_order, d_model])

        length = mtf.Dimension("length", in_order.size + 1)
        place = indices(x.mesh, length)
        table_dims = [mtf.Dimension("max_length", length.size), d_model]
        positions = weight(x.mesh, "positions", table_dims, _SMALL, x.dtype, use="position_table")
        first = weight(x.mesh, "class_token", [d_model], _SMALL, x.dtype)
        is_first = mtf.cast(mtf.equal(place, 0), x.dtype)
        tokens = take_along(patches, in_order, place - 1) + is_first * first
        tokens += mtf.rename_dimension(positions, "max_length", "length")

        forward = Pass.over(mtf.broadcast(mtf.ones_like(place), [batch, length]), random)
        hidden = forward.apply("encoder", self.encoder, tokens)
        return Output(hidden, report=forward.report)

    def regions(self, image: mtf.Tensor) -> mtf.Tensor:
        """The hidden states of the first token and of the patches."""
        return self._tokens(self._normalized(image), None).value

    def represent(self, x: mtf.Tensor, random: RandomStream | None) -> Output:
        """The first token's hidden state."""
        hidden = self._tokens(x, random)
        length = hidden.value.shape[1]
        is_first = mtf.cast(mtf.equal(indices(x.mesh, length), 0), x.dtype)
        return Output(
            mtf.reduce_sum(hidden.value * is_first, reduced_dim=length), report=hidden.report
        )
