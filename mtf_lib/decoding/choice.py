"""Choosing the next token from logits."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.decoding.rules import TokenRules, whole_logits
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import CountOrZero, KnownAs, NonNegative, Settings


@dataclass(frozen=True)
class Sampling(Settings):
    """Draws a token, after temperature, then top-k, then top-p. Ties at a cut-off all stay.

    Attributes:
        temperature: 0 takes the likeliest token.
        top_k: Keep this many of the likeliest tokens. 0 keeps all.
        top_p: Keep the fewest whose probabilities add up to this.
    """

    temperature: Annotated[NonNegative, KnownAs("temperature")] = 1.0
    top_k: Annotated[CountOrZero, KnownAs("top_k")] = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}.")

    def _keep_likeliest(self, scores: tf.Tensor) -> tf.Tensor:
        """Scores of [..., vocab], with the lowest float for what top-k and top-p cut off."""
        size = scores.shape[-1]
        count = min(self.top_k or size, size)
        if count == size and self.top_p == 1:
            return scores
        best = tf.math.top_k(scores, count).values
        scores = tf.where(scores >= best[..., -1:], scores, tf.float32.min)
        if self.top_p == 1:
            return scores
        shares = tf.exp(best - tf.reduce_logsumexp(scores, -1, keepdims=True))
        needed = tf.cumsum(shares, -1, exclusive=True) < self.top_p
        cut_off = tf.reduce_min(tf.where(needed, best, tf.float32.max), -1, keepdims=True)
        return tf.where(scores >= cut_off, scores, tf.float32.min)

    def choose(self, logits: mtf.Tensor, rules: TokenRules, random: RandomStream) -> mtf.Tensor:
        """Samples the next token id for each row of `logits`, among the ids that `rules` allows.

        It takes the argmax of the scores plus Gumbel noise from `random`, or at temperature 0 the
        plain argmax.
        """
        logits = whole_logits(logits)
        vocab = logits.shape[-1]

        def best(part: tf.Tensor, noise: tf.Tensor | None = None) -> tf.Tensor:
            """The allowed id with the highest logit, or with Gumbel `noise` a sampled one."""
            allowed = rules.allowed(vocab.size)
            if noise is None:
                return tf.argmax(tf.where(allowed, part, tf.float32.min), -1, tf.int32)
            peak = tf.reduce_max(tf.where(allowed, part, tf.float32.min), -1, keepdims=True)
            scores = tf.where(allowed, (part - peak) / max(self.temperature, 1e-30), tf.float32.min)
            return tf.argmax(self._keep_likeliest(scores) + noise, -1, tf.int32)

        inputs = [logits, random.gumbel("sample", [vocab])] if self.temperature else [logits]
        return ops.on_slices(best, inputs, logits.shape - vocab, tf.int32, name="choose")
