"""Products with a weight in int8 or FP8, for training.

Each operand is scaled so that its largest magnitude along the summed dimensions is the format's
largest value, and is then rounded. That magnitude is taken over whole dimensions, however they are
split. The forward product and the input's gradient are computed so. The weight's gradient is not,
since it sums over the batch, and its scales would change with the microbatches.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.kernels import call_kernel
from mtf_lib.core.products import equation_of
from mtf_lib.system.errors import UserError

EIGHT_BIT_PRODUCT = "eight_bit_product"
# A longer sum of products of int8 values could overflow int32.
MAX_SUMMED = 2**17
_EXPONENT_BITS = 0x7F800000


class Format(NamedTuple):
    """A type of 8 bits, by its name in `ml_dtypes`. The last two attributes describe a float."""

    name: str
    largest: float
    mantissa_bits: int = 0
    least_normal: float = 0.0


INT8 = Format("int8", 127)
E4M3 = Format("float8_e4m3fn", 448, mantissa_bits=3, least_normal=2.0**-6)
E5M2 = Format("float8_e5m2", 57344, mantissa_bits=2, least_normal=2.0**-14)
# For each value of `Update.products`: the format of weights and activations, and that of gradients.
FORMATS = {"int8": (INT8, INT8), "fp8": (E4M3, E5M2)}


def _rounded(x: tf.Tensor, form: Format) -> tf.Tensor:
    """The nearest values of `form`. Floats are held in bfloat16, as TensorFlow 2.15 has no FP8."""
    if form is INT8:
        return tf.cast(tf.round(x), tf.int8)
    power_of_two = tf.bitcast(tf.bitcast(x, tf.int32) & _EXPONENT_BITS, tf.float32)
    spacing = tf.maximum(power_of_two, form.least_normal) * 2.0**-form.mantissa_bits
    return tf.cast(tf.round(x / spacing) * spacing, tf.bfloat16)


def _quantized(x: mtf.Tensor, summed: mtf.Shape, form: Format) -> tuple[mtf.Tensor, mtf.Tensor]:
    """`x` in `form`, and the float32 scales that it must be multiplied by."""
    x = mtf.to_float(mtf.stop_gradient(x))
    peak = mtf.reduce_max(mtf.abs(x), output_shape=x.shape - summed)
    scale = mtf.maximum(peak, 1e-30) * (1 / form.largest)
    dtype = tf.int8 if form is INT8 else tf.bfloat16
    return ops.elementwise(lambda x, by: _rounded(x / by, form), x, scale, dtype=dtype), scale


def eight_bit_product(x: tf.Tensor, y: tf.Tensor, equation: str, formats: list[str]) -> tf.Tensor:
    """The einsum of values that `formats` hold, in int32 or float32. A kernel's plain form."""
    dtype = tf.int32 if INT8.name in formats else tf.float32
    return tf.einsum(equation, tf.cast(x, dtype), tf.cast(y, dtype))


def _multiply(
    x: mtf.Tensor, y: mtf.Tensor, shape: mtf.Shape, formats: Sequence[Format]
) -> mtf.Tensor:
    """The einsum of `x` and `y`, each rounded to its own of `formats`. It has no gradient."""
    summed = x.shape - shape
    if INT8 in formats and summed.size > MAX_SUMMED:
        raise UserError(
            f"Update.products = 'int8' sums at most {MAX_SUMMED:,} terms, and {summed} has more."
        )
    x_values, x_scale = _quantized(x, summed, formats[0])
    y_values, y_scale = _quantized(y, summed, formats[1])
    dtype = tf.int32 if INT8 in formats else tf.float32
    result = tf.TensorSpec(x.graph.placement.slice_shape(shape), dtype)
    equation = equation_of(x.shape, y.shape, shape)
    names = [form.name for form in formats]

    def local(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        return call_kernel(
            eight_bit_product, [left, right], result, equation=equation, formats=names
        )

    # The devices add their terms up before the scaling, and integers add up alike in any order.
    total = ops.on_slices(local, [x_values, y_values], shape, dtype, name=EIGHT_BIT_PRODUCT)
    return mtf.cast(mtf.to_float(total) * x_scale * y_scale, x.dtype)


def product(x: mtf.Tensor, weights: mtf.Tensor, shape: mtf.Shape, setting: str) -> mtf.Tensor:
    """The einsum of `x` and `weights` in 'int8' or 'fp8'. Gradients pass the rounding unchanged."""
    of_values, of_gradients = FORMATS[setting]

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        dx = _multiply(dy, weights, x.shape, [of_gradients, of_values])
        return [dx, mtf.einsum([x, dy], weights.shape)]

    y = _multiply(x, weights, shape, [of_values, of_values])
    return ops.GivenGradient(y, [x, weights], gradient).outputs[0]
