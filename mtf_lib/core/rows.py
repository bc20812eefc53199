"""Moving rows by index within each group. Gathering and adding are each other's gradient."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops


def _flat_index(index: tf.Tensor, shape: mtf.Shape, groups: mtf.Shape, rows: int) -> tf.Tensor:
    """Counts through the rows of all the groups on a device. -1 stays."""
    sizes = [index.shape[shape.dims.index(dim)] for dim in groups]
    first = tf.reshape(tf.range(mtf.list_product(sizes)) * rows, sizes)
    return tf.where(index < 0, -1, index + ops.align(first, groups, shape))


def _parts(shape: mtf.Shape, rows: mtf.Dimension) -> tuple[mtf.Shape, int]:
    at = shape.dims.index(rows)
    return mtf.Shape(shape.dims[:at]), at + 1


def gather_rows(x: mtf.Tensor, rows: mtf.Dimension, index: mtf.Tensor) -> mtf.Tensor:
    """From `x`, [*groups, rows, *rest], to [*index.shape, *rest]. An index of -1 gives zeros."""
    groups, rest = _parts(x.shape, rows)

    def local(part: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(part, [-1, *part.shape[rest:]])
        return ops.rows_or_zeros(flat, _flat_index(wanted, index.shape, groups, rows.size))

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        return [add_rows(dy, rows, index, x.shape), None]

    return ops.on_slices(
        local,
        [x, index],
        index.shape + x.shape.dims[rest:],
        x.dtype,
        name="gather_rows",
        gradient=gradient if x.dtype.is_floating else None,
    )


def add_rows(y: mtf.Tensor, rows: mtf.Dimension, index: mtf.Tensor, shape: mtf.Shape) -> mtf.Tensor:
    """Adds each row of `y` into the row of a tensor of `shape` that `index` names, if any."""
    groups, rest = _parts(shape, rows)
    local_shape = y.graph.placement.slice_shape(shape)

    def local(part: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        flat = _flat_index(target, index.shape, groups, rows.size)
        total = tf.math.unsorted_segment_sum(part, flat, mtf.list_product(local_shape[:rest]))
        return tf.reshape(total, local_shape)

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
