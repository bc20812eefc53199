"""Convolution, pooling and batch norm of feature maps, split in any of their dimensions."""

import math

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import Constant, untrained, weight
from mtf_lib.layers.feature_maps import FeatureMap, Windows
from mtf_lib.layers.linear import matrix


def convolve(x: FeatureMap, name: str, channels: int, window: int, stride: int = 1) -> FeatureMap:
    """Applies a 2-D convolution with a square, He-initialized kernel to the image features `x`.

    The kernel, the variable `name`, is [window, window, `in_channels`, `channels`], and either of
    the last two may be split over devices. `x` is padded with `(window - 1) // 2` zeros on every
    side. Each device convolves its own slice, extended by the borders of its neighbours.
    """
    windows = Windows(x, window, stride)
    inputs = windows.inputs
    if inputs.shape[-1].name == "channels":
        inputs = mtf.rename_dimension(inputs, "channels", "in_channels")
    batch, *_, input_channels = inputs.shape
    output_channels = mtf.Dimension("channels", channels)
    window_dims = [mtf.Dimension(f"_kernel_{axis}", window) for axis in ("rows", "columns")]
    kernel = matrix(
        inputs.mesh,
        name,
        [*window_dims, input_channels],
        [output_channels],
        inputs.dtype,
        gain=math.sqrt(2),
    ).as_tensor(after=inputs)
    placement = inputs.graph.placement
    options = {"strides": [1, stride, stride, 1], "padding": "VALID"}

    def forward(part: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        return windows.as_slice(tf.nn.conv2d(windows.as_images(part), weights, **options))

    def input_gradient(dy: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        dx = tf.raw_ops.Conv2DBackpropInput(
            input_sizes=placement.slice_shape(inputs.shape - windows.output_dims),
            filter=weights,
            out_backprop=windows.as_images(dy),
            **options,
        )
        return windows.as_slice(dx)

    def kernel_gradient(dy: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.Conv2DBackpropFilter(
            input=windows.as_images(part),
            filter_sizes=placement.slice_shape(kernel.shape),
            out_backprop=windows.as_images(dy),
            **options,
        )

    dtype = inputs.dtype

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [
            ops.on_slices(input_gradient, [dy, kernel], inputs.shape, dtype, name=ops.CONVOLUTION),
            ops.on_slices(kernel_gradient, [dy, inputs], kernel.shape, dtype, name=ops.CONVOLUTION),
        ]

    shape = mtf.Shape([batch, *windows.output_dims, output_channels])
    y = ops.on_slices(
        forward, [inputs, kernel], shape, dtype, name=ops.CONVOLUTION, gradient=gradient
    )
    return windows.as_feature_map(y)


def max_pool(x: FeatureMap, window: int, stride: int) -> FeatureMap:
    """Max-pools the image features `x` over square windows, each channel by itself.

    `x` is padded by `(window - 1) // 2` on every side with -inf, so padding never wins.
    """
    windows = Windows(x, window, stride, outside=-math.inf)
    inputs = windows.inputs
    options = {
        "ksize": [1, window, window, 1],
        "strides": [1, stride, stride, 1],
        "padding": "VALID",
    }

    def forward(part: tf.Tensor) -> tf.Tensor:
        return windows.as_slice(tf.raw_ops.MaxPool(input=windows.as_images(part), **options))

    def backward(part: tf.Tensor, maxima: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        dx = tf.raw_ops.MaxPoolGrad(
            orig_input=windows.as_images(part),
            orig_output=windows.as_images(maxima),
            grad=windows.as_images(dy),
            **options,
        )
        return windows.as_slice(dx)

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [ops.on_slices(backward, [inputs, y, dy], inputs.shape, dy.dtype, name="pool")]

    batch, *_, channels = inputs.shape
    shape = mtf.Shape([batch, *windows.output_dims, channels])
    y = ops.on_slices(forward, [inputs], shape, inputs.dtype, name="pool", gradient=gradient)
    pooled = windows.as_feature_map(y)
    # A window of filler alone gives an infinity, which would turn a gradient of 0 into NaN.
    return FeatureMap(pooled.with_zero_filler(), pooled.size)


def batch_norm(
    x: FeatureMap,
    training: bool,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    first_scale: float = 1.0,
) -> FeatureMap:
    """Batch normalization of each channel, with a learned scale that starts at `first_scale`.

    Training uses the mean and variance of the whole batch, on all devices, and updates their
    moving averages. Outside training, those averages are used.
    """
    mesh = x.value.mesh
    batch, *_, channels = x.value.shape
    moving_mean = untrained(mesh, "moving_mean", [channels], Constant(0))
    moving_variance = untrained(mesh, "moving_variance", [channels], Constant(1))
    in_float32 = x.mapped(mtf.to_float)
    mean = in_float32.mean([channels]) if training else moving_mean
    centred = in_float32.mapped(lambda y: y - mean)
    variance = centred.mapped(mtf.square).mean([channels]) if training else moving_variance
    if training:
        count = batch.size * math.prod(x.size)
        unbiased_variance = variance * (count / max(count - 1, 1))
        for average, new in (moving_mean, mean), (moving_variance, unbiased_variance):
            mtf.assign(average, average * momentum + new * (1 - momentum))
    inverse_stddev = mtf.rsqrt(variance + epsilon)
    factor = inverse_stddev * weight(mesh, "scale", [channels], Constant(first_scale))
    bias = weight(mesh, "bias", [channels], Constant(0))
    return centred.mapped(lambda y: mtf.cast(y * factor + bias, x.value.dtype))
