"""Images' features on a mesh, and the part of them that each device needs for a sliding window."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.layers.window_axis import WindowAxis


@dataclass(frozen=True)
class FeatureMap:
    """A batch of images' features, whose size the mesh need not divide.

    Strides lead to sizes such as 7, so `value` is filled up to what the mesh divides. The filler
    holds anything, and is never read.

    Attributes:
        value: [batch, rows, columns, channels].
        size: The numbers of real rows and columns.
    """

    value: mtf.Tensor
    size: tuple[int, int]

    @classmethod
    def of(cls, x: mtf.Tensor) -> "FeatureMap":
        """Wraps `x`, [batch, rows, columns, channels], as a feature map with only real pixels."""
        _, rows, columns, _ = x.shape
        return cls(x, (rows.size, columns.size))

    @property
    def spatial_dims(self) -> list[mtf.Dimension]:
        """The row and column dimensions of `value`, with any filler added for an even split."""
        return self.value.shape.dims[1:3]

    def mapped(self, fn: Callable[[mtf.Tensor], mtf.Tensor]) -> "FeatureMap":
        """A copy of this feature map with `fn`, a per-pixel function, applied to its tensor."""
        return replace(self, value=fn(self.value))

    def with_zero_filler(self) -> mtf.Tensor:
        """`value` with its filler zeroed: the rows and columns added only for an even split."""
        x = self.value
        for dim, real_size in zip(self.spatial_dims, self.size, strict=True):
            if real_size < dim.size:
                x = ops.select(mtf.less(ops.indices(x.mesh, dim), real_size), x, 0)
        return x

    def mean(self, kept: list[mtf.Dimension]) -> mtf.Tensor:
        """The float32 mean over all dimensions but those `kept`.

        It leaves out the filler, the rows and columns added only for an even split over devices.
        """
        real_rows, real_columns = self.size
        terms_per_pixel = (self.value.shape - [*self.spatial_dims, *kept]).size
        total = mtf.reduce_sum(mtf.to_float(self.with_zero_filler()), output_shape=mtf.Shape(kept))
        return total / (terms_per_pixel * real_rows * real_columns)


def _is_real(axis: WindowAxis, real_size: int, mesh: mtf.Mesh) -> mtf.Tensor:
    """For each entry that a device's windows read along `axis`, whether it is inside the image.

    The image has `real_size` entries. The rest are padding, or filler added for an even split.
    """
    places = axis.input_places(mesh)
    return mtf.logical_and(mtf.greater_equal(places, 0), mtf.less(places, real_size))


class Windows:
    """A square window that slides over a map. It overhangs each edge by `(window - 1) // 2`.

    Attributes:
        inputs: What each device reads, with the value `outside` beyond the edges.
        output_dims: The dimensions of the results, in the place of rows and columns.
    """

    def __init__(self, x: FeatureMap, window: int, stride: int, outside: float = 0) -> None:
        """Gives each device the part of the feature map `x` that its sliding windows cover.

        Neighbouring devices exchange halos, the borders of their slices. The windows are `window`
        wide and `stride` apart, and beyond the image they read the value `outside`.
        """
        placement = x.value.graph.placement
        placement.check_shapes([x.value.shape])
        padding = (window - 1) // 2
        self._rows, self._columns = [
            WindowAxis(
                dim=dim,
                ways=placement.ways(dim.name),
                span=window,
                stride=stride,
                padding=padding,
                output_size=(real_size + 2 * padding - window) // stride + 1,
            )
            for dim, real_size in zip(x.spatial_dims, x.size, strict=True)
        ]
        inputs = x.with_zero_filler() if window > 1 and not outside else x.value
        # The columns' halos come second, and so bring the corners too.
        inputs = self._columns.read(self._rows.read(inputs))
        if outside:
            real_rows, real_columns = x.size
            is_real = mtf.logical_and(
                _is_real(self._rows, real_rows, inputs.mesh),
                _is_real(self._columns, real_columns, inputs.mesh),
            )
            inputs = ops.select(is_real, inputs, outside)
        self.inputs = inputs
        self.output_dims = [
            *self._rows.device_dims,
            self._rows.output_dim,
            *self._columns.device_dims,
            self._columns.output_dim,
        ]

    def as_images(self, part: tf.Tensor) -> tf.Tensor:
        """Reshapes a device's slice to [batch, rows, columns, channels], for TensorFlow's 2-D ops.

        That drops the dimensions that count devices, which have size 1 in a slice.
        """
        batch, *_, columns, channels = part.shape
        rows = part.shape[1 + len(self._rows.device_dims)]
        return tf.reshape(part, [batch, rows, columns, channels])

    def as_slice(self, images: tf.Tensor) -> tf.Tensor:
        """Reshapes [batch, rows, columns, channels] back to the shape of a device's slice.

        Split rows or columns each get a dimension of size 1 before them, which counts devices.
        """
        batch, rows, columns, channels = images.shape
        row_devices = [1 for _ in self._rows.device_dims]
        column_devices = [1 for _ in self._columns.device_dims]
        return tf.reshape(images, [batch, *row_devices, rows, *column_devices, columns, channels])

    def as_feature_map(self, results: mtf.Tensor) -> FeatureMap:
        """Joins the devices' results, [batch, *output_dims, channels], into one map."""
        batch, *_, channels = results.shape
        spatial_dims = [
            mtf.Dimension(axis.dim.name, axis.ways * axis.outputs_per_device)
            for axis in (self._rows, self._columns)
        ]
        value = mtf.reshape(results, [batch, *spatial_dims, channels])
        return FeatureMap(value, (self._rows.output_size, self._columns.output_size))
