"""Which tokens decoding may give, and the shape that it runs in."""

import functools
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.step import StepGraph
from mtf_lib.interfaces.decoder import Prompts

_MOST_COMPARED_APART = 8


@dataclass(frozen=True)
class GenerationShape:
    """The sizes that one decoding step is compiled for."""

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
        """A boolean mask over `size` token ids: true for those that decoding may generate."""
        ids = tf.range(size)
        return (ids < self.usable) & ~_among(ids, self.banned)

    def ends(self, token: mtf.Tensor) -> mtf.Tensor:
        """Whether each token ends its text."""
        return ops.elementwise(lambda ids: _among(ids, self.end_ids), token, dtype=tf.bool)


def prompt_inputs(graph: StepGraph, shape: GenerationShape, rules: TokenRules) -> Prompts:
    """Adds the inputs `prompts`, [batch, length], and `padding`, [batch], to a step.

    It returns them as a decoder takes them. `padding` counts each row's padding on the left,
    `shape` has the sizes to compile for, and `rules` supplies the start token.
    """
    batch = mtf.Dimension("batch", shape.rows)
    ids = graph.input("prompts", [batch, mtf.Dimension("length", shape.prompt_length)])
    return Prompts(ids, graph.input("padding", [batch]), shape.new_tokens, rules.start_id)


def _among(ids: tf.Tensor, listed: tuple[int, ...]) -> tf.Tensor:
    """Whether each of `ids` is one of those `listed`."""
    if len(listed) > _MOST_COMPARED_APART:
        return tf.reduce_any(tf.equal(ids[..., None], tf.constant(listed, ids.dtype)), -1)
    matches = (tf.equal(ids, token) for token in listed)
    return functools.reduce(tf.logical_or, matches, tf.zeros_like(ids, tf.bool))


def whole_logits(logits: mtf.Tensor) -> mtf.Tensor:
    """A step's logits in float32, with all of `vocab` on each device, so that choices are exact."""
    return mtf.cast(mtf.rename_dimension(logits, "vocab", "_whole_vocab"), tf.float32)
