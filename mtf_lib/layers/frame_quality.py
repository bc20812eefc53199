"""How near one picture is to another. Both are [..., rows, columns, colors], from 0 to 1."""

import math

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops

# That of rounding to 8 bits. It keeps a perfect frame at 58.9 dB.
_LEAST_SQUARED_ERROR = 1 / (12 * 255**2)
_WINDOW = 11
_WINDOW_STDDEV = 1.5


def _mean_over_picture(x: mtf.Tensor) -> mtf.Tensor:
    return mtf.reduce_mean(x, output_shape=x.shape.dims[:-3])


def psnr(x: mtf.Tensor, y: mtf.Tensor) -> mtf.Tensor:
    """The peak signal-to-noise ratio, in decibels."""
    error = mtf.maximum(_mean_over_picture(mtf.square(x - y)), _LEAST_SQUARED_ERROR)
    return mtf.log(error) * (-10 / math.log(10))


def _smoothed(x: mtf.Tensor) -> mtf.Tensor:
    """The Gaussian mean of each whole window."""
    for axis in -3, -2:
        dim = x.shape[axis]
        window = min(_WINDOW, dim.size)
        windows = mtf.Dimension(f"_windows_{-axis}", dim.size - window + 1)
        offset = mtf.sub(ops.indices(x.mesh, dim), ops.indices(x.mesh, windows), [dim, windows])
        distance = mtf.to_float(offset) - (window - 1) / 2
        weights = mtf.exp(mtf.square(distance) / (-2 * _WINDOW_STDDEV**2))
        weights = ops.select(mtf.less(mtf.abs(distance), window / 2), weights, 0)
        weights /= mtf.reduce_sum(weights, reduced_dim=dim)
        x = mtf.einsum([x, weights], [windows if d == dim else d for d in x.shape])
    return x


def ssim(x: mtf.Tensor, y: mtf.Tensor) -> mtf.Tensor:
    """The structural similarity (Wang et al., 2004), in windows of up to 11 by 11."""
    mean_x, mean_y = _smoothed(x), _smoothed(y)
    squares, product = mtf.square(mean_x) + mtf.square(mean_y), mean_x * mean_y * 2
    variances = _smoothed(mtf.square(x) + mtf.square(y)) - squares
    covariance = _smoothed(x * y) * 2 - product
    luminance = (product + 0.01**2) / (squares + 0.01**2)
    return _mean_over_picture(luminance * (covariance + 0.03**2) / (variances + 0.03**2))
