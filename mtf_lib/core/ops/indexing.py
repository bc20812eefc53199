"""Reading and writing by index, along dimensions that may be split."""

from mtf_lib.compat.tensorflow import mtf, tf, tf_xla, under_xla
from mtf_lib.core.kernels import call_kernel
from mtf_lib.core.ops.local import align, on_slices, select


def indices(mesh: mtf.Mesh, dim: mtf.Dimension) -> mtf.Tensor:
    """The int32 numbers 0, 1, 2, ... along a dimension."""
    return mtf.range(mesh, dim, tf.int32)


def rows_or_zeros(x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """The rows of `x` that `index` names, as `tf.gather` gives them, but with zeros for -1."""
    row_axes = [1] * (x.shape.rank - 1)
    present = tf.reshape(index >= 0, [*index.shape, *row_axes])
    return tf.where(present, tf.gather(x, tf.maximum(index, 0)), tf.zeros([], x.dtype))


def rows_added(rows: tf.Tensor, index: tf.Tensor, count: int) -> tf.Tensor:
    """The plain form of the kernel behind `sum_by_index`."""
    return tf.math.unsorted_segment_sum(rows, index, count)


def sum_by_index(rows: tf.Tensor, index: tf.Tensor, count: int) -> tf.Tensor:
    """Adds each of `rows`, [*index.shape, ...], to the one of `count` that it names, if any."""
    result = tf.TensorSpec([count, *rows.shape[index.shape.rank :]], rows.dtype)
    return call_kernel(rows_added, [rows, index], result, count=count)


def _within_slice(index: tf.Tensor, slice_ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Converts global indices to positions in one device's slice of a dimension.

    `slice_ids` are the consecutive global indices that the slice holds. Returns the positions, with
    0 for an index outside the slice, and a mask of the indices that are inside.
    """
    local = index - slice_ids[0]
    inside = (local >= 0) & (local < slice_ids.shape[0])
    return tf.where(inside, local, 0), inside


def take(table: mtf.Tensor, index: mtf.Tensor, dtype: tf.DType | None = None) -> mtf.Tensor:
    """Looks rows up in a table, [rows, *rest], and gives [*index.shape, *rest].

    The rows may be split: each device gives zeros for those that it lacks, and the results are
    added. An index that is out of range gives zeros. `dtype` is for a table with no gradient: the
    type that its rows are cast to.
    """
    rows, *rest = table.shape.dims
    row_ids = indices(table.mesh, rows)
    shape = index.shape + rest

    def zeros_outside(values: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
        return tf.where(align(inside, index.shape, shape), values, tf.zeros([], values.dtype))

    def gather(part: tf.Tensor, wanted: tf.Tensor, slice_ids: tf.Tensor) -> tf.Tensor:
        """The `wanted` rows that this device's part of the table has, and zeros for the rest."""
        local, inside = _within_slice(wanted, slice_ids)
        return zeros_outside(tf.cast(tf.gather(part, local), dtype or table.dtype), inside)

    def scatter(dy: tf.Tensor, wanted: tf.Tensor, slice_ids: tf.Tensor) -> tf.Tensor:
        """Adds each looked-up row's gradient into this device's part of the table."""
        local, inside = _within_slice(wanted, slice_ids)
        return sum_by_index(zeros_outside(dy, inside), local, slice_ids.shape[0])

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        added = on_slices(scatter, [dy, index, row_ids], table.shape, dy.dtype, name="scatter")
        return [added, None, None]

    return on_slices(
        gather, [table, index, row_ids], shape, dtype or table.dtype, name="take", gradient=gradient
    )


def pick(x: mtf.Tensor, index: mtf.Tensor) -> mtf.Tensor:
    """Takes from `x`, [*index.shape, entries], the entry that each index names. No gradient."""
    *leading, entries = x.shape.dims
    if index.shape.dims != leading:
        raise ValueError(f"Cannot pick from {x.shape} with indices of {index.shape}.")

    def gather(part: tf.Tensor, wanted: tf.Tensor, slice_ids: tf.Tensor) -> tf.Tensor:
        """The `wanted` entries that this device's part has, and zeros for the rest."""
        local, inside = _within_slice(tf.reshape(wanted, [-1]), slice_ids)
        coordinates = tf.stack([tf.range(local.shape[0]), local], axis=1)
        values = tf.gather_nd(tf.reshape(part, [-1, slice_ids.shape[0]]), coordinates)
        return tf.reshape(tf.where(inside, values, tf.zeros([], x.dtype)), wanted.shape)

    return on_slices(
        gather, [x, index, indices(x.mesh, entries)], index.shape, x.dtype, name="pick"
    )


def entry(stack: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    """`stack[at]`, for a scalar tensor `at`, with a shape that is known when it is compiled."""
    shape = stack.shape[1:]
    return tf.reshape(tf.slice(stack, [at, *[0] * len(shape)], [1, *shape]), shape)


def with_entry(stack: tf.Tensor, new: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    """A copy of `stack` in which `stack[at]` is `new`. XLA writes it in place."""
    if not under_xla():
        return tf.tensor_scatter_nd_update(stack, [[at]], new[None])
    start = tf.stack([at, *[0] * len(new.shape)])
    return tf.ensure_shape(tf_xla.dynamic_update_slice(stack, new[None], start), stack.shape)


def overwritten(buffer: tf.Tensor, new: tf.Tensor, at: tf.Tensor, axis: int) -> tf.Tensor:
    """A copy of `buffer` whose entry `at` along `axis` is `new`, which has size 1 on that axis.

    This is the TensorFlow fallback for a backend's kernel of the same name.
    """
    rank = buffer.shape.rank
    if not under_xla():
        slots = tf.reshape(tf.range(buffer.shape[axis]), [-1, *[1] * (rank - axis - 1)])
        return tf.where(tf.equal(slots, at), new, buffer)
    # In place, but TensorFlow has this operation only under XLA.
    start = tf.stack([at if n == axis else 0 for n in range(rank)])
    return tf_xla.dynamic_update_slice(buffer, new, start)


def write(buffer: mtf.Tensor, value: mtf.Tensor, index: mtf.Tensor) -> mtf.Tensor:
    """A copy of `buffer` with `value` at the scalar `index`, as for a decoding cache. No gradient.

    The index runs along the one dimension of `buffer` that `value` lacks, which may not be split.
    """
    (dim,) = buffer.shape - value.shape
    axis = buffer.shape.dims.index(dim)

    def update(part: tf.Tensor, new: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
        arguments = [part, align(new, value.shape, buffer.shape), at]
        return call_kernel(overwritten, arguments, tf.TensorSpec.from_tensor(part), axis=axis)

    return on_slices(
        update, [buffer, value, index], buffer.shape, buffer.dtype, name="write", whole=[dim]
    )


def last(x: mtf.Tensor, dim: mtf.Dimension) -> mtf.Tensor:
    """The last entry along a dimension, which may be split."""
    is_last = mtf.equal(indices(x.mesh, dim), dim.size - 1)
    return mtf.reduce_sum(select(is_last, x, 0), reduced_dim=dim)


def argmax(x: mtf.Tensor, count: int) -> mtf.Tensor:
    """The index of the largest of the first `count` entries along the last dimension.

    Of equal ones, the first wins. The dimension may be split.
    """
    *leading, dim = x.shape.dims
    x = select(mtf.less(indices(x.mesh, dim), count), mtf.cast(x, tf.float32), tf.float32.min)
    # A compiler may compute `x` twice and round it differently, so it is never compared with its
    # own maximum. Each device finds its best entry, and only those are compared.
    devices = mtf.Dimension(dim.name, x.graph.placement.ways(dim.name))
    own = mtf.Dimension("_own_entries", dim.size // devices.size)
    x = mtf.reshape(x, [*leading, devices, own])
    peaks = mtf.reduce_max(x, reduced_dim=own)
    best = on_slices(
        lambda part: tf.argmax(part, -1, tf.int32), [x], peaks.shape, tf.int32, name="argmax"
    )
    if devices.size == 1:
        return mtf.reshape(best, leading)
    ids = best + indices(x.mesh, devices) * own.size
    at_peak = mtf.equal(peaks, mtf.reduce_max(peaks, reduced_dim=devices))
    # The least index at the peak, as a maximum of negatives.
    return -mtf.reduce_max(select(at_peak, -ids, -count), reduced_dim=devices)


def gradient_of_extreme(x: mtf.Tensor, dy: mtf.Tensor, is_maximum: bool) -> mtf.Tensor:
    """The gradient of a maximum or a minimum of `x`. It goes to the first entry that reaches it."""
    reduced = x.shape - dy.shape
    if not reduced.dims:
        return mtf.transpose(dy, x.shape)
    ordered = mtf.transpose(x if is_maximum else -x, dy.shape + reduced)
    # Under the name of the first, they stay split as it is.
    entries = mtf.Dimension(reduced[0].name, reduced.size)
    best = argmax(mtf.reshape(ordered, dy.shape + entries), entries.size)
    place = mtf.reshape(indices(x.mesh, entries), reduced)
    return mtf.broadcast(select(mtf.equal(best, place), dy, 0), x.shape)
