"""Seq2Edits (Stahlberg and Kumar, 2020): a Transformer that writes edits in the place of text."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ops import indices
from mtf_lib.core.rows import take_along
from mtf_lib.layers.linear import linear
from mtf_lib.layers.stack import Stack
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.pair_model import Encoded, PairModel
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import InstanceOf

# Tags and the ends of spans count from this id. See `PairModel.pair_form`.
_FIRST_ID = 3
_TAGS = mtf.Dimension("_tags", _FIRST_ID + 3)
_IMPOSSIBLE = -1e9


@dataclass(frozen=True, kw_only=True)
class Seq2Edits(PairModel):
    """Gives an edit in three steps: its tag, a pointer to the end of its span, and a token.

    A span that is kept costs one edit however long it is, so small corrections are quick.
    """

    pair_form = "edits"

    encoder: Annotated[Stack, InstanceOf(Stack)]
    decoder: Annotated[Stack, InstanceOf(Stack)]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_smoothing:
            raise UserError("Seq2Edits.label_smoothing must be 0, since most ids are impossible.")

    def encode(self, ids: mtf.Tensor, forward: Pass) -> Encoded:
        """The input through the encoder."""
        x = forward.context.dropout(forward.with_positions(self.embed(ids)), self.dropout_rate)
        return Encoded(forward.apply("encoder", self.encoder, x), forward.is_real)

    def _as_ids(self, logits: mtf.Tensor, possible: mtf.Tensor, first_id: int) -> mtf.Tensor:
        """Logits along `vocab`, in which those given begin at `first_id`, and no other can win."""
        index = indices(logits.mesh, self.vocab) - first_id
        is_given = take_along(mtf.to_float(possible), logits.shape[-1], index)
        placed = take_along(mtf.to_float(logits), logits.shape[-1], index)
        return placed * is_given + (1 - is_given) * _IMPOSSIBLE

    def decode(self, ids: mtf.Tensor, encoded: Encoded, forward: Pass) -> mtf.Tensor:
        """The logits of a tag, an end or a token, whichever comes next."""
        d_model = encoded.value.shape[-1]
        turn = mtf.mod(forward.context.tokens.position, 3)

        def by_turn(*choices: mtf.Tensor) -> mtf.Tensor:
            return mtf.add_n(
                [x * mtf.cast(mtf.equal(turn, n), x.dtype) for n, x in enumerate(choices)]
            )

        # Each turn reads what the one before it has given.
        pointed = take_along(encoded.value, "length", ids - _FIRST_ID)
        x = by_turn(self.embed(ids), self.embed(ids, "tag_embedding"), pointed)
        hidden = forward.apply("decoder", self.decoder, forward.with_positions(x))

        tags = linear(hidden, "tags", [d_model], [_TAGS], use_bias=True, gives_logits=True)
        source = mtf.rename_dimension(encoded.value, "length", "memory_length")
        features = mtf.Dimension("_features", self.d_model)
        query = linear(hidden, "pointer_query", [d_model], [features]) * self.d_model**-0.5
        key = linear(source, "pointer_key", [d_model], [features])
        ends = mtf.einsum([query, key], ids.shape + source.shape[1])
        return by_turn(
            self._as_ids(tags, mtf.ones(ids.mesh, [_TAGS]), 0),
            self._as_ids(
                ends, mtf.rename_dimension(encoded.visible, "length", "memory_length"), _FIRST_ID
            ),
            linear(hidden, "tokens", [d_model], [self.vocab], gives_logits=True),
        )
