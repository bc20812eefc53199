"""Scoring logits over a vocabulary that may be split."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops


@dataclass(frozen=True)
class TokenLosses:
    """For each token: its negative log-probability, and the objective that has the gradient."""

    nats: mtf.Tensor
    objective: mtf.Tensor


def cross_entropy(
    logits: mtf.Tensor,
    labels: mtf.Tensor,
    vocab_size: int,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> TokenLosses:
    """The softmax cross-entropy of `logits`, [..., vocab], with integer `labels`, in float32.

    Returns each token's negative log-probability, and its objective, which has the gradient. The
    objective spreads the share `label_smoothing` of the target evenly over the real ids, and adds
    `z_loss * logsumexp(logits) ** 2`. Ids from `vocab_size` up only pad `vocab`, and get no
    probability.
    """
    vocab = logits.shape[-1]
    ids = ops.indices(logits.mesh, vocab)
    raw = mtf.cast(mtf.stop_gradient(logits), tf.float32)

    def without_filler(x: mtf.Tensor, value: float) -> mtf.Tensor:
        return ops.select(mtf.less(ids, vocab_size), x, value) if vocab_size < vocab.size else x

    scores = without_filler(raw, tf.float32.min)
    peak = mtf.reduce_max(scores, reduced_dim=vocab)
    exponentials = ops.elementwise(lambda x, top: tf.exp(x - top), scores, peak)
    total = mtf.reduce_sum(exponentials, reduced_dim=vocab)
    log_z = peak + mtf.log(total)
    objective = nats = log_z - ops.pick(raw, labels)

    if label_smoothing:
        mean = mtf.reduce_sum(without_filler(raw, 0), reduced_dim=vocab) / vocab_size
        objective = nats * (1 - label_smoothing) + (log_z - mean) * label_smoothing
    if z_loss:
        objective += mtf.square(log_z) * z_loss

    def gradient(dy: mtf.Tensor) -> mtf.Tensor:
        """The logits' gradient: the softmax, scaled for any z-loss, less the smoothed target."""

        def of_logit(
            e: tf.Tensor, factor: tf.Tensor, token: tf.Tensor, label: tf.Tensor, scale: tf.Tensor
        ) -> tf.Tensor:
            """One logit's gradient: `e * factor` is its softmax term, and `scale` is `dy`."""
            target = tf.where(tf.equal(token, label), 1.0 - label_smoothing, 0.0)
            if label_smoothing:
                target += tf.where(token < vocab_size, label_smoothing / vocab_size, 0.0)
            return tf.cast((e * factor - target) * scale, logits.dtype)

        factor = (log_z * (2 * z_loss) + 1) / total
        return ops.elementwise(of_logit, exponentials, factor, ids, labels, dy, dtype=logits.dtype)

    return TokenLosses(nats, ops.with_gradient(objective, logits, gradient))


def rank(logits: mtf.Tensor, targets: mtf.Tensor, classes: int) -> mtf.Tensor:
    """Each target's rank among `logits`, [..., vocab]: 0 if greedy decoding would choose it.

    Only the first `classes` ids count, since the rest pad `vocab`. The lower id wins a tie.
    """
    vocab = logits.shape[-1]
    logits = mtf.to_float(mtf.stop_gradient(logits))

    def preferred(
        logit: tf.Tensor, own: tf.Tensor, token: tf.Tensor, target: tf.Tensor
    ) -> tf.Tensor:
        """1 for a real class whose logit beats the target's `own`. The lower id wins a tie."""
        return tf.cast(
            (token < classes) & tf.where(token < target, logit >= own, logit > own), tf.int32
        )

    ids = ops.indices(logits.mesh, vocab)
    own = ops.pick(logits, targets)
    return mtf.reduce_sum(
        ops.elementwise(preferred, logits, own, ids, targets, dtype=tf.int32), reduced_dim=vocab
    )


def soft_cross_entropy(
    logits: mtf.Tensor, target_logits: mtf.Tensor, classes: int, temperature: float
) -> mtf.Tensor:
    """The cross-entropy of `logits` against the distribution of `target_logits`.

    Both are divided by `temperature`, and only the first `classes` count. The targets get no
    gradient.
    """
    vocab = logits.shape[-1]
    real = mtf.less(ops.indices(logits.mesh, vocab), classes)

    def log_probabilities(x: mtf.Tensor) -> mtf.Tensor:
        return mtf.log_softmax(ops.select(real, mtf.to_float(x) / temperature, -1e30), vocab)

    targets = mtf.stop_gradient(mtf.exp(log_probabilities(target_logits)))
    return -mtf.reduce_sum(targets * log_probabilities(logits), reduced_dim=vocab)


def entropy(logits: mtf.Tensor, classes: int) -> mtf.Tensor:
    """The entropy in nats of the softmax of `logits`, [..., vocab], over the first `classes` ids.

    It has no gradient.
    """
    vocab = logits.shape[-1]
    is_real = mtf.less(ops.indices(logits.mesh, vocab), classes)
    scores = ops.select(is_real, mtf.to_float(mtf.stop_gradient(logits)), -1e30)
    shifted = scores - mtf.reduce_max(scores, reduced_dim=vocab)
    weights = mtf.exp(shifted)
    total = mtf.reduce_sum(weights, reduced_dim=vocab)
    return mtf.log(total) - mtf.reduce_sum(weights * shifted, reduced_dim=vocab) / total
