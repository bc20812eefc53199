"""Statistics of routing, and the losses made of them. Padding counts in none."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import divisor
from mtf_lib.moe.slots import indicator


def mean_where(values: mtf.Tensor, counted: mtf.Tensor) -> mtf.Tensor:
    count = mtf.reduce_sum(mtf.cast(counted, tf.float32))
    return mtf.reduce_sum(ops.select(counted, values, 0)) / divisor(count)


def tally(expert: mtf.Tensor, counted: mtf.Tensor, experts: mtf.Dimension) -> mtf.Tensor:
    """How many of the counted choices go to each expert. In integers, so exact on any mesh."""
    hits = mtf.cast(indicator(ops.select(counted, expert, -1), experts), tf.int32)
    return mtf.cast(mtf.reduce_sum(hits, output_shape=[experts]), tf.float32)


def balance_loss(
    probabilities: mtf.Tensor, choice: mtf.Tensor, counted: mtf.Tensor, group: mtf.Dimension
) -> mtf.Tensor:
    """`E * sum(share of choices * mean probability)` in each group. Uniform routing gives 1."""
    experts = probabilities.shape[-1]
    weight = mtf.cast(counted, tf.float32)
    count = mtf.reduce_sum(weight, reduced_dim=group)
    share, mean = (
        mtf.reduce_sum(x * weight, reduced_dim=group) / mtf.maximum(count, 1.0)
        for x in (indicator(choice, experts), probabilities)
    )
    in_each = mtf.reduce_sum(share * mean, reduced_dim=experts) * experts.size
    return mean_where(in_each, mtf.greater(count, 0))


def z_loss(logits: mtf.Tensor, real: mtf.Tensor) -> mtf.Tensor:
    return mean_where(mtf.square(mtf.reduce_logsumexp(logits, logits.shape[-1])), real)


def squared_variation(x: mtf.Tensor) -> mtf.Tensor:
    mean = mtf.reduce_mean(x)
    return mtf.reduce_mean(mtf.square(x - mean)) / (mtf.square(mean) + 1e-10)


def normalized(x: mtf.Tensor) -> mtf.Tensor:
    """Divided by its sum along the last dimension."""
    return x / (mtf.reduce_sum(x, reduced_dim=x.shape[-1]) + 1e-9)
