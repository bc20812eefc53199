"""Sorting and counting over a whole dimension, however it is split."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.dimensions import find_dimension
from mtf_lib.core.rows import gather_rows


def sort(x: mtf.Tensor, dim: mtf.Dimension | str) -> mtf.Tensor:
    """`x` in rising order along `dim`, which becomes its last dimension, `_rank`.

    Each entry's gradient goes back to its place. Equal entries keep their order.
    """
    dim = find_dimension(x, dim, "The tensor to sort")
    rank = mtf.Dimension("_rank", dim.size)
    others = x.shape - dim
    x = mtf.reshape(mtf.transpose(x, others + dim), others + rank)
    order = ops.on_slices(
        lambda part: tf.argsort(part, stable=True), [x], x.shape, tf.int32, name="sort"
    )
    return gather_rows(x, rank, order)


def count_distinct(values: mtf.Tensor, mask: mtf.Tensor) -> mtf.Tensor:
    """How many different integers `values` has where `mask`, of the same shape, is not 0."""
    entries = mtf.Dimension("_entries", values.shape.size)

    def count(numbers: tf.Tensor, marks: tf.Tensor) -> tf.Tensor:
        is_counted = tf.not_equal(marks, 0)
        # The others become copies of one that counts.
        least = tf.reduce_min(tf.where(is_counted, numbers, tf.int32.max))
        ordered, _ = tf.math.top_k(tf.where(is_counted, numbers, least), entries.size)
        changes = tf.reduce_sum(tf.cast(tf.not_equal(ordered[1:], ordered[:-1]), tf.int32))
        return changes + tf.cast(tf.reduce_any(is_counted), tf.int32)

    flat = [mtf.reshape(x, [entries]) for x in (values, mask)]
    return ops.on_slices(count, flat, mtf.Shape([]), tf.int32, name="count_distinct")
