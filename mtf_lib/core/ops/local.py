"""Operations that each device does on its own slices."""

from collections.abc import Callable, Sequence
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf

# Maps the gradient of the output to those of the inputs.
Gradient = Callable[[mtf.Tensor], Sequence[mtf.Tensor | None]]

# The name of each of a convolution's three products, by which a planner knows them.
CONVOLUTION = "convolution_product"
# Begins the name of each dimension that a window slides along. A planner counts a convolution's
# work by its other dimensions.
WINDOW_INPUT = "_read_"


class LocalOperation(mtf.Operation):
    """The operation behind `on_slices`, which describes its arguments.

    Attributes:
        kind: Its name without scope or number, by which a planner knows what it costs.
        is_product: Whether it is as costly as a matrix product. Its name says so by its ending.
    """

    def __init__(
        self,
        fn: Callable[..., tf.Tensor],
        inputs: Sequence[mtf.Tensor],
        shape: mtf.Shape,
        dtype: tf.DType,
        whole: Sequence[mtf.Dimension],
        gradient: Gradient | None,
        name: str,
    ) -> None:
        """An operation that applies `fn` to each device's slices of `inputs`.

        `shape` and `dtype` are those of the whole result. The dimensions in `whole` may not be
        split, and `gradient` maps the result's gradient to those of the inputs.
        """
        super().__init__(list(inputs), name=name)
        self._fn = fn
        self._gradient = gradient
        self.kind = name
        self.is_product = name.endswith("product")
        self._outputs = [mtf.Tensor(self, shape, dtype)]
        self._unsplittable_dims = frozenset(dim.name for dim in whole)

    @property
    def has_gradient(self) -> bool:
        return self._gradient is not None

    def gradient(self, grad_ys: list[mtf.Tensor]) -> Sequence[mtf.Tensor | None]:
        assert self._gradient is not None
        return self._gradient(grad_ys[0])

    def lower(self, lowering: mtf.Lowering) -> None:
        """Applies `fn` to each device's slices, and all-reduces over split dimensions it drops."""
        inputs = [lowering.tensors[x] for x in self.inputs]
        result = lowering.mesh_impl(self).slicewise(self._fn, *inputs)
        lower_as_sum(lowering, self.outputs[0], result, _broadcast_shape(self.inputs))


def lower_as_sum(
    lowering: mtf.Lowering, output: mtf.Tensor, slices: Any, input_dims: mtf.Shape
) -> None:
    """Registers the per-device results `slices` as the value of `output`, summed where needed.

    If `output` lacks a split dimension of `input_dims`, each device has only a partial sum. The
    all-reduce over those devices is deferred until something reads the value.
    """
    mesh_impl = lowering.mesh_impl(output)
    summed_dims = input_dims - output.shape
    axes = [axis for axis in mesh_impl.tensor_layout(summed_dims) if axis is not None]
    total = mtf.LazyAllreduceSum(mesh_impl, slices, axes) if axes else slices
    lowering.set_tensor_lowering(output, total)


def _broadcast_shape(tensors: Sequence[mtf.Tensor]) -> mtf.Shape:
    """All the dimensions of some tensors, in the order of the one that has the most."""
    widest_first = sorted(tensors, key=lambda x: -x.shape.ndims)
    return mtf.Shape(list(dict.fromkeys(dim for x in widest_first for dim in x.shape)))


def on_slices(
    fn: Callable[..., tf.Tensor],
    inputs: Sequence[mtf.Tensor],
    shape: mtf.Shape,
    dtype: tf.DType,
    *,
    name: str,
    whole: Sequence[mtf.Dimension] = (),
    gradient: Gradient | None = None,
) -> mtf.Tensor:
    """Applies the TensorFlow function `fn` to each device's slices of `inputs`.

    `shape` and `dtype` describe the whole result. Where a split dimension of an input is missing
    from `shape`, the devices' results are added. A layout may not split the dimensions in `whole`.
    `gradient(dy)` returns a gradient or None for each input; without it, none flows back.
    """
    return LocalOperation(fn, inputs, shape, dtype, whole, gradient, name).outputs[0]


