"""Images' features on a mesh, and the part of them that each device needs for a sliding window."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.halos import with_halo


@dataclass(frozen=True)
class FeatureMap:
    """`value` is [batch, rows, columns, channels], and `size` its real rows and columns.

    Strides lead to sizes such as 7, so `value` is filled up to what the mesh divides. The filler
    holds anything, and is never read.
    """

    value: mtf.Tensor
    size: tuple[int, int]

    @classmethod
    def of(cls, x: mtf.Tensor) -> "FeatureMap":
        return cls(x, (x.shape[1].size, x.shape[2].size))

    def mapped(self, fn: Callable[[mtf.Tensor], mtf.Tensor]) -> "FeatureMap":
        return replace(self, value=fn(self.value))

    def cleared(self) -> mtf.Tensor:
        """With zeros for filler."""
        x = self.value
        for dim, size in zip(x.shape.dims[1:3], self.size, strict=True):
            if size < dim.size:
                x = ops.select(mtf.less(ops.indices(x.mesh, dim), size), x, 0)
        return x

    def mean(self, kept: list[mtf.Dimension]) -> mtf.Tensor:
        """In float32, over the real places of all dimensions but those `kept`."""
        rows, columns = self.value.shape.dims[1:3]
        others = (self.value.shape - [rows, columns, *kept]).size
        total = mtf.reduce_sum(mtf.to_float(self.cleared()), output_shape=mtf.Shape(kept))
        return total / (others * self.size[0] * self.size[1])


def _own_part(x: mtf.Tensor, start: mtf.Tensor, within: mtf.Dimension, size: int) -> mtf.Tensor:
    """`size` entries along `within`, from a `start` that differs by device. Zeros past its ends."""
    axis, wanted = x.shape.dims.index(within), mtf.Dimension(within.name, size)
    # An operation cannot tell two sizes of one name from a dimension that it sums over.
    apart = mtf.Dimension(f"{within.name}_before", within.size)

    def local(part: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        places = tf.range(size) + tf.reshape(first, [])
        found = tf.gather(part, tf.clip_by_value(places, 0, within.size - 1), axis=axis)
        inside = (places >= 0) & (places < within.size)
        inside = tf.reshape(inside, [size, *[1] * (len(part.shape) - axis - 1)])
        return tf.where(inside, found, tf.zeros([], part.dtype))

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        return [mtf.reshape(_own_part(dy, -start, wanted, within.size), renamed.shape), None]

    renamed = mtf.rename_dimension(x, within.name, apart.name)
    shape = x.shape.resize_dimension(within.name, size)
    return ops.on_slices(local, [renamed, start], shape, x.dtype, name="part", gradient=gradient)


@dataclass(frozen=True)
class _Axis:
    """A window's way along rows or columns. Each of the `ways` devices has `held` entries."""

    name: str
    size: int
    held: int
    ways: int
    window: int
    stride: int

    @property
    def padding(self) -> int:
        return (self.window - 1) // 2

    @property
    def new_size(self) -> int:
        return (self.size + 2 * self.padding - self.window) // self.stride + 1

    @property
    def new_held(self) -> int:
        return -(-self.new_size // self.ways)

    @property
    def blocks(self) -> list[mtf.Dimension]:
        return [mtf.Dimension(self.name, self.ways)] * (self.ways > 1)

    @property
    def read(self) -> mtf.Dimension:
        """All that a device's windows cover."""
        return mtf.Dimension(f"_read_{self.name}", (self.new_held - 1) * self.stride + self.window)

    @property
    def results(self) -> list[mtf.Dimension]:
        return [*self.blocks, mtf.Dimension(f"_new_{self.name}", self.new_held)]

    def gathered(self, x: mtf.Tensor) -> mtf.Tensor:
        within = mtf.Dimension(self.read.name, self.held)
        x = mtf.replace_dimensions(x, x.shape.get_dim_by_name(self.name), [*self.blocks, within])
        # With filler, each device's windows begin this much further from its own entries.
        drift = self.new_held * self.stride - self.held if self.blocks else 0
        starts = [-self.padding, drift * (self.ways - 1) - self.padding]
        before, after = -min(starts), max(max(starts) + self.read.size - self.held, 0)
        if self.blocks:
            x = with_halo(x, self.blocks[0], within, before, after)
        elif before or after:
            x = mtf.pad(x, [before, after], within.name)
        within = x.shape.get_dim_by_name(within.name)
        if drift:
            start = ops.indices(x.mesh, self.blocks[0]) * drift + (before - self.padding)
            return _own_part(x, start, within, self.read.size)
        return x if within == self.read else mtf.slice(x, 0, self.read.size, within.name)

    def is_real(self, mesh: mtf.Mesh) -> mtf.Tensor:
        place = ops.indices(mesh, self.read) - self.padding
        for blocks in self.blocks:
            place += ops.indices(mesh, blocks) * (self.new_held * self.stride)
        return mtf.logical_and(mtf.greater_equal(place, 0), mtf.less(place, self.size))


class Windows:
    """A square window that slides over a map. It overhangs each edge by `(window - 1) // 2`.

    Attributes:
        inputs: What each device reads, with `outside` beyond the edges.
        places: The dimensions of the results, in the place of rows and columns.
    """

    def __init__(self, x: FeatureMap, window: int, stride: int, outside: float = 0) -> None:
        placement, self._axes = x.value.graph.placement, []
        placement.check_shapes([x.value.shape])
        value = x.cleared() if window > 1 and not outside else x.value
        for dim, size in zip(x.value.shape.dims[1:3], x.size, strict=True):
            ways = placement.ways(dim.name)
            self._axes.append(_Axis(dim.name, size, dim.size // ways, ways, window, stride))
            value = self._axes[-1].gathered(value)  # The columns' halos then bring the corners.
        if outside:
            real = mtf.logical_and(*(axis.is_real(value.mesh) for axis in self._axes))
            value = ops.select(real, value, outside)
        self.inputs, self.places = value, [dim for axis in self._axes for dim in axis.results]

    def as_images(self, part: tf.Tensor) -> tf.Tensor:
        """A device's slice, without the dimensions that count devices."""
        rows = 1 + len(self._axes[0].blocks)
        return tf.reshape(part, [part.shape[0], part.shape[rows], *part.shape[-2:]])

    def as_slice(self, images: tf.Tensor) -> tf.Tensor:
        batch, rows, columns, channels = images.shape
        first, second = ([1] * len(axis.blocks) for axis in self._axes)
        return tf.reshape(images, [batch, *first, rows, *second, columns, channels])

    def joined(self, results: mtf.Tensor) -> FeatureMap:
        rows, columns = self._axes
        dims = [mtf.Dimension(x.name, x.ways * x.new_held) for x in self._axes]
        value = mtf.reshape(results, [results.shape[0], *dims, results.shape[-1]])
        return FeatureMap(value, (rows.new_size, columns.new_size))
