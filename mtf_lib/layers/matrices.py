"""A matrix of weights as a layer uses it: in floats, narrow, or either with an adapter."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import eight_bit, narrow_ops, ops, products
from mtf_lib.core.narrow_form import NarrowForm
from mtf_lib.core.subgraph import Call, ProductCall, Subgraph, Tensors

# Takes rows and a matrix for each expert, and multiplies each row by that of its own expert.
Multiply = Callable[[mtf.Tensor, mtf.Tensor], mtf.Tensor]

# With at most this many rows on a device, reading an int8 weight costs more than the arithmetic.
_FEW_ROWS = 32


@dataclass(frozen=True)
class Matrix(ABC):
    """The weights of a linear map, or an embedding table.

    Attributes:
        inputs: Those of its dimensions that a product sums over.
    """

    shape: mtf.Shape
    inputs: Sequence[mtf.Dimension]

    @abstractmethod
    def apply(self, x: mtf.Tensor, multiply: Multiply | None = None) -> mtf.Tensor:
        """The product of `x` and this matrix.

        Experts, with a matrix each, say how to `multiply`.
        """

    def logits(self, x: mtf.Tensor) -> mtf.Tensor:
        """The product of `x` and this matrix in float32, whatever their own type."""
        if x.dtype == tf.float32:
            return self.apply(x)
        shape = self._product_shape(x)
        return self.apply(x, lambda x, weights: products.wide_product(x, weights, shape))

    def _product_shape(self, x: mtf.Tensor) -> mtf.Shape:
        """The shape of the product with `x`. A shared dimension, such as `experts`, stays."""
        return x.shape - list(self.inputs) + (self.shape - x.shape)

    @abstractmethod
    def as_tensor(self, after: mtf.Tensor) -> mtf.Tensor:
        """The whole matrix in floats, for a use other than `apply`.

        If it has to be computed, that waits for the activations `after`, so that it is held
        briefly.
        """

    def rows(self, ids: mtf.Tensor) -> mtf.Tensor:
        """For a table of [rows, features], the row of each of `ids`, as [..., features]."""
        return ops.take(self.as_tensor(after=ids), ids)

    @property
    def trained(self) -> mtf.Tensor | None:
        """The tensor to which a table's gradient goes, or None if it gets no gradient."""
        return None


@dataclass(frozen=True)
class FloatMatrix(Matrix):
    """A matrix that is held in float32. Its `value` is in the type of the activations.

    Attributes:
        eight_bits: The format of its products, 'int8' or 'fp8', if they are rounded.
    """

    value: mtf.Tensor
    eight_bits: str | None = None

    def apply(self, x: mtf.Tensor, multiply: Multiply | None = None) -> mtf.Tensor:
        """The product of `x` and this matrix.

        Experts, with a matrix each, say how to `multiply`.
        """
        if multiply:
            return multiply(x, self.value)
        if self.eight_bits:
            return eight_bit.product(x, self.value, self._product_shape(x), self.eight_bits)
        return products.product(x, self.value, self._product_shape(x))

    def as_tensor(self, after: mtf.Tensor) -> mtf.Tensor:
        """The matrix itself. Nothing is computed, so nothing waits for the activations `after`."""
        return self.value

    @property
    def trained(self) -> mtf.Tensor | None:
        """The tensor to which its gradient goes, unless that has been stopped, as under LoRA."""
        return None if isinstance(self.value.operation, mtf.StopGradient) else self.value


@dataclass(frozen=True)
class NarrowMatrix(Matrix):
    """A matrix that is held in a narrow `form`, as `arrays`: its values, and any scales.

    It is widened to `dtype` just before each product, and again for the gradient, so that the wide
    copies of all the layers are never held together.
    """

    form: NarrowForm
    arrays: Tensors
    dtype: tf.DType

    def apply(self, x: mtf.Tensor, multiply: Multiply | None = None) -> mtf.Tensor:
        """The product of `x` and this matrix.

        Experts, with a matrix each, say how to `multiply`.
        """
        if multiply is None and self._suits_int8_kernel(x):
            wide = products.sums_widely(x, mtf.Shape(list(self.inputs)))
            return mtf.cast(self.logits(x), x.dtype) if wide else self._apply_to_few_rows(x)

        def product(x: mtf.Tensor, *arrays: mtf.Tensor) -> Tensors:
            wide = narrow_ops.widen(self.form, arrays, self.dtype)
            return [FloatMatrix(self.shape, self.inputs, wide).apply(x, multiply)]

        arguments = [x, *self.arrays]
        return ProductCall(Subgraph.trace(product, *arguments), arguments, after=x).outputs[0]

    def logits(self, x: mtf.Tensor) -> mtf.Tensor:
        """The product of `x` and this matrix in float32, whatever their own type."""
        if self._suits_int8_kernel(x):
            return self._apply_to_few_rows(mtf.to_float(x))
        return super().logits(x)

    def _suits_int8_kernel(self, x: mtf.Tensor) -> bool:
        """Whether this is one int8 matrix, and `x` has few rows on a device."""
        row_shape = x.shape - list(self.inputs)
        rows = math.prod(x.graph.placement.slice_shape(row_shape))
        is_single = set(row_shape).isdisjoint(self.shape)
        return self.form.format == "int8" and rows <= _FEW_ROWS and is_single

    def _apply_to_few_rows(self, x: mtf.Tensor) -> mtf.Tensor:
        """The product of `x` and an int8 matrix, which only a gradient would have to widen."""

        def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
            wide = mtf.cast(self.as_tensor(after=dy), dy.dtype)
            return [mtf.einsum([dy, wide], x.shape), None, None]

        return narrow_ops.multiply_by_int8(x, self.arrays, self.inputs, gradient)

    def as_tensor(self, after: mtf.Tensor) -> mtf.Tensor:
        """The matrix widened to floats, which waits for the activations `after`."""

        def widen(_after: mtf.Tensor, *arrays: mtf.Tensor) -> Tensors:
            return [narrow_ops.widen(self.form, arrays, self.dtype)]

        arguments = [after, *self.arrays]
        return Call(Subgraph.trace(widen, *arguments), arguments, after=after).outputs[0]

    def rows(self, ids: mtf.Tensor) -> mtf.Tensor:
        """For a table of [rows, features], the row of each of `ids`. Only those are widened."""
        values, *scales = [ops.take(array, ids, tf.float32) for array in self.arrays]
        if scales:
            values *= mtf.reshape(scales[0], ids.shape)
        return mtf.cast(values, self.dtype)


@dataclass(frozen=True)
class AdaptedMatrix(Matrix):
    """LoRA's `base + scale * down . up`, where `down` and `up` meet in one short dimension."""

    base: Matrix
    down: FloatMatrix
    up: FloatMatrix
    scale: float

    def apply(self, x: mtf.Tensor, multiply: Multiply | None = None) -> mtf.Tensor:
        """The product of `x` and the base, plus the scaled product with the two thin matrices."""
        thin = self.down.apply(x, multiply) * self.scale
        # Keeping the sum takes half the memory of keeping both products.
        return ops.kept(self.base.apply(x, multiply) + self.up.apply(thin, multiply))

    def logits(self, x: mtf.Tensor) -> mtf.Tensor:
        """The product of `x` and this matrix in float32, whatever their own type."""
        return self.base.logits(x) + self.up.logits(self.down.apply(x) * self.scale)

    def as_tensor(self, after: mtf.Tensor) -> mtf.Tensor:
        """The base with the adapter merged in. A narrow base waits for the activations `after`."""
        change = mtf.einsum([self.down.value * self.scale, self.up.value], self.shape)
        return self.base.as_tensor(after) + change
