"""The Neural Assistant (Neelakantan et al., 2019): a Transformer that also attends to facts."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.rows import take_along
from mtf_lib.core.variables import scope
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.layers.stack import Stack
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.pair_model import Encoded, PairModel
from mtf_lib.system.settings import InstanceOf


@dataclass(frozen=True, kw_only=True)
class NeuralAssistant(PairModel):
    """An input's last line is the question, and each line before it is a fact.

    The decoder attends to the encoded question, and to each fact's mean embedding. So the order of
    the facts does not matter. The stacks need positions of their own, such as rotary ones.
    """

    pair_form = "lines"

    encoder: Annotated[Stack, InstanceOf(Stack)]
    decoder: Annotated[Stack, InstanceOf(Stack)]

    def encode(self, ids: mtf.Tensor, forward: Pass) -> Encoded:
        """The question's tokens through the encoder, and each fact's mean at its line's end."""
        length = ids.shape[-1]
        last = mtf.reduce_sum(mtf.to_int32(forward.is_real), reduced_dim=length) - 1
        is_end = forward.masked(mtf.to_float(mtf.equal(ids, take_along(ids, length, last))))
        ends_before = mtf.cumsum(is_end, length, exclusive=True)
        lines_left = mtf.to_int32(mtf.reduce_sum(is_end, reduced_dim=length) - ends_before)
        is_question = mtf.equal(lines_left, 1)

        x = forward.context.dropout(self.embed(ids), self.dropout_rate)
        question = forward.with_segment(mtf.to_int32(is_question)).apply("encoder", self.encoder, x)

        def as_memory(y: mtf.Tensor) -> mtf.Tensor:
            return mtf.rename_dimension(y, "length", "memory_length")

        in_line = mtf.to_float(mtf.equal(lines_left, as_memory(lines_left))) * as_memory(1 - is_end)
        shares = in_line / mtf.maximum(mtf.reduce_sum(in_line, output_shape=ids.shape), 1.0)
        with scope("facts"):
            facts = LayerNorm()(mtf.einsum([mtf.cast(shares, x.dtype), as_memory(x)], x.shape))
        value = facts + (question - facts) * mtf.cast(is_question, x.dtype)
        return Encoded(value, mtf.logical_or(is_question, mtf.greater(is_end, 0)))

    def decode(self, ids: mtf.Tensor, encoded: Encoded, forward: Pass) -> mtf.Tensor:
        """The answer so far, through the decoder."""
        return forward.apply("decoder", self.decoder, self.embed(ids))
