"""Products whose precision is the same on every device and under every layout."""

import string
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.kernels import call_kernel

# Keeps the sign, the exponent and 7 bits of a float32, which is all that bfloat16 holds.
_BFLOAT16_BITS = -(2**16)


@dataclass(frozen=True)
class Precision:
    """The precision that a step gives up for speed. `Update` describes the attributes."""

    fast_float32: bool = False
    bfloat16_sums: bool = False
    products: str | None = None


def equation_of(x: mtf.Shape, y: mtf.Shape, result: mtf.Shape) -> str:
    """The product of tensors of these shapes in einsum's notation, such as 'ab,bc->ac'."""
    letters = dict(zip(dict.fromkeys([*x, *y]), string.ascii_letters, strict=False))
    left, right, output = ("".join(letters[dim] for dim in shape) for shape in (x, y, result))
    return f"{left},{right}->{output}"


def bfloat16_terms(x: tf.Tensor) -> list[tf.Tensor]:
    """Float32 tensors that add up to `x`, largest first, and that bfloat16 holds exactly."""
    if x.dtype == tf.bfloat16:
        return [tf.cast(x, tf.float32)]
    terms = []
    for _ in range(3):
        terms.append(tf.bitcast(tf.bitcast(x, tf.int32) & _BFLOAT16_BITS, tf.float32))
        x -= terms[-1]
    return terms


def float32_product(x: tf.Tensor, y: tf.Tensor, equation: str) -> tf.Tensor:
    """A kernel's plain form: an einsum in float32, even on a device that rounds its operands."""
    pairs = [
        (left, right)
        for i, left in enumerate(bfloat16_terms(x))
        for j, right in enumerate(bfloat16_terms(y))
        if i + j < 3  # The others are below float32's last bit.
    ]
    return tf.add_n([tf.einsum(equation, left, right) for left, right in reversed(pairs)])


def _in_float32(x: mtf.Tensor, y: mtf.Tensor, shape: mtf.Shape) -> mtf.Tensor:
    """The einsum of two tensors of one type, with nothing rounded to less than float32."""
    equation = equation_of(x.shape, y.shape, shape)
    result = tf.TensorSpec(x.graph.placement.slice_shape(shape), tf.float32)

    def local(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        return call_kernel(float32_product, [left, right], result, equation=equation)

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        multiply = _in_float32 if x.dtype == tf.float32 else ops.product
        dy = mtf.cast(dy, x.dtype)
        return [multiply(dy, y, x.shape), multiply(x, dy, y.shape)]

    return ops.on_slices(
        local, [x, y], shape, tf.float32, name="float32_product", gradient=gradient
    )


def wide_product(x: mtf.Tensor, y: mtf.Tensor, shape: mtf.Shape) -> mtf.Tensor:
    """The einsum of `x` and `y` as float32, even if they are bfloat16. Logits are made by this."""
    return ops.product(x, y, shape) if x.dtype == tf.float32 else _in_float32(x, y, shape)


def sums_widely(x: mtf.Tensor, summed: mtf.Shape) -> bool:
    """Whether a product of `x` over `summed` must give each device's term in float32.

    One device rounds such a sum to bfloat16 once. Several would each round their term first.
    """
    graph = x.graph
    is_split = any(graph.placement.axes(dim.name) for dim in summed)
    return is_split and x.dtype == tf.bfloat16 and not graph.precision.bfloat16_sums


def product(x: mtf.Tensor, y: mtf.Tensor, shape: mtf.Shape) -> mtf.Tensor:
    """The einsum of `x` and `y` in their own type. Within a router, it is never made faster."""
    graph = x.graph
    must_stay_precise = graph.precision.fast_float32 and graph.has_trait("stays_precise")
    if sums_widely(x, x.shape - shape) or (must_stay_precise and x.dtype == tf.float32):
        return mtf.cast(_in_float32(x, y, shape), x.dtype)
    return mtf.einsum([x, y], shape)
