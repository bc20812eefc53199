"""Each token's choices of experts, which stand along a last dimension `_choices`, best first."""

from collections.abc import Sequence

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops

MAX_CHOICES = 64
_CHOICES = "_choices"


def choices_dimension(count: int) -> mtf.Dimension:
    """The dimension along which the `count` experts that a token has chosen stand."""
    return mtf.Dimension(_CHOICES, count)


def top_k_indices(scores: mtf.Tensor, k: int) -> mtf.Tensor:
    """Each token's `k` best experts by `scores`, [..., experts], as indices of [..., _choices].

    The best comes first, and the lower index wins a tie.
    """
    experts = scores.shape[-1]

    def top_k(remaining: tf.Tensor) -> tf.Tensor:
        indices = []
        for _ in range(k):
            best = tf.argmax(remaining, -1, tf.int32)[..., None]
            indices.append(best)
            remaining = tf.where(tf.equal(tf.range(experts.size), best), float("-inf"), remaining)
        return tf.concat(indices, -1)

    shape = scores.shape - experts + choices_dimension(k)
    return ops.on_slices(top_k, [scores], shape, tf.int32, name="best", whole=[experts])


def one_hot(index: mtf.Tensor, dim: mtf.Dimension) -> mtf.Tensor:
    """Float32 with the dimensions of `index` and then `dim`: 1 at that index, and 0 elsewhere."""
    return ops.on_slices(
        lambda part: tf.one_hot(part, dim.size), [index], index.shape + dim, tf.float32, name="is"
    )


def gather_chosen(values: mtf.Tensor, expert: mtf.Tensor) -> mtf.Tensor:
    """Picks from `values`, [..., experts], the entries at the indices `expert`, [..., _choices]."""
    is_chosen = mtf.cast(one_hot(expert, values.shape[-1]), tf.bool)
    return mtf.reduce_sum(ops.select(is_chosen, values, 0), output_shape=expert.shape)


def nth_choice(x: mtf.Tensor, rank: int) -> mtf.Tensor:
    """From [..., _choices], each token's entry for one choice. The first has the rank 0."""
    choices = x.shape[-1]
    return mtf.reshape(mtf.slice(x, rank, 1, choices.name), x.shape - choices)


def stack_choices(by_rank: Sequence[mtf.Tensor]) -> mtf.Tensor:
    """Stacks tensors for the tokens' first, second, ... choices of expert as [..., _choices]."""
    return mtf.stack(list(by_rank), _CHOICES, by_rank[0].shape.ndims)


def count_choices(is_made: mtf.Tensor) -> mtf.Tensor:
    """For each token, how many of its choices are true in `is_made`, as float32."""
    choices = is_made.shape.get_dim_by_name(_CHOICES)
    return mtf.reduce_sum(mtf.to_float(is_made), reduced_dim=choices)
