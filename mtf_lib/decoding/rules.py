"""Which tokens decoding may give, and the shape that it runs in."""

import functools
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops


@dataclass(frozen=True)
class GenerationShape:
    rows: int
    prompt_length: int
    new_tokens: int


@dataclass(frozen=True)
class TokenRules:
    """Only ids below `usable` that are not `banned` are given, and any of `end_ids` ends a text."""

    usable: int
    start_id: int = 0
    end_ids: tuple[int, ...] = (1,)
    banned: tuple[int, ...] = ()

    def allowed(self, size: int) -> tf.Tensor:
        ids = tf.range(size)
        return (ids < self.usable) & ~_among(ids, self.banned)

    def ends(self, token: mtf.Tensor) -> mtf.Tensor:
        return ops.elementwise(lambda ids: _among(ids, self.end_ids), token, dtype=tf.bool)


def _among(ids: tf.Tensor, listed: tuple[int, ...]) -> tf.Tensor:
    matches = (tf.equal(ids, token) for token in listed)
    return functools.reduce(tf.logical_or, matches, tf.zeros_like(ids, tf.bool))


def whole_logits(logits: mtf.Tensor) -> mtf.Tensor:
    """One step's logits are few, and having them whole makes every choice exact."""
    return mtf.cast(mtf.rename_dimension(logits, "vocab", "_whole_vocab"), tf.float32)
