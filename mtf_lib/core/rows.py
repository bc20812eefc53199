"""Moving rows by index within each group. Gathering and adding are each other's gradient."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.dimensions import find_dimension


def _flat_index(
    index: tf.Tensor, index_shape: mtf.Shape, groups: mtf.Shape, group_size: int
) -> tf.Tensor:
    """Turns row indices within each group into indices into a device's flattened rows; -1 stays.

    `index` is one device's slice of a tensor of `index_shape`. `groups` are its batch-like
    dimensions, and each group has `group_size` rows.
    """
    local_sizes = [index.shape[index_shape.dims.index(dim)] for dim in groups]
    first_rows = tf.reshape(tf.range(mtf.list_product(local_sizes)) * group_size, local_sizes)
    return tf.where(index < 0, -1, index + ops.align(first_rows, groups, index_shape))


def _groups_of(shape: mtf.Shape, rows: mtf.Dimension) -> mtf.Shape:
    """The dimensions before `rows`."""
    return mtf.Shape(shape.dims[: shape.dims.index(rows)])


def gather_rows(x: mtf.Tensor, rows: mtf.Dimension, index: mtf.Tensor) -> mtf.Tensor:
    """A batched gather: picks from each group the rows that `index` names, or zeros for -1.

    `x` is [*groups, rows, *rest], `index` has the groups' dimensions among its own, and the result
    is [*index.shape, *rest].
    """
    groups = _groups_of(x.shape, rows)
    first_of_rest = groups.ndims + 1

    def local(part: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        all_rows = tf.reshape(part, [-1, *part.shape[first_of_rest:]])
        return ops.rows_or_zeros(all_rows, _flat_index(wanted, index.shape, groups, rows.size))

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        return [add_rows(dy, rows, index, x.shape), None]

    return ops.on_slices(
        local,
        [x, index],
        index.shape + x.shape.dims[first_of_rest:],
        x.dtype,
        name="gather_rows",
        gradient=gradient if x.dtype.is_floating else None,
    )


def add_rows(y: mtf.Tensor, rows: mtf.Dimension, index: mtf.Tensor, shape: mtf.Shape) -> mtf.Tensor:
    """A batched scatter-add of each row of `y` to the row of its group that `index` names.

    `y` is [*index.shape, *rest]. The result has `shape`, which is [*groups, rows, *rest], and
    starts from zeros. An index of -1 drops the row.
    """
    groups = _groups_of(shape, rows)
    local_shape = y.graph.placement.slice_shape(shape)
    local_row_count = mtf.list_product(local_shape[: groups.ndims + 1])

    def local(part: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        flat_target = _flat_index(target, index.shape, groups, rows.size)
        all_rows = ops.sum_by_index(part, flat_target, local_row_count)
        return tf.reshape(all_rows, local_shape)

    def gradient(dx: mtf.Tensor) -> list[mtf.Tensor | None]:
        return [gather_rows(dx, rows, index), None]

    return ops.on_slices(
        local,
        [y, index],
        shape,
        y.dtype,
        name="add_rows",
        gradient=gradient if y.dtype.is_floating else None,
    )


def take_along(x: mtf.Tensor, dim: mtf.Dimension | str, index: mtf.Tensor) -> mtf.Tensor:
    """The entries of `x` along `dim` that the integers `index` name, or zeros outside it.

    `x` is [*leading, dim, *rest], and the result [*leading, *the other dimensions of index, *rest].
    Any dimension may be split.
    """
    dim = find_dimension(x, dim, "The tensor of take_along")
    leading = _groups_of(x.shape, dim)
    whole = mtf.Dimension("_entries", dim.size)
    index = mtf.broadcast(index, leading + (index.shape - leading))
    index = ops.select(mtf.less(index, dim.size), index, -1)
    return gather_rows(mtf.replace_dimensions(x, dim, whole), whole, index)
