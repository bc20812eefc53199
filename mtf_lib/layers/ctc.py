"""Connectionist temporal classification (Graves et al., 2006)."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.scan import scan

# Stands for the logarithm of 0, and leaves room to add to it.
_NEVER = -1e30


def _log_sum(*terms: mtf.Tensor) -> mtf.Tensor:
    """The logarithm of the sum of the terms' exponentials."""
    stacked = mtf.stack(list(terms), "_terms")
    return mtf.reduce_logsumexp(stacked, stacked.shape[0])


def ctc_nats(
    blank: mtf.Tensor,
    tokens: mtf.Tensor,
    segment: mtf.Tensor,
    labels: mtf.Tensor,
    count: mtf.Tensor,
) -> tuple[mtf.Tensor, mtf.Tensor]:
    """Each row's negative log-probability over all alignments, and whether it has any.

    Args:
        blank: The log-probability of a blank at each frame, [batch, length].
        tokens: Those of the tokens, [batch, length, vocab].
        segment: [batch, length], 0 at the frames that are padding.
        labels: [batch, _labels], with at least one place to spare.
        count: How many of each row's labels are real.
    """
    places, vocab = labels.shape[-1], tokens.shape[-1]
    place = ops.indices(labels.mesh, places)
    emitted = mtf.einsum([tokens, mtf.one_hot(labels, vocab)], reduced_dims=[vocab])
    is_new = mtf.not_equal(labels, mtf.shift(labels, 1, places, wrap=False))

    def one_earlier(x: mtf.Tensor) -> mtf.Tensor:
        return ops.select(mtf.greater(place, 0), mtf.shift(x, 1, places, wrap=False), _NEVER)

    def advance(state: tuple, frame: tuple) -> tuple[tuple, None]:
        """The state has the paths that end in the blank before each label, and in that label."""
        before, within = state
        of_blank, of_labels = frame
        previous = one_earlier(within)
        # Two equal labels need a blank between them.
        entering = _log_sum(within, before, ops.select(is_new, previous, _NEVER))
        return (_log_sum(before, previous) + of_blank, entering + of_labels), None

    zeros = mtf.zeros(labels.mesh, [places], tf.float32)
    first = ops.select(mtf.equal(place, 0), zeros, _NEVER), zeros + _NEVER
    (before, within), _ = scan(advance, first, (blank, emitted), "length", segment=segment)
    ending = ops.select(mtf.equal(place, count), _log_sum(before, one_earlier(within)), 0)
    total = mtf.reduce_sum(ending, reduced_dim=places)
    is_possible = mtf.greater(total, _NEVER / 2)
    return ops.select(is_possible, -total, 0), is_possible


def best_path(blank: mtf.Tensor, tokens: mtf.Tensor, segment: mtf.Tensor) -> mtf.Tensor:
    """Each frame's likeliest token, or -1 where it is a blank, a repeat or padding."""
    length, vocab = tokens.shape.dims[-2:]
    is_token = mtf.logical_and(
        mtf.greater(mtf.reduce_max(tokens, reduced_dim=vocab), blank), mtf.not_equal(segment, 0)
    )
    # 0 is a blank here, which is also what a shift brings in.
    numbered = ops.select(is_token, ops.argmax(tokens, vocab.size) + 1, 0)
    is_new = mtf.not_equal(numbered, mtf.shift(numbered, 1, length, wrap=False))
    return ops.select(is_new, numbered, 0) - 1
