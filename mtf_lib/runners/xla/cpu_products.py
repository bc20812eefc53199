"""Matrix products in the forms for which XLA has fast kernels on a CPU.

Left to itself it copies whichever operand is out of order, however large, and it multiplies
bfloat16 as float32 unless both operands are in order and the result is float32. Barriers keep it
from folding our transposes and casts back into the product.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax

from mtf_lib.runners.xla.unfused import unfused

AxisNumbers = Sequence[int]

# Each pass that reads a transposed result transposes it again. An optimizer makes this many.
_READS_OF_A_RESULT = 6
_FEW_ROWS = 32
# Numbers of elements. A transpose of the second size is far beyond the caches, and very slow.
_LEAST_UNFUSED = 2**17
_TOO_LARGE_TO_TRANSPOSE = 2**23


@functools.cache
def multiplies_bfloat16() -> bool:
    """Whether this CPU has instructions for bfloat16. Without them, float32 is faster."""
    description = Path("/proc/cpuinfo")
    return description.exists() and "bf16" in description.read_text()


def _transpose_cost(shape: Sequence[int], order: AxisNumbers) -> int:
    """How many elements a transpose copies: all, or none if it only moves axes of size 1."""
    long_axes = [axis for axis in order if shape[axis] > 1]
    return 0 if long_axes == sorted(long_axes) else math.prod(shape)


def _transpose(x: jax.Array, order: AxisNumbers) -> jax.Array:
    """Transposes `x` in a way that the compiler cannot merge into a product."""
    if not _transpose_cost(x.shape, order):
        return x.reshape([x.shape[axis] for axis in order])
    if x.size >= _LEAST_UNFUSED and order[-1] != x.ndim - 1:
        # Fused with it, whatever computes `x` would go against the grain, an element at a time.
        flat = unfused(lambda flat: flat.reshape(x.shape).transpose(order).ravel(), x.ravel())
        return flat.reshape([x.shape[axis] for axis in order])
    y = lax.optimization_barrier(x).transpose(order)
    # Unless it is flattened, it is first taken for a mere change of layout.
    return lax.optimization_barrier(y.ravel()).reshape(y.shape)


@dataclass(frozen=True)
class _Operand:
    """One side of a product, with its batch axes and the axes that the product sums over."""

    value: jax.Array
    batch: AxisNumbers
    summed: AxisNumbers

    @property
    def free(self) -> AxisNumbers:
        """The axes that go into the result from this operand alone."""
        return [axis for axis in range(self.value.ndim) if axis not in (*self.batch, *self.summed)]

    def sizes(self, axes: AxisNumbers) -> list[int]:
        return [self.value.shape[axis] for axis in axes]

    def _matrix_axes(self, summed_last: bool) -> list[AxisNumbers]:
        """The operand's axes in the groups that merge into the dimensions of a batched matrix.

        The axes that the product sums over come last if `summed_last`, and otherwise before the
        free ones.
        """
        matrix = [self.free, self.summed] if summed_last else [self.summed, self.free]
        return [self.batch, *matrix] if self.batch else matrix

    def _order(self, summed_last: bool) -> AxisNumbers:
        """The permutation of axes that arranges the operand as a batch of matrices.

        `summed_last` puts the axes that the product sums over at the end.
        """
        return [axis for axes in self._matrix_axes(summed_last) for axis in axes]

    def cost(self, summed_last: bool) -> int:
        """How many elements are copied to arrange the operand as a batch of matrices.

        `summed_last` puts the axes that the product sums over at the end.
        """
        return _transpose_cost(self.value.shape, self._order(summed_last))

    def as_matrices(self, summed_last: bool) -> jax.Array:
        """The operand as [free, summed] or [summed, free], after a batch dimension if any.

        `summed` merges the axes that the product sums over, and `free` those that it keeps.
        """
        shape = [math.prod(self.sizes(axes)) for axes in self._matrix_axes(summed_last)]
        return _transpose(self.value, self._order(summed_last)).reshape(shape)


@dataclass(frozen=True)
class _ProductPlan:
    """One way to compute a product: `left` times `right`, and then a transpose to `order`."""

    left: _Operand
    right: _Operand
    order: AxisNumbers

    @property
    def _result_shape(self) -> list[int]:
        """The shape before the last transpose: the batch, the left's free axes, the right's."""
        return self.left.sizes([*self.left.batch, *self.left.free]) + self.right.sizes(
            self.right.free
        )

    @property
    def _right_summed_last(self) -> bool:
        """Whether it saves a copy to keep the right matrix's summed axis last. Only float32 can."""
        is_float32 = self.right.value.dtype == jnp.float32
        return is_float32 and self.right.cost(summed_last=True) < self.right.cost(summed_last=False)

    @property
    def _rows(self) -> int:
        """The number of rows of the left matrix."""
        return math.prod(self.left.sizes(self.left.free))

    @property
    def cost(self) -> int:
        """About how many elements are copied to arrange the operands and the result."""
        cost = self.left.cost(summed_last=True) + self.right.cost(self._right_summed_last)
        if self._rows <= _FEW_ROWS:
            # The right one is packed into panels, which costs little only if many rows share them.
            cost += self.right.value.size // 2
        return cost + _READS_OF_A_RESULT * _transpose_cost(self._result_shape, self.order)

    def compute(self) -> jax.Array:
        """Multiplies the two operands as matrices, in float32, and transposes to `order`."""
        right_summed_last = self._right_summed_last
        # With a left matrix of [summed, free], XLA picks a kernel that is quicker for few rows.
        suits_few_rows_kernel = (
            1 < self._rows <= _FEW_ROWS and not self.left.batch and not right_summed_last
        )
        # That kernel is also a little slower for many rows, but not as slow as a huge transpose.
        saves_huge_transpose = (
            self.left.cost(summed_last=True) >= _TOO_LARGE_TO_TRANSPOSE
            and self.left.cost(summed_last=False) == 0
            and self.left.value.dtype == jnp.float32
            and not self.left.batch
        )
        left_summed_last = not (suits_few_rows_kernel or saves_huge_transpose)
        left = self.left.as_matrices(left_summed_last)
        right = self.right.as_matrices(right_summed_last)
        left_summed = left.ndim - 1 if left_summed_last else left.ndim - 2
        right_summed = right.ndim - 1 if right_summed_last else right.ndim - 2
        batch = [0] if self.left.batch else []
        dimension_numbers = ([left_summed], [right_summed]), (batch, batch)
        dtype = jnp.int32 if left.dtype == jnp.int8 else jnp.float32
        y = lax.dot_general(left, right, dimension_numbers, preferred_element_type=dtype)
        y = lax.optimization_barrier(y)
        return _transpose(y.reshape(self._result_shape), self.order)