def align(part: tf.Tensor, shape: mtf.Shape, target: mtf.Shape) -> tf.Tensor:
    """Transposes `part` and adds axes of size 1, so that it broadcasts against a slice of `target`.

    `part` is one device's slice of a tensor of `shape`, whose dimensions are all in `target`.
    """
    if shape == target or not shape.dims:
        return part
    order = [shape.dims.index(dim) for dim in target if dim in shape.dims]
    sizes = dict(zip(shape, part.shape, strict=True))
    if order != sorted(order):
        part = tf.transpose(part, order)
    return tf.reshape(part, [sizes.get(dim, 1) for dim in target])


def elementwise(
    fn: Callable[..., tf.Tensor],
    *inputs: mtf.Tensor,
    dtype: tf.DType | None = None,
    gradient: Gradient | None = None,
    name: str = "elementwise",
) -> mtf.Tensor:
    """Applies a TensorFlow function to tensors that are broadcast by dimension name."""
    shape = _broadcast_shape(inputs)

    def local(*parts: tf.Tensor) -> tf.Tensor:
        aligned = [align(part, x.shape, shape) for part, x in zip(parts, inputs, strict=True)]
        return fn(*aligned)

    return on_slices(local, inputs, shape, dtype or inputs[0].dtype, name=name, gradient=gradient)


def select(condition: mtf.Tensor, x: mtf.Tensor, otherwise: mtf.Tensor | float) -> mtf.Tensor:
    """`x` where `condition` is true, and `otherwise` elsewhere.

    `mtf.where` multiplies, so an infinity on the side that is not chosen would give NaN.
    """
    is_number = not isinstance(otherwise, mtf.Tensor)
    other: Any = mtf.constant(x.mesh, otherwise, dtype=x.dtype) if is_number else otherwise

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        dx = mtf.reduce_sum(select(condition, dy, 0), output_shape=x.shape)
        if is_number:
            return [dx, None, None]
        d_other = select(mtf.logical_not(condition), dy, 0)
        return [dx, mtf.reduce_sum(d_other, output_shape=other.shape), None]

    return elementwise(
        lambda if_true, if_false, mask: tf.where(mask, if_true, if_false),
        x,
        other,
        condition,
        gradient=gradient if x.dtype.is_floating else None,
        name="select",
    )


def product(x: mtf.Tensor, y: mtf.Tensor, shape: mtf.Shape) -> mtf.Tensor:
    """`mtf.einsum([x, y], shape)`, but also fast if `y` has all the dimensions of `x`."""
    if (x.shape - y.shape).dims:
        return mtf.einsum([x, y], shape)
    # A dimension that `y` lacks makes upstream choose a real matrix product.
    one = mtf.Dimension("_one", 1)
    return mtf.reshape(mtf.einsum([mtf.reshape(x, x.shape + one), y], shape + one), shape)


def largest_divisor(number: int, at_most: int) -> int:
    """The largest divisor of `number` that is not above `at_most`."""
    return next(n for n in range(min(number, at_most), 0, -1) if number % n == 0)


def loop(
    body: Callable[[list[mtf.Tensor]], tuple[mtf.Tensor, list[mtf.Tensor]]],
    go_on: mtf.Tensor,
    state: Sequence[mtf.Tensor],
) -> list[mtf.Tensor]:
    """Repeats `go_on, state = body(state)` on the devices while the scalar `go_on` is true."""

    def step(_: mtf.Tensor, *carried: mtf.Tensor) -> list[mtf.Tensor]:
        again, carried_on = body(list(carried))
        return [again, *carried_on]

    return mtf.while_loop(lambda again, *_: again, step, [go_on, *state])[1:]
