"""Narrow weights in a graph: declaring their arrays, widening them, and multiplying by int8."""

import math
from collections.abc import Sequence

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.kernels import call_kernel
from mtf_lib.core.narrow_form import INT4_OFFSET, SCALES, NarrowForm
from mtf_lib.core.ops.local import Gradient
from mtf_lib.core.subgraph import Tensors
from mtf_lib.core.variable import Use
from mtf_lib.core.variables import Constant

INT8_PRODUCT = "int8_product"


def _array_dims(graph: mtf.Graph, form: NarrowForm, part: str) -> list[mtf.Dimension]:
    """The dimensions of the array that holds a narrow weight's VALUES or SCALES.

    They are split as the weight's are. Tiles that the devices cannot share evenly are not split.
    """
    names = [name for name, _ in form.dims]
    sizes = form.array_shape(part)
    if form.format == "int4":
        axis = form.tile_axis
        is_even = sizes[axis] % graph.placement.ways(names[axis]) == 0
        names[axis : axis + 1] = names[axis] if is_even else "_tiles", f"_{part}_of_tile"
    elif part == SCALES:
        names = [f"_all_{name}" if name in form.inputs else name for name in names]
    return list(map(mtf.Dimension, names, sizes))


def declare_arrays(mesh: mtf.Mesh, name: str, form: NarrowForm, use: Use) -> Tensors:
    """Declares the variables that hold the narrow weight `name`: its values, and any scales."""
    arrays = []
    with mesh.graph.declaring(narrow=form, use=use):
        for part, array_name in form.array_names(name).items():
            dims = _array_dims(mesh.graph, form, part)
            dtype = tf.as_dtype(form.array_dtype(part))
            array = mtf.get_variable(
                mesh, array_name, dims, dtype, initializer=Constant(0), trainable=False
            )
            arrays.append(mtf.stop_gradient(array))
    return arrays


def materialized(x: tf.Tensor) -> tf.Tensor:
    """Gives `x`. This is the plain form of a kernel that makes a CPU store `x` before using it."""
    return x


def widen(form: NarrowForm, arrays: Tensors, dtype: tf.DType) -> mtf.Tensor:
    """The weight that a narrow `form`'s arrays, its values and any scales, stand for."""
    dims = arrays[0].shape.dims
    within_tile = form.tile_axis + 1
    if form.format == "int4":
        dims[within_tile] = mtf.Dimension("_tile", form.tile_size)

    def on_one_device(values: tf.Tensor, scales: tf.Tensor | None = None) -> tf.Tensor:
        """Unpacks and scales a device's slice. Scales have 1 where they apply to many values."""
        if form.format == "int4":
            halves = [values & 15, tf.bitwise.right_shift(values, tf.constant(4, tf.uint8))]
            values = tf.cast(tf.concat(halves, within_tile), tf.float32) - INT4_OFFSET
        if scales is not None:
            values = tf.cast(values, tf.float32) * tf.cast(scales, tf.float32)
        wide = tf.cast(values, dtype)
        return call_kernel(materialized, [wide], tf.TensorSpec.from_tensor(wide))

    wide = ops.on_slices(on_one_device, arrays, mtf.Shape(dims), dtype, name="widen")
    return mtf.reshape(wide, [mtf.Dimension(*dim) for dim in form.dims])


def int8_product(x: tf.Tensor, values: tf.Tensor, transposed: bool) -> tf.Tensor:
    """The float32 product of `x`, [rows, inputs], and int8 `values`. A kernel's plain form.

    `values` is [inputs, outputs], or if `transposed` [outputs, inputs].
    """
    return tf.matmul(tf.cast(x, tf.float32), tf.cast(values, tf.float32), transpose_b=transposed)


def multiply_by_int8(
    x: mtf.Tensor, arrays: Tensors, inputs: Sequence[mtf.Dimension], gradient: Gradient
) -> mtf.Tensor:
    """The product of `x` and an int8 weight, summed over `inputs`, without widening the weight.

    `arrays` are its values and scales, and `inputs` are its first dimensions or its last.
    `gradient` maps the result's gradient to those of `x` and of the two arrays.
    """
    weight_shape = arrays[0].shape
    transposed = weight_shape[0] not in inputs
    row_shape = x.shape - list(inputs)
    shape = row_shape + (weight_shape - list(inputs))
    placement = x.graph.placement
    row_count = math.prod(placement.slice_shape(row_shape))

    def on_one_device(part: tf.Tensor, values: tf.Tensor, scales: tf.Tensor) -> tf.Tensor:
        """Multiplies a device's slices as two matrices, and then scales each output."""
        rows = tf.reshape(ops.align(part, x.shape, row_shape + list(inputs)), [row_count, -1])
        width = rows.shape[1]
        values = tf.reshape(values, [-1, width] if transposed else [width, -1])
        scales = tf.reshape(scales, [-1])
        result = tf.TensorSpec([row_count, scales.shape[0]], tf.float32)
        y = call_kernel(int8_product, [rows, values], result, transposed=transposed) * scales
        return tf.reshape(tf.cast(y, x.dtype), placement.slice_shape(shape))

    return ops.on_slices(
        on_one_device, [x, *arrays], shape, x.dtype, name=INT8_PRODUCT, gradient=gradient
    )
