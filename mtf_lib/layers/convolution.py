"""Convolution, pooling and batch norm of images, split in any of their dimensions."""

import math

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import Constant, untrained, weight
from mtf_lib.layers.feature_maps import FeatureMap, Windows
from mtf_lib.layers.linear import matrix


def convolve(x: FeatureMap, name: str, channels: int, window: int, stride: int = 1) -> FeatureMap:
    """The kernel is [rows, columns, `in_channels`, `channels`], and a layout may split either."""
    windows = Windows(x, window, stride)
    inputs = windows.inputs
    if inputs.shape[-1].name == "channels":
        inputs = mtf.rename_dimension(inputs, "channels", "in_channels")
    taps = [mtf.Dimension(f"_kernel_{axis}", window) for axis in ("rows", "columns")]
    outputs = mtf.Dimension("channels", channels)
    kernel = matrix(
        inputs.mesh, name, [*taps, inputs.shape[-1]], [outputs], inputs.dtype, gain=math.sqrt(2)
    )
    images, sliding = windows.as_images, {"strides": [1, stride, stride, 1], "padding": "VALID"}

    def forward(part: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        return windows.as_slice(tf.nn.conv2d(images(part), weights, **sliding))

    def to_inputs(dy: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        sizes = inputs.graph.placement.slice_shape(inputs.shape - windows.places)
        dx = tf.raw_ops.Conv2DBackpropInput(
            input_sizes=sizes, filter=weights, out_backprop=images(dy), **sliding
        )
        return windows.as_slice(dx)

    def to_kernel(dy: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
        sizes = inputs.graph.placement.slice_shape(kernel.shape)
        return tf.raw_ops.Conv2DBackpropFilter(
            input=images(part), filter_sizes=sizes, out_backprop=images(dy), **sliding
        )

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [
            ops.on_slices(fn, [dy, other], y.shape, y.dtype, name=ops.CONVOLUTION)
            for fn, other, y in ((to_inputs, kernel, inputs), (to_kernel, inputs, kernel))
        ]

    shape = mtf.Shape([inputs.shape[0], *windows.places, outputs])
    return windows.joined(
        ops.on_slices(
            forward, [inputs, kernel], shape, inputs.dtype, name=ops.CONVOLUTION, gradient=gradient
        )
    )


def max_pool(x: FeatureMap, window: int, stride: int) -> FeatureMap:
    windows = Windows(x, window, stride, outside=-math.inf)
    inputs, images = windows.inputs, windows.as_images
    sliding = {
        "ksize": [1, window, window, 1],
        "strides": [1, stride, stride, 1],
        "padding": "VALID",
    }

    def forward(part: tf.Tensor) -> tf.Tensor:
        return windows.as_slice(tf.raw_ops.MaxPool(input=images(part), **sliding))

    def backward(part: tf.Tensor, peaks: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        dx = tf.raw_ops.MaxPoolGrad(
            orig_input=images(part), orig_output=images(peaks), grad=images(dy), **sliding
        )
        return windows.as_slice(dx)

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [ops.on_slices(backward, [inputs, y, dy], inputs.shape, dy.dtype, name="pool")]

    shape = mtf.Shape([inputs.shape[0], *windows.places, inputs.shape[-1]])
    y = ops.on_slices(forward, [inputs], shape, inputs.dtype, name="pool", gradient=gradient)
    found = windows.joined(y)
    # A window of filler alone gives an infinity, which would turn a gradient of 0 into NaN.
    return FeatureMap(found.cleared(), found.size)


def batch_norm(
    x: FeatureMap,
    training: bool,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    first_scale: float = 1.0,
) -> FeatureMap:
    """By each channel's statistics over the whole batch, or outside training by their averages."""
    mesh, (batch, *_, channels) = x.value.mesh, x.value.shape
    moving_mean = untrained(mesh, "moving_mean", [channels], Constant(0))
    moving_variance = untrained(mesh, "moving_variance", [channels], Constant(1))
    exact = x.mapped(mtf.to_float)
    mean = exact.mean([channels]) if training else moving_mean
    centred = exact.mapped(lambda y: y - mean)
    variance = centred.mapped(mtf.square).mean([channels]) if training else moving_variance
    if training:
        count = batch.size * math.prod(x.size)
        unbiased = variance * (count / max(count - 1, 1))
        for average, new in (moving_mean, mean), (moving_variance, unbiased):
            mtf.assign(average, average * momentum + new * (1 - momentum))
    factor = mtf.rsqrt(variance + epsilon) * weight(
        mesh, "scale", [channels], Constant(first_scale)
    )
    bias = weight(mesh, "bias", [channels], Constant(0))
    return centred.mapped(lambda y: mtf.cast(y * factor + bias, x.value.dtype))
