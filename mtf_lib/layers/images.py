"""Layers over plain tensors of [batch, rows, columns, channels], at sizes that strides change."""

import functools

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers import convolution as on_maps
from mtf_lib.layers.convolution_nd import convolution
from mtf_lib.layers.feature_maps import FeatureMap
from mtf_lib.system.errors import UserError

_WHOLE = "_rows", "_columns"


def grid_dims(mesh: mtf.Mesh, rows: int, columns: int) -> list[mtf.Dimension]:
    """`rows` and `columns` of those sizes. One that the mesh does not divide stays whole.

    That one is called `_rows` or `_columns`.
    """
    ways = mesh.graph.placement.ways
    return [
        mtf.Dimension(f"_{name}" if size % ways(name) else name, size)
        for name, size in (("rows", rows), ("columns", columns))
    ]


def _with_grid(x: mtf.Tensor, dims: list[mtf.Dimension]) -> mtf.Tensor:
    """`x`, with its rows and columns named as `dims` are."""
    batch, _, _, channels = x.shape
    return mtf.reshape(x, [batch, *dims, channels])


def _ready_for(x: mtf.Tensor, stride: int, transposed: bool) -> tuple[mtf.Tensor, list]:
    """`x`, split only where the mesh also divides the strided size. And the result's grid."""
    if x.shape.ndims != 4:
        raise UserError(f"A layer of images takes [batch, rows, columns, channels], not {x.shape}.")
    sizes = x.shape.to_integer_list[1:3]
    after = grid_dims(x.mesh, *(n * stride if transposed else -(-n // stride) for n in sizes))
    during = [
        old if old.name == new.name else mtf.Dimension(whole, old.size)
        for old, new, whole in zip(grid_dims(x.mesh, *sizes), after, _WHOLE, strict=True)
    ]
    return _with_grid(x, during), after


def conv2d(
    x: mtf.Tensor,
    name: str,
    channels: int | mtf.Dimension,
    window: int,
    stride: int = 1,
    *,
    transposed: bool = False,
    separable: bool = False,
    use_bias: bool = True,
    gain: float = 1.0,
) -> mtf.Tensor:
    """`convolution` of an image, with the padding 'same'. Its rows and columns are `grid_dims`.

    Args:
        channels: The output's last dimension, or the size of one called `channels`.
        separable: Each channel is first convolved by itself, with the kernel `NAME_depthwise`.
            A window of 1 then mixes them.
    """
    if not isinstance(channels, mtf.Dimension):
        channels = mtf.Dimension("channels", channels)
    x, grid = _ready_for(x, stride, transposed)
    _, *old_grid, inputs = x.shape
    names = [dim.name for dim in old_grid]
    slide = functools.partial(convolution, stride=stride, transposed=transposed)
    if separable:
        x = slide(x, f"{name}_depthwise", names, inputs, window, groups=inputs.size)
        y = convolution(x, name, names, channels, 1, use_bias=use_bias, gain=gain)
    else:
        y = slide(x, name, names, channels, window, use_bias=use_bias, gain=gain)
    return _with_grid(y, grid)


def max_pool(x: mtf.Tensor) -> mtf.Tensor:
    """Halves an image, by the maxima of 3x3 windows that are centred on every second pixel."""
    x, grid = _ready_for(x, stride=2, transposed=False)
    return _with_grid(on_maps.max_pool(FeatureMap.of(x), window=3, stride=2).value, grid)


def batch_norm(x: mtf.Tensor, name: str, training: bool) -> mtf.Tensor:
    """Normalizes each channel of an image, or of [batch, channels], in the scope `name`.

    Training uses the whole batch's statistics, and moves the averages that are used otherwise.
    """
    batch, *grid, channels = x.shape
    grid = grid or [mtf.Dimension(whole, 1) for whole in _WHOLE]
    with scope(name):
        y = on_maps.batch_norm(FeatureMap.of(mtf.reshape(x, [batch, *grid, channels])), training)
    return mtf.reshape(y.value, x.shape)
