"""Answering a question about a picture with Transformer layers."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import Normal, weight
from mtf_lib.layers.linear import linear
from mtf_lib.layers.stack import Stack
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.question_model import QuestionModel
from mtf_lib.system.settings import InstanceOf


@dataclass(frozen=True, kw_only=True)
class QuestionTransformer(QuestionModel):
    """One encoder reads a picture's regions and the question's tokens, as one row."""

    encoder: Annotated[Stack, InstanceOf(Stack)]

    def combine(self, regions: mtf.Tensor, words: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """The mean of the encoder's results."""
        batch, places, features = regions.shape
        _, length, d_model = words.shape
        x = linear(regions * features.size**0.5, "regions", [features], [d_model], use_bias=True)
        x += weight(x.mesh, "places", [places, d_model], Normal(0.1), x.dtype, use="position_table")

        def in_one_row(of_regions: mtf.Tensor, of_words: mtf.Tensor) -> mtf.Tensor:
            first = mtf.rename_dimension(of_regions, places.name, "_row")
            second = mtf.rename_dimension(of_words, length.name, "_row")
            return mtf.rename_dimension(mtf.concat([first, second], "_row"), "_row", length.name)

        segment = forward.context.tokens.segment
        both = forward.with_segment(
            in_one_row(mtf.ones(x.mesh, [batch, places], segment.dtype), segment)
        )
        hidden = both.masked(
            both.apply("encoder", self.encoder, in_one_row(x, forward.with_positions(words)))
        )
        count = mtf.reduce_sum(mtf.to_float(both.is_real), output_shape=[batch])
        total = mtf.reduce_sum(mtf.to_float(hidden), output_shape=[batch, d_model])
        return mtf.cast(total / count, x.dtype)