def _swap_operands(plan: _ProductPlan) -> _ProductPlan:
    """The plan that gives the same result from `right` times `left`.

    A plan is one way to compute a matrix product. The swapped one may need fewer transposes.
    """
    batch_end = len(plan.left.batch)
    left_end = batch_end + len(plan.left.free)
    rank = left_end + len(plan.right.free)
    # The swapped product's axes, by the numbers that they have in the original.
    swapped_axes = [*range(batch_end), *range(left_end, rank), *range(batch_end, left_end)]
    return _ProductPlan(plan.right, plan.left, [swapped_axes.index(axis) for axis in plan.order])


def product(
    left: jax.Array,
    right: jax.Array,
    summed: tuple[AxisNumbers, AxisNumbers],
    batch: tuple[AxisNumbers, AxisNumbers],
    order: AxisNumbers | None = None,
) -> jax.Array:
    """`lax.dot_general` with a float32 result, or for int8 an int32 one, transposed to `order`.

    `summed` and `batch` each hold axes of `left`, and the matching axes of `right`.
    """
    if left.dtype != jnp.int8 and not multiplies_bfloat16():
        left = left.astype(jnp.float32)
        right = right.astype(jnp.float32)
    left_summed, right_summed = summed
    left_batch, right_batch = batch
    left_operand = _Operand(left, left_batch, left_summed)
    right_operand = _Operand(right, right_batch, right_summed)
    if order is None:
        order = range(len(left_batch) + len(left_operand.free) + len(right_operand.free))
    as_given = _ProductPlan(left_operand, right_operand, order)
    cheapest = min(as_given, _swap_operands(as_given), key=lambda plan: plan.cost)
    return cheapest.compute()
