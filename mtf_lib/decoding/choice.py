"""Choosing the next token from logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.decoding.rules import TokenRules, whole_logits
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import CountOrZero, KnownAs, NonNegative, Settings

_LEAST_TEMPERATURE = 1e-30


def _cut_off(scores: tf.Tensor, weights: tf.Tensor, enough: tf.Tensor) -> tf.Tensor:
    """The highest score of each row such that the `weights` of those from it up are `enough`.

    No score is above 0. It is found a bit at a time, which is much quicker than sorting.
    """
    # The bits of floats that are not negative have the same order as their values.
    gaps = tf.bitcast(tf.abs(scores), tf.int32)

    def try_bit(bit: tf.Tensor, gap: tf.Tensor) -> list[tf.Tensor]:
        """Widens the `gap` below the best score by `bit`, if the weights within it fall short."""
        within = tf.reduce_sum(tf.where(gaps < gap + bit, weights, 0.0), -1, keepdims=True)
        return [bit // 2, tf.where(within < enough, gap + bit, gap)]

    start = [tf.constant(2**30), tf.zeros_like(gaps[..., :1])]
    _, gap = tf.while_loop(lambda bit, _: bit > 0, try_bit, start)
    widest = tf.bitcast(tf.constant(tf.float32.max), tf.int32)
    return -tf.bitcast(tf.minimum(gap, widest), tf.float32)


def _filtered(scores: tf.Tensor, applies: Any, cut_off: Callable[[], tf.Tensor]) -> tf.Tensor:
    """`scores`, with the lowest float for those below a `cut_off`, in the rows where it `applies`.

    If that is in none, the cut-off is not computed.
    """

    def cut() -> tf.Tensor:
        return tf.where(applies & (scores < cut_off()), tf.float32.min, scores)

    if isinstance(applies, bool):
        return cut() if applies else scores
    return tf.cond(tf.reduce_any(applies), cut, lambda: scores)


def likeliest(logits: tf.Tensor, allowed: tf.Tensor) -> tf.Tensor:
    """The `allowed` id with the highest logit in each row of [..., vocab]."""
    return tf.argmax(tf.where(allowed, logits, tf.float32.min), -1, tf.int32)


def drawn(
    logits: tf.Tensor,
    allowed: tf.Tensor,
    noise: tf.Tensor,
    temperature: Any,
    top_k: Any,
    top_p: Any,
) -> tf.Tensor:
    """A sampled id for each row of [..., vocab]: the argmax of its scores plus Gumbel `noise`.

    The settings are those of `Sampling`: numbers for all rows, or tensors of [..., 1].
    """
    peak = tf.reduce_max(tf.where(allowed, logits, tf.float32.min), -1, keepdims=True)
    scaled = (logits - peak) / tf.maximum(tf.cast(temperature, tf.float32), _LEAST_TEMPERATURE)
    scores = tf.where(allowed, scaled, tf.float32.min)
    among_k = _filtered(
        scores, top_k > 0, lambda: _cut_off(scores, tf.ones([]), tf.cast(top_k, tf.float32))
    )
    kept = _filtered(among_k, top_p < 1, lambda: _cut_off(among_k, tf.nn.softmax(among_k), top_p))
    return tf.argmax(kept + noise, -1, tf.int32)


def sampling_noise(random: RandomStream, vocab: mtf.Dimension) -> mtf.Tensor:
    """The Gumbel noise for `drawn`, from a stream that is keyed by seed, prompt and place."""
    return random.gumbel("sample", [vocab])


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
                return likeliest(part, allowed)
            return drawn(part, allowed, noise, self.temperature, self.top_k, self.top_p)

        inputs = [logits, sampling_noise(random, vocab)] if self.temperature else [logits]
        return ops.on_slices(best, inputs, logits.shape - vocab, tf.int32, name="choose")
