"""Matrix products in which each run of consecutive rows has a matrix of its own."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.kernels import call_kernel


def _cut_into_tiles(sizes: tf.Tensor, rows: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Cuts groups of consecutive rows (runs) into equal tiles, for a matmul of static shape.

    `sizes` has each run's row count, and `rows` bounds their total. With tiles of height ceil(rows
    / runs), 2 * runs tiles are always enough.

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
    x: tf.Tensor, matrices: tf.Tensor, sizes: tf.Tensor, transposed: bool, dtype: str | None = None
) -> tf.Tensor:
    """A grouped matmul: multiplies each run of consecutive rows of `x` by that run's matrix.

    `x` is [rows, inputs], and the result [rows, outputs], with zeros after the last run. This is
    the TensorFlow fallback for a fast kernel of the same name.

    Args:
        matrices: [runs, inputs, outputs], or if `transposed` [runs, outputs, inputs].
        sizes: The number of rows in each run.
        dtype: That of the result.
    """
    x = tf.cast(x, dtype or x.dtype)
    matrices = tf.cast(matrices, x.dtype)
    run, rows = _cut_into_tiles(sizes, x.shape[0])
    tiles = tf.matmul(ops.rows_or_zeros(x, rows), tf.gather(matrices, run), transpose_b=transposed)
    return tf.math.unsorted_segment_sum(tiles, rows, x.shape[0])


def grouped_outer_product(x: tf.Tensor, y: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """Computes `x.T @ y` over each run of consecutive rows: a grouped matmul's weight gradient.

    `x` is [rows, left], `y` is [rows, right], `sizes` has each run's row count, and the result is
    [runs, left, right]. This is the TensorFlow fallback for a fast kernel of the same name.
    """
    run, rows = _cut_into_tiles(sizes, x.shape[0])
    tiles = tf.matmul(ops.rows_or_zeros(x, rows), ops.rows_or_zeros(y, rows), transpose_a=True)
    return tf.math.unsorted_segment_sum(tiles, run, sizes.shape[0])


def _as_matrix(part: tf.Tensor) -> tf.Tensor:
    """Reshapes one device's slice from [1, ..., 1, rows, columns] to [rows, columns]."""
    return tf.reshape(part, part.shape[-2:])


def _outer_product_by_runs(
    x: mtf.Tensor, y: mtf.Tensor, sizes: mtf.Tensor, shape: mtf.Shape
) -> mtf.Tensor:
    """The gradient of a grouped matmul's matrices: `x.T @ y` for each run of consecutive rows.

    On each device `x` is [rows, left] and `y` [rows, right], and `sizes` has each run's row count.
    The result has `shape`, which is [*runs, left, right].
    """
    local_shape = x.graph.placement.slice_shape(shape)

    def local(left: tf.Tensor, right: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        counts = tf.reshape(counts, [-1])
        result = tf.TensorSpec([counts.shape[0], *local_shape[-2:]], left.dtype)
        arguments = [_as_matrix(left), _as_matrix(right), counts]
        return tf.reshape(call_kernel(grouped_outer_product, arguments, result), local_shape)

    return ops.on_slices(local, [x, y, sizes], shape, x.dtype, name="grouped_outer_product")


def product_by_runs(
    x: mtf.Tensor, matrices: mtf.Tensor, sizes: mtf.Tensor, dtype: tf.DType | None = None
) -> mtf.Tensor:
    """A differentiable grouped matmul, as for experts: each run of rows has its own matrix.

    The first `sizes[0]` rows of `x` use the first matrix, and so on; rows after the last run give
    zeros. On each device `x` is [rows, features]. `features` is one of the last two dimensions of
    `matrices`, and the result has the other in its place. Its `dtype` is by default that of `x`.
    """
    result_type = dtype or x.dtype
    *_, matrix_rows, matrix_columns = matrices.shape
    *leading_dims, features = x.shape
    transposed = features == matrix_columns

    def local(part: tf.Tensor, stack: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        *_, height, width = stack.shape
        stack = tf.reshape(stack, [-1, height, width])
        rows = _as_matrix(part)
        output_size = height if transposed else width
        result = tf.TensorSpec([rows.shape[0], output_size], result_type)
        arguments = [rows, stack, tf.reshape(counts, [-1])]
        y = call_kernel(
            grouped_product, arguments, result, transposed=transposed, dtype=result_type.name
        )
        return tf.reshape(y, [*part.shape[:-1], output_size])

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        dy = mtf.cast(dy, x.dtype)
        dx = product_by_runs(dy, matrices, sizes)
        left, right = (dy, x) if transposed else (x, dy)
        return [dx, _outer_product_by_runs(left, right, sizes, matrices.shape), None]

    shape = mtf.Shape([*leading_dims, matrix_rows if transposed else matrix_columns])
    return ops.on_slices(
        local, [x, matrices, sizes], shape, result_type, name="grouped_product", gradient=gradient
    )
