"""Giving a value its gradient, and putting off the sums over devices that gradients wait for."""

from collections.abc import Callable, Sequence

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.ops.local import Gradient, align


def with_gradient(
    value: mtf.Tensor, x: mtf.Tensor, gradient: Callable[[mtf.Tensor], mtf.Tensor]
) -> mtf.Tensor:
    """`value`, whose only gradient is `gradient`, with respect to `x`."""
    return GivenGradient(value, [x], lambda dy: [gradient(dy)]).outputs[0]


class GivenGradient(mtf.Operation):
    def __init__(
        self, value: mtf.Tensor, sources: Sequence[mtf.Tensor], gradient: Gradient
    ) -> None:
        super().__init__([value, *sources], name="with_gradient")
        self._gradient = gradient
        self._outputs = [mtf.Tensor(self, value.shape, value.dtype)]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        return [None, *self._gradient(grad_ys[0])]

    def lower(self, lowering: mtf.Lowering) -> None:
        lowering.set_tensor_lowering(self.outputs[0], lowering.tensors[self.inputs[0]])


def cast_before_summing(x: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
    """Like `mtf.cast`, but a sum over devices that `x` is waiting for goes on waiting."""
    return BeforeSumming(lambda part: tf.cast(part, dtype), [x], x.shape, dtype).outputs[0]


def scaled_before_summing(x: mtf.Tensor, factor: mtf.Tensor, like: mtf.Tensor) -> mtf.Tensor:
    """Likewise `x` times a scalar, with the type and the order of dimensions of `like`."""

    def scaled(part: tf.Tensor, scalar: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.cast(align(part, x.shape, like.shape), scalar.dtype) * scalar, like.dtype)

    return BeforeSumming(scaled, [x, factor], like.shape, like.dtype).outputs[0]


class BeforeSumming(mtf.Operation):
    """`fn` must be linear in the first input."""

    def __init__(
        self,
        fn: Callable[..., tf.Tensor],
        inputs: list[mtf.Tensor],
        shape: mtf.Shape,
        dtype: tf.DType,
    ) -> None:
        super().__init__(inputs, name="before_summing")
        self._fn, self._outputs = fn, [mtf.Tensor(self, shape, dtype)]

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh_impl, (x, *rest) = lowering.mesh_impl(self), map(lowering.tensors.get, self.inputs)
        if mesh_impl.is_pending(x):
            parts = mesh_impl.slicewise(self._fn, x.laid_out_input, *rest)
            y = mtf.LazyAllreduceSum(mesh_impl, parts, x.mesh_axes)
        else:
            y = mesh_impl.slicewise(self._fn, x, *rest)
        lowering.set_tensor_lowering(self.outputs[0], y)
