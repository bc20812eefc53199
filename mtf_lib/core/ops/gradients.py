"""Giving a value its gradient, and putting off the sums over devices that gradients wait for."""

from collections.abc import Callable, Sequence

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.ops.local import Gradient, align


def with_gradient(
    value: mtf.Tensor, x: mtf.Tensor, gradient: Callable[[mtf.Tensor], mtf.Tensor]
) -> mtf.Tensor:
    """Gives `value` unchanged. Its gradient `dy` goes only to `x`, as `gradient(dy)`."""
    return GivenGradient(value, [x], lambda dy: [gradient(dy)]).outputs[0]


def kept(x: mtf.Tensor) -> mtf.Tensor:
    """Gives `x` unchanged. Where a backward pass keeps the results of products, it keeps this."""
    operation = GivenGradient(x, [x], lambda dy: [dy])
    operation.is_kept = True
    return operation.outputs[0]


class GivenGradient(mtf.Operation):
    """Gives out `value` unchanged, and sends its gradient to `sources` by a given function."""

    is_kept = False

    def __init__(
        self, value: mtf.Tensor, sources: Sequence[mtf.Tensor], gradient: Gradient
    ) -> None:
        """An identity on `value`, whose `gradient(dy)` gives a gradient for each of `sources`."""
        super().__init__([value, *sources], name="with_gradient")
        self._gradient = gradient
        self._outputs = [mtf.Tensor(self, value.shape, value.dtype)]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        """None for the value itself, and then what the given function sends to the sources."""
        return [None, *self._gradient(grad_ys[0])]

    def lower(self, lowering: mtf.Lowering) -> None:
        """Lowers to an identity: the output reuses the per-device tensors of the first input."""
        lowering.set_tensor_lowering(self.outputs[0], lowering.tensors[self.inputs[0]])


def cast_before_summing(x: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
    """Like `mtf.cast`, but per-device partial sums are cast without forcing their all-reduce."""
    return _CastBeforeSumming(lambda part: tf.cast(part, dtype), [x], x.shape, dtype).outputs[0]


def scaled_before_summing(x: mtf.Tensor, factor: mtf.Tensor, like: mtf.Tensor) -> mtf.Tensor:
    """Multiplies `x` by the scalar `factor`, without forcing a pending all-reduce of `x`.

    The result has the type and the order of dimensions of `like`.
    """

    def scale(part: tf.Tensor, scalar: tf.Tensor) -> tf.Tensor:
        aligned = tf.cast(align(part, x.shape, like.shape), scalar.dtype)
        return tf.cast(aligned * scalar, like.dtype)

    return BeforeSumming(scale, [x, factor], like.shape, like.dtype).outputs[0]


class BeforeSumming(mtf.Operation):
    """Applies `fn` to each device's term of a pending sum, its first input, and leaves it pending.

    That is right only if `fn` is linear in that input.
    """

    def __init__(
        self,
        fn: Callable[..., tf.Tensor],
        inputs: list[mtf.Tensor],
        shape: mtf.Shape,
        dtype: tf.DType,
    ) -> None:
        """An operation that applies `fn` to each device's slices, before any pending all-reduce.

        `fn` must be linear in the first input, which may hold partial sums. `shape` and `dtype` are
        those of the whole result.
        """
        super().__init__(inputs, name="before_summing")
        self._fn = fn
        self._outputs = [mtf.Tensor(self, shape, dtype)]

    def lower(self, lowering: mtf.Lowering) -> None:
        """Applies `fn` on each device; an all-reduce that input 0 awaits moves to the result."""
        mesh_impl = lowering.mesh_impl(self)
        x, *others = [lowering.tensors[tensor] for tensor in self.inputs]
        if mesh_impl.is_pending(x):
            terms = mesh_impl.slicewise(self._fn, x.laid_out_input, *others)
            y = mtf.LazyAllreduceSum(mesh_impl, terms, x.mesh_axes)
        else:
            y = mesh_impl.slicewise(self._fn, x, *others)
        lowering.set_tensor_lowering(self.outputs[0], y)


class _CastBeforeSumming(BeforeSumming):
    """A cast before summing. It has a gradient, since a scan's own may be differentiated again."""

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor]:
        """The output's gradient, cast back to the input's type."""
        return [cast_before_summing(grad_ys[0], self.inputs[0].dtype)]
