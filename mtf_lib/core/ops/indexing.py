"""Reading and writing by index, along dimensions that may be split."""

from mtf_lib.compat.tensorflow import mtf, tf, tf_xla, under_xla
from mtf_lib.core.kernels import call_kernel
from mtf_lib.core.ops.local import align, on_slices, select


def indices(mesh: mtf.Mesh, dim: mtf.Dimension) -> mtf.Tensor:
    return mtf.range(mesh, dim, tf.int32)


def rows_or_zeros(x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """`tf.gather`, with zeros where the index is -1."""
    present = tf.reshape(index >= 0, [*index.shape, *[1] * (x.shape.rank - 1)])
    return tf.where(present, tf.gather(x, tf.maximum(index, 0)), tf.zeros([], x.dtype))


def _within_slice(index: tf.Tensor, held: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`index` relative to a slice that has the indices `held`, and whether it falls inside."""
    local = index - held[0]
    inside = (local >= 0) & (local < held.shape[0])
    return tf.where(inside, local, 0), inside


def take(table: mtf.Tensor, index: mtf.Tensor) -> mtf.Tensor:
    """Looks `index` up along the first dimension of `table`, which may be split.

    An index that is out of range gives zeros.
    """
    rows, *rest = table.shape.dims
    held = indices(table.mesh, rows)
    shape = index.shape + rest

    def masked(values: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
        return tf.where(align(inside, index.shape, shape), values, tf.zeros([], values.dtype))

    def gather(part: tf.Tensor, wanted: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
        local, inside = _within_slice(wanted, own)
        return masked(tf.gather(part, local), inside)

    def scatter(dy: tf.Tensor, wanted: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
        local, inside = _within_slice(wanted, own)
        return tf.math.unsorted_segment_sum(masked(dy, inside), local, own.shape[0])

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        added = on_slices(scatter, [dy, index, held], table.shape, dy.dtype, name="scatter")
        return [added, None, None]

    return on_slices(
        gather, [table, index, held], shape, table.dtype, name="take", gradient=gradient
    )


def pick(x: mtf.Tensor, index: mtf.Tensor) -> mtf.Tensor:
    """For each position of `index`, that entry along the last dimension of `x`. No gradient."""
    *leading, entries = x.shape.dims
    if index.shape.dims != leading:
        raise ValueError(f"Cannot pick from {x.shape} with indices of {index.shape}.")

    def gather(part: tf.Tensor, wanted: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
        local, inside = _within_slice(tf.reshape(wanted, [-1]), own)
        where = tf.stack([tf.range(local.shape[0]), local], axis=1)
        values = tf.gather_nd(tf.reshape(part, [-1, own.shape[0]]), where)
        return tf.reshape(tf.where(inside, values, tf.zeros([], x.dtype)), wanted.shape)

    return on_slices(
        gather, [x, index, indices(x.mesh, entries)], index.shape, x.dtype, name="pick"
    )


def entry(stack: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    shape = stack.shape[1:]
    return tf.reshape(tf.slice(stack, [at, *[0] * len(shape)], [1, *shape]), shape)


def with_entry(stack: tf.Tensor, new: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    if not under_xla():
        return tf.tensor_scatter_nd_update(stack, [[at]], new[None])
    start = tf.stack([at, *[0] * len(new.shape)])
    return tf.ensure_shape(tf_xla.dynamic_update_slice(stack, new[None], start), stack.shape)


def overwritten(buffer: tf.Tensor, new: tf.Tensor, at: tf.Tensor, axis: int) -> tf.Tensor:
    rank = buffer.shape.rank
    if not under_xla():
        slots = tf.reshape(tf.range(buffer.shape[axis]), [-1, *[1] * (rank - axis - 1)])
        return tf.where(tf.equal(slots, at), new, buffer)
    # In place, but TensorFlow has this operation only under XLA.
    start = tf.stack([at if n == axis else 0 for n in range(rank)])
    return tf_xla.dynamic_update_slice(buffer, new, start)


def write(buffer: mtf.Tensor, value: mtf.Tensor, index: mtf.Tensor) -> mtf.Tensor:
    """Replaces entry `index` along the dimension of `buffer` that `value` lacks. No gradient."""
    (dim,) = buffer.shape - value.shape

    def update(part: tf.Tensor, new: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
        arguments, axis = (
            [part, align(new, value.shape, buffer.shape), at],
            buffer.shape.dims.index(dim),
        )
        return call_kernel(overwritten, arguments, tf.TensorSpec.from_tensor(part), axis=axis)

    return on_slices(
        update, [buffer, value, index], buffer.shape, buffer.dtype, name="write", whole=[dim]
    )


def last(x: mtf.Tensor, dim: mtf.Dimension) -> mtf.Tensor:
    chosen = mtf.equal(indices(x.mesh, dim), dim.size - 1)
    return mtf.reduce_sum(select(chosen, x, 0), reduced_dim=dim)


def argmax(x: mtf.Tensor, count: int) -> mtf.Tensor:
    """The first largest of the first `count` entries along the last dimension, split or not."""
    dim = x.shape[-1]
    ids = indices(x.mesh, dim)
    x = select(mtf.less(ids, count), mtf.cast(x, tf.float32), tf.float32.min)
    at_peak = mtf.equal(x, mtf.reduce_max(x, reduced_dim=dim))
    return -mtf.reduce_max(select(at_peak, -ids, -count), reduced_dim=dim)
