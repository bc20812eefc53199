"""A convolution without padding on each device's slices, and its gradients of any order.

A convolution ties three tensors together: its input, its kernel and its output. From any two, or
their gradients, one product gives the third. So each product's gradients are the other two, and
a transposed convolution is the product that gives the input.
"""

import enum
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf, under_xla
from mtf_lib.core import ops
from mtf_lib.core.dimensions import in_order
from mtf_lib.core.layout import Placement

_MOST_TAPS_AS_PRODUCTS = 5


class Operand(enum.Enum):
    """One of the three tensors of a convolution."""

    INPUT = "input"
    KERNEL = "kernel"
    OUTPUT = "output"


@dataclass(frozen=True, kw_only=True)
class _LocalConvolution:
    """The sizes of a convolution on one device, and its three products in TensorFlow.

    The input is [batch, *input_sizes, groups * group_inputs], the kernel [*window, group_inputs,
    groups * group_outputs], and the output [batch, *output_sizes, groups * group_outputs].
    """

    batch: int
    input_sizes: Sequence[int]
    output_sizes: Sequence[int]
    window: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    groups: int
    group_inputs: int
    group_outputs: int

    def product(self, wanted: Operand, given: Mapping[Operand, tf.Tensor]) -> tf.Tensor:
        """Computes a convolution's output, or the gradient of its input or kernel, on one device.

        `wanted` says which, and `given` holds the other two operands; a given OUTPUT is the
        output's gradient. They are reshaped here, so only the order of their elements matters.
        """
        is_depthwise = self.groups > 1 and self.group_inputs == 1
        # TensorFlow mixes up the last two of three dilations when it works out a result's shape.
        has_uneven_dilations = len(self.dilations) == 3 and self.dilations[1] != self.dilations[2]
        # Outside XLA, TensorFlow's CPU kernels lack most mixtures of groups, dilation and stride.
        # A depthwise convolution has no matrix product in it, and its taps fuse into one pass.
        # On a CPU, a few matrix products are several times as fast as a convolution of one row.
        is_short = len(self.window) == 1 and self.window[0] <= _MOST_TAPS_AS_PRODUCTS
        is_short = is_short and all(x.dtype == tf.float32 for x in given.values())
        if under_xla() and not (is_depthwise or has_uneven_dilations or is_short):
            return self._by_tensorflow(wanted, given)
        return self._tap_by_tap(wanted, given)

    def _by_tensorflow(self, wanted: Operand, given: Mapping[Operand, tf.Tensor]) -> tf.Tensor:
        """Computes a convolution, or its input or kernel gradient, with TensorFlow's own ops.

        `wanted` names the result, and `given` holds the other two operands; a given OUTPUT is the
        output's gradient. A 1-D convolution runs as a 2-D one with a single row.
        """
        one_row = [1] if len(self.window) == 1 else []
        input_channels = self.groups * self.group_inputs
        output_channels = self.groups * self.group_outputs
        shapes = {
            Operand.INPUT: [self.batch, *one_row, *self.input_sizes, input_channels],
            Operand.KERNEL: [*one_row, *self.window, self.group_inputs, output_channels],
            Operand.OUTPUT: [self.batch, *one_row, *self.output_sizes, output_channels],
        }
        tensors = {operand: tf.reshape(x, shapes[operand]) for operand, x in given.items()}
        x = tensors.get(Operand.INPUT)
        kernel = tensors.get(Operand.KERNEL)
        y = tensors.get(Operand.OUTPUT)
        options = {
            "strides": [1, *one_row, *self.strides, 1],
            "dilations": [1, *one_row, *self.dilations, 1],
            "padding": "VALID",
        }
        raw = tf.raw_ops
        is_3d = len(self.window) == 3
        if wanted is Operand.OUTPUT:
            forward = raw.Conv3D if is_3d else raw.Conv2D
            return forward(input=x, filter=kernel, **options)
        if wanted is Operand.INPUT:
            to_input = raw.Conv3DBackpropInputV2 if is_3d else raw.Conv2DBackpropInput
            return to_input(input_sizes=shapes[wanted], filter=kernel, out_backprop=y, **options)
        to_kernel = raw.Conv3DBackpropFilterV2 if is_3d else raw.Conv2DBackpropFilter
        return to_kernel(input=x, filter_sizes=shapes[wanted], out_backprop=y, **options)

    def _tap_by_tap(self, wanted: Operand, given: Mapping[Operand, tf.Tensor]) -> tf.Tensor:
        """Computes a convolution, or its input or kernel gradient, one kernel position at a time.

        Each position (tap) is one matrix product. `wanted` names the result, and `given` holds the
        other two operands; a given OUTPUT is the output's gradient. The caller reshapes the result.
        """
        shapes = {
            Operand.INPUT: [self.batch, *self.input_sizes, self.groups, self.group_inputs],
            Operand.KERNEL: [-1, self.group_inputs, self.groups, self.group_outputs],
            Operand.OUTPUT: [self.batch, *self.output_sizes, self.groups, self.group_outputs],
        }
        (dtype,) = {x.dtype for x in given.values()}
        # A sum over many taps in 16 bits would lose more than a product does.
        sum_dtype = tf.float32 if dtype.size < tf.float32.size else dtype
        tensors = {
            operand: tf.cast(tf.reshape(x, shapes[operand]), sum_dtype)
            for operand, x in given.items()
        }
        terms = []
        for tap, offsets in enumerate(self._tap_offsets()):
            if wanted is Operand.OUTPUT:
                x = self._under_tap(tensors[Operand.INPUT], offsets)
                terms.append(self._to_output(x, tensors[Operand.KERNEL][tap]))
            elif wanted is Operand.INPUT:
                x = self._to_input(tensors[Operand.OUTPUT], tensors[Operand.KERNEL][tap])
                terms.append(self._spread_under_tap(x, offsets))
            else:
                x = self._under_tap(tensors[Operand.INPUT], offsets)
                terms.append(self._to_kernel(x, tensors[Operand.OUTPUT]))
        return tf.cast(tf.stack(terms) if wanted is Operand.KERNEL else tf.add_n(terms), dtype)

    def _tap_offsets(self) -> Iterator[tuple[int, ...]]:
        """Yields each kernel position's offsets in the dilated window, in row-major order."""
        along_each_axis = [
            range(0, size * dilation, dilation)
            for size, dilation in zip(self.window, self.dilations, strict=True)
        ]
        return itertools.product(*along_each_axis)

    def _under_tap(self, x: tf.Tensor, offsets: Sequence[int]) -> tf.Tensor:
        """The inputs that one kernel position (tap) multiplies, as [windows, groups, group_inputs].

        `x` is [batch, *input_sizes, groups, group_inputs], and `offsets` is the tap's position in
        the dilated window. There is one window for each example and output position.
        """
        ranges = [
            slice(offset, offset + (count - 1) * stride + 1, stride)
            for offset, count, stride in zip(offsets, self.output_sizes, self.strides, strict=True)
        ]
        every_row = slice(None)
        return tf.reshape(x[(every_row, *ranges)], [-1, self.groups, self.group_inputs])

    def _spread_under_tap(self, x: tf.Tensor, offsets: Sequence[int]) -> tf.Tensor:
        """Scatters one kernel position's input gradients to the input positions that it read.

        `x` is [windows, groups, group_inputs], and `offsets` is the position within the dilated
        window. Returns [batch, *input_sizes, channels], with zeros at all other positions.
        """
        x = tf.reshape(x, [self.batch, *self.output_sizes, -1])
        axes = zip(offsets, self.strides, self.input_sizes, strict=True)
        for axis, (offset, stride, size) in enumerate(axes, 1):
            x = _spread(x, axis, offset, stride, size)
        return x

    # In these three, n counts windows, g groups, i a group's inputs and o its outputs. With one
    # input to a group, nothing is summed over i, and elementwise operations are faster.

    def _to_output(self, x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """One kernel position's term of the convolution's output, [windows, groups, group_outputs].

        `x`, the inputs that it reads, is [windows, groups, group_inputs], and its `weights` are
        [group_inputs, groups, group_outputs].
        """
        if self.group_inputs == 1:
            return x * weights
        return tf.einsum("ngi,igo->ngo", x, weights)

    def _to_input(self, y: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """Backpropagates the output's gradient `y` through one kernel position's `weights`.

        `weights` is [group_inputs, groups, group_outputs]. Returns the gradient of the inputs that
        the position reads, [windows, groups, group_inputs], without the last axis if its size is 1.
        """
        y = tf.reshape(y, [-1, self.groups, self.group_outputs])
        if self.group_inputs == 1:
            return tf.reduce_sum(y * weights, -1)
        return tf.einsum("ngo,igo->ngi", y, weights)

    def _to_kernel(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """The gradient of one kernel position's weights, summed over all windows.

        `x` holds the inputs that the position reads, [windows, groups, group_inputs], and `y` is
        the output's gradient. Returns [group_inputs, groups, group_outputs], without the first axis
        if its size is 1.
        """
        y = tf.reshape(y, [-1, self.groups, self.group_outputs])
        if self.group_inputs == 1:
            return tf.reduce_sum(x * y, 0)
        return tf.einsum("ngi,ngo->igo", x, y)


def _spread(x: tf.Tensor, axis: int, offset: int, stride: int, size: int) -> tf.Tensor:
    """Lengthens an axis to `size`: entry i goes to `offset + i * stride`, with zeros between."""
    shape = x.shape.as_list()
    count = shape[axis]
    outer = math.prod(shape[:axis])
    x = tf.reshape(x, [outer, count, 1, -1])
    x = tf.pad(x, [[0, 0], [0, 0], [0, stride - 1], [0, 0]])
    length = (count - 1) * stride + 1
    x = tf.reshape(x, [outer, count * stride, -1])[:, :length]
    x = tf.pad(x, [[0, 0], [offset, size - offset - length], [0, 0]])
    shape[axis] = size
    return tf.reshape(x, shape)


@dataclass(frozen=True, kw_only=True)
class ConvolutionProduct:
    """The dimensions of a convolution's three tensors, and the products between them.

    Attributes:
        batch_dims: Those along which each entry is convolved by itself.
        input_dims: The input's spatial dimensions. None may be split.
        output_dims: The output's, likewise.
        window_dims: The kernel's, likewise.
        group_dims: The dimension that counts the groups of channels, or none for a single group.
        group_inputs: The input channels of one group.
        group_outputs: The output channels of one group.
    """

    batch_dims: Sequence[mtf.Dimension]
    input_dims: Sequence[mtf.Dimension]
    output_dims: Sequence[mtf.Dimension]
    window_dims: Sequence[mtf.Dimension]
    group_dims: Sequence[mtf.Dimension]
    group_inputs: mtf.Dimension
    group_outputs: mtf.Dimension
    strides: Sequence[int]
    dilations: Sequence[int]

    def shape(self, operand: Operand) -> mtf.Shape:
        """The shape of the convolution's input, kernel or output, as `operand` says."""
        if operand is Operand.INPUT:
            dims = [*self.batch_dims, *self.input_dims, *self.group_dims, self.group_inputs]
        elif operand is Operand.KERNEL:
            dims = [*self.window_dims, self.group_inputs, *self.group_dims, self.group_outputs]
        else:
            dims = [*self.batch_dims, *self.output_dims, *self.group_dims, self.group_outputs]
        return mtf.Shape(dims)

    def compute(self, wanted: Operand, given: Mapping[Operand, mtf.Tensor]) -> mtf.Tensor:
        """Computes an unpadded convolution, or its input or kernel gradient, differentiably.

        `wanted` names the result, and `given` holds the other two operands, with dimensions in any
        order; a given OUTPUT is the output's gradient. Each device works on its own slices.
        """
        tensors = [in_order(x, self.shape(operand)) for operand, x in given.items()]
        placement = tensors[0].graph.placement
        shape = self.shape(wanted)

        def local(*parts: tf.Tensor) -> tf.Tensor:
            """Computes one device's slice of `wanted` from its slices of the two given operands."""
            slices = dict(zip(given, parts, strict=True))
            result = self._on_one_device(placement).product(wanted, slices)
            return tf.reshape(result, placement.slice_shape(shape))

        def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
            """The gradients of the two given operands, each from the other one and `dy`."""
            first, second = given
            first_tensor, second_tensor = tensors
            return [
                self.compute(first, {wanted: dy, second: second_tensor}),
                self.compute(second, {wanted: dy, first: first_tensor}),
            ]

        dtype = tensors[0].dtype
        return ops.on_slices(local, tensors, shape, dtype, name=ops.CONVOLUTION, gradient=gradient)

    def _on_one_device(self, placement: Placement) -> _LocalConvolution:
        """The sizes of the part of this convolution that each device computes."""

        def local_size(dims: Sequence[mtf.Dimension]) -> int:
            return math.prod(placement.slice_shape(dims))

        return _LocalConvolution(
            batch=local_size(self.batch_dims),
            input_sizes=[dim.size for dim in self.input_dims],
            output_sizes=[dim.size for dim in self.output_dims],
            window=[dim.size for dim in self.window_dims],
            strides=self.strides,
            dilations=self.dilations,
            groups=local_size(self.group_dims),
            group_inputs=local_size([self.group_inputs]),
            group_outputs=local_size([self.group_outputs]),
        )
