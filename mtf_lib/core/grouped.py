"""Matrix products in which each run of rows has a matrix of its own."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.kernels import call_kernel


def _tiled(sizes: tf.Tensor, rows: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Cuts the runs into at most twice as many equal tiles.

    Returns each tile's run, and the rows in it, with -1 for padding.
    """
    runs = sizes.shape[0]
    height = -(-rows // runs)
    tiles = (sizes + height - 1) // height
    numbers = tf.range(2 * runs)
    passed = tf.cast(numbers[:, None] >= tf.cumsum(tiles), tf.int32)
    run = tf.minimum(tf.reduce_sum(passed, 1), runs - 1)
    tile = numbers - tf.gather(tf.cumsum(tiles, exclusive=True), run)
    within = tile[:, None] * height + tf.range(height)
    first = tf.gather(tf.cumsum(sizes, exclusive=True), run)[:, None]
    return run, tf.where(within < tf.gather(sizes, run)[:, None], first + within, -1)


def grouped_product(
    x: tf.Tensor, matrices: tf.Tensor, sizes: tf.Tensor, transposed: bool
) -> tf.Tensor:
    run, rows = _tiled(sizes, x.shape[0])
    tiles = tf.matmul(ops.rows_or_zeros(x, rows), tf.gather(matrices, run), transpose_b=transposed)
    return tf.math.unsorted_segment_sum(tiles, rows, x.shape[0])


def grouped_outer_product(x: tf.Tensor, y: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    run, rows = _tiled(sizes, x.shape[0])
    tiles = tf.matmul(ops.rows_or_zeros(x, rows), ops.rows_or_zeros(y, rows), transpose_a=True)
    return tf.math.unsorted_segment_sum(tiles, run, sizes.shape[0])


def _matrix(part: tf.Tensor) -> tf.Tensor:
    return tf.reshape(part, part.shape[-2:])


def _outer(x: mtf.Tensor, y: mtf.Tensor, sizes: mtf.Tensor, shape: mtf.Shape) -> mtf.Tensor:
    local_shape = x.graph.placement.slice_shape(shape)

    def local(left: tf.Tensor, right: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        counts = tf.reshape(counts, [-1])
        result = tf.TensorSpec([counts.shape[0], *local_shape[-2:]], left.dtype)
        arguments = [_matrix(left), _matrix(right), counts]
        return tf.reshape(call_kernel(grouped_outer_product, arguments, result), local_shape)

    return ops.on_slices(local, [x, y, sizes], shape, x.dtype, name="grouped_outer_product")


def product_by_runs(x: mtf.Tensor, matrices: mtf.Tensor, sizes: mtf.Tensor) -> mtf.Tensor:
    """Multiplies the first `sizes[0]` rows by the first matrix, the next run by the next, ...

    On each device `x` is one [rows, features] matrix, and its features are one of the last two
    dimensions of `matrices`. Rows after the last run give zeros.
    """
    first, second = matrices.shape.dims[-2:]
    transposed = x.shape[-1] == second

    def local(part: tf.Tensor, stack: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        stack = tf.reshape(stack, [-1, *stack.shape[-2:]])
        result = tf.TensorSpec([part.shape[-2], stack.shape[1 if transposed else 2]], part.dtype)
        arguments = [_matrix(part), stack, tf.reshape(counts, [-1])]
        y = call_kernel(grouped_product, arguments, result, transposed=transposed)
        return tf.reshape(y, [*part.shape[:-1], y.shape[-1]])

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        pair = (dy, x) if transposed else (x, dy)
        return [product_by_runs(dy, matrices, sizes), _outer(*pair, sizes, matrices.shape), None]

    shape = mtf.Shape([*x.shape.dims[:-1], first if transposed else second])
    return ops.on_slices(
        local, [x, matrices, sizes], shape, x.dtype, name="grouped_product", gradient=gradient
    )
