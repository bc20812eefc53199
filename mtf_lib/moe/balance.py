"""Statistics of routing, and the losses made of them. Padding counts in none."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.layout import GROUPS, PIECES
from mtf_lib.core.microbatches import divisor
from mtf_lib.moe.choices import one_hot


def mean_where(values: mtf.Tensor, counted: mtf.Tensor) -> mtf.Tensor:
    """The mean, as a scalar, of those `values` for which `counted` is true."""
    count = mtf.reduce_sum(mtf.cast(counted, tf.float32))
    return mtf.reduce_sum(ops.select(counted, values, 0)) / divisor(count)


def expert_load(expert: mtf.Tensor, counted: mtf.Tensor, experts: mtf.Dimension) -> mtf.Tensor:
    """How many tokens are routed to each expert, as float32 of [experts].

    `expert` is the expert's number for each choice, and only those where `counted` is true count.
    """
    # A sum of integers is exact on any mesh.
    hits = mtf.cast(one_hot(ops.select(counted, expert, -1), experts), tf.int32)
    return mtf.cast(mtf.reduce_sum(hits, output_shape=[experts]), tf.float32)


def balance_loss(
    probabilities: mtf.Tensor,
    choice: mtf.Tensor,
    counted: mtf.Tensor,
    group: mtf.Dimension,
    pieces: int = 1,
) -> mtf.Tensor:
    """The mixture-of-experts load-balancing loss, a scalar that is 1 for uniform routing.

    It is the mean over groups of tokens of `experts * sum(share of choices * mean probability)`,
    where the sum is over the experts. `group` is the dimension of the tokens within a group.

    Args:
        probabilities: The router's, [*groups, group, experts].
        choice: One expert for each token.
        counted: Which tokens take part.
        pieces: So many consecutive groups count as one.
    """
    experts = probabilities.shape[-1]
    weight = mtf.cast(counted, tf.float32)

    def sum_in_group(x: mtf.Tensor) -> mtf.Tensor:
        total = mtf.reduce_sum(x, reduced_dim=group)
        if pieces == 1:
            return total
        groups = weight.shape - group
        whole = [mtf.Dimension(GROUPS, groups.size // pieces), mtf.Dimension(PIECES, pieces)]
        gathered = mtf.reshape(total, [*whole, *(total.shape - groups)])
        return mtf.reduce_sum(gathered, reduced_dim=whole[1])

    count = sum_in_group(weight)

    def mean_in_group(x: mtf.Tensor) -> mtf.Tensor:
        return sum_in_group(x * weight) / mtf.maximum(count, 1.0)

    share_of_choices = mean_in_group(one_hot(choice, experts))
    mean_probability = mean_in_group(probabilities)
    per_group = mtf.reduce_sum(share_of_choices * mean_probability, reduced_dim=experts)
    return mean_where(per_group * experts.size, mtf.greater(count, 0))


def z_loss(logits: mtf.Tensor, is_real: mtf.Tensor) -> mtf.Tensor:
    """The mean over tokens of `logsumexp(logits)^2`, which keeps a router's logits small."""
    return mean_where(mtf.square(mtf.reduce_logsumexp(logits, logits.shape[-1])), is_real)


def squared_variation(x: mtf.Tensor) -> mtf.Tensor:
    """The squared coefficient of variation of all of `x`: its variance over its squared mean."""
    mean = mtf.reduce_mean(x)
    return mtf.reduce_mean(mtf.square(x - mean)) / (mtf.square(mean) + 1e-10)


def divide_by_sum(x: mtf.Tensor) -> mtf.Tensor:
    """Scales `x` to add up to 1 along its last dimension. Zeros stay zeros."""
    return x / (mtf.reduce_sum(x, reduced_dim=x.shape[-1]) + 1e-9)
