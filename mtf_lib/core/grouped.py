"""Matrix products in which each run of consecutive rows has a matrix of its own."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.kernels import call_kernel


def _cut_into_tiles(sizes: tf.Tensor, rows: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Cuts runs of these sizes into tiles of one height. Twice as many as the runs are enough.

    Returns:
        The run of each tile, [tiles], and the rows in it, [tiles, height], with -1 for padding.
    """
    run_count = sizes.shape[0]
    height = -(-rows // run_count)
    tiles_of_run = (sizes + height - 1) // height
    tiles = tf.range(2 * run_count)
    is_after_run = tf.cast(tiles[:, None] >= tf.cumsum(tiles_of_run), tf.int32)
    run = tf.minimum(tf.reduce_sum(is_after_run, 1), run_count - 1)
    tile_in_run = tiles - tf.gather(tf.cumsum(tiles_of_run, exclusive=True), run)
    row_in_run = tile_in_run[:, None] * height + tf.range(height)
    first_row = tf.gather(tf.cumsum(sizes, exclusive=True), run)[:, None]
    is_real = row_in_run < tf.gather(sizes, run)[:, None]
    return run, tf.where(is_real, first_row + row_in_run, -1)


def grouped_product(
    x: tf.Tensor, matrices: tf.Tensor, sizes: tf.Tensor, transposed: bool
) -> tf.Tensor:
    """Multiplies each run of `x`, [rows, inputs], by its matrix. This is a kernel's plain form.

    Args:
        matrices: [runs, inputs, outputs], or if `transposed` [runs, outputs, inputs].
        sizes: The number of rows in each run.
    """
    run, rows = _cut_into_tiles(sizes, x.shape[0])
    tiles = tf.matmul(ops.rows_or_zeros(x, rows), tf.gather(matrices, run), transpose_b=transposed)
    return tf.math.unsorted_segment_sum(tiles, rows, x.shape[0])


def grouped_outer_product(x: tf.Tensor, y: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """Sums the rows' outer products over each run. This is a kernel's plain form.

    `x` is [rows, left], `y` is [rows, right], and the result [runs, left, right].
    """
    run, rows = _cut_into_tiles(sizes, x.shape[0])
    tiles = tf.matmul(ops.rows_or_zeros(x, rows), ops.rows_or_zeros(y, rows), transpose_a=True)
    return tf.math.unsorted_segment_sum(tiles, run, sizes.shape[0])


def _as_matrix(part: tf.Tensor) -> tf.Tensor:
    """A device's slice without its leading dimensions, which all have one entry there."""
    return tf.reshape(part, part.shape[-2:])


def _outer_product_by_runs(
    x: mtf.Tensor, y: mtf.Tensor, sizes: mtf.Tensor, shape: mtf.Shape
) -> mtf.Tensor:
    """`grouped_outer_product` on each device: the gradient of matrices that have `shape`."""
    local_shape = x.graph.placement.slice_shape(shape)

    def local(left: tf.Tensor, right: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        counts = tf.reshape(counts, [-1])
        result = tf.TensorSpec([counts.shape[0], *local_shape[-2:]], left.dtype)
        arguments = [_as_matrix(left), _as_matrix(right), counts]
        return tf.reshape(call_kernel(grouped_outer_product, arguments, result), local_shape)

    return ops.on_slices(local, [x, y, sizes], shape, x.dtype, name="grouped_outer_product")


def product_by_runs(x: mtf.Tensor, matrices: mtf.Tensor, sizes: mtf.Tensor) -> mtf.Tensor:
    """Multiplies the first `sizes[0]` rows by the first matrix, the next run by the next, ...

    On each device `x` is one [rows, features] matrix, and its features are one of the last two
    dimensions of `matrices`. Rows after the last run give zeros.
    """
    *_, matrix_rows, matrix_columns = matrices.shape
    *leading_dims, features = x.shape
    transposed = features == matrix_columns

    def local(part: tf.Tensor, stack: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        *_, height, width = stack.shape
        stack = tf.reshape(stack, [-1, height, width])
        rows = _as_matrix(part)
        output_size = height if transposed else width
        result = tf.TensorSpec([rows.shape[0], output_size], part.dtype)
        arguments = [rows, stack, tf.reshape(counts, [-1])]
        y = call_kernel(grouped_product, arguments, result, transposed=transposed)
        return tf.reshape(y, [*part.shape[:-1], output_size])

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        dx = product_by_runs(dy, matrices, sizes)
        left, right = (dy, x) if transposed else (x, dy)
        return [dx, _outer_product_by_runs(left, right, sizes, matrices.shape), None]

    shape = mtf.Shape([*leading_dims, matrix_rows if transposed else matrix_columns])
    return ops.on_slices(
        local, [x, matrices, sizes], shape, x.dtype, name="grouped_product", gradient=gradient
    )
