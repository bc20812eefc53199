"""A window that slides along a dimension, and what each device must read if that is split."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.halos import with_halo


def _slice_from(x: mtf.Tensor, start: mtf.Tensor, dim: mtf.Dimension, size: int) -> mtf.Tensor:
    """Slices `size` entries of `x` along `dim`, from an offset `start` that differs by device.

    Entries that fall outside `dim` are zeros. The gradient is the opposite slice.
    """
    axis = x.shape.dims.index(dim)
    # An operation cannot tell two sizes of one name from a dimension that it sums over.
    source = mtf.rename_dimension(x, dim.name, f"{dim.name}_before")

    def local(part: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        places = tf.range(size) + tf.reshape(first, [])
        entries = tf.gather(part, tf.clip_by_value(places, 0, dim.size - 1), axis=axis)
        inside = (places >= 0) & (places < dim.size)
        later_axes = len(part.shape) - axis - 1
        inside = tf.reshape(inside, [size] + [1] * later_axes)
        return tf.where(inside, entries, tf.zeros([], part.dtype))

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        dx = _slice_from(dy, -start, mtf.Dimension(dim.name, size), dim.size)
        return [mtf.reshape(dx, source.shape), None]

    shape = x.shape.resize_dimension(dim.name, size)
    return ops.on_slices(local, [source, start], shape, x.dtype, name="part", gradient=gradient)


@dataclass(frozen=True, kw_only=True)
class WindowAxis:
    """How a window slides along one dimension, whose results are shared out among devices.

    Attributes:
        dim: The input's dimension.
        ways: The number of devices that share the work. With 1, a split input is gathered.
        span: The number of entries from a window's first to its last.
        padding: How far before the first entry the first window begins.
        output_size: The number of windows.
    """

    dim: mtf.Dimension
    ways: int
    span: int
    stride: int
    padding: int
    output_size: int

    @property
    def outputs_per_device(self) -> int:
        """The number of window positions that each device computes, rounded up to be the same."""
        return -(-self.output_size // self.ways)

    @property
    def device_dims(self) -> list[mtf.Dimension]:
        """A list of the one dimension that counts the devices on this axis. Empty for 1 device."""
        return [mtf.Dimension(self.dim.name, self.ways)] if self.ways > 1 else []

    @property
    def read_dim(self) -> mtf.Dimension:
        """The dimension of the input entries that one device's sliding windows cover."""
        size = (self.outputs_per_device - 1) * self.stride + self.span
        return mtf.Dimension(f"{ops.WINDOW_INPUT}{self.dim.name}", size)

    @property
    def output_dim(self) -> mtf.Dimension:
        """The dimension of one device's outputs, with an entry for each window position."""
        return mtf.Dimension(f"_new_{self.dim.name}", self.outputs_per_device)

    def read(self, x: mtf.Tensor) -> mtf.Tensor:
        """Gives each device the entries of `x` that its sliding windows cover along `dim`.

        Those beyond its own slice, the halo, come from other devices, and those beyond the ends are
        zeros. In the result, `dim` has become [*device_dims, read_dim].
        """
        name = self.read_dim.name
        block = mtf.Dimension(name, self.dim.size // self.ways)
        x = mtf.replace_dimensions(x, self.dim, [*self.device_dims, block])
        # Each device's windows begin this much further into its block than those of the one before.
        drift = self.outputs_per_device * self.stride - block.size if self.ways > 1 else 0
        first_start = -self.padding
        last_start = first_start + drift * (self.ways - 1)
        before = -min(first_start, last_start)
        after = max(max(first_start, last_start) + self.read_dim.size - block.size, 0)
        if self.ways > 1:
            x = with_halo(x, self.device_dims[0], block, before, after)
        elif before or after:
            x = mtf.pad(x, [before, after], name)
        extended = x.shape.get_dim_by_name(name)
        if drift:
            start = ops.indices(x.mesh, self.device_dims[0]) * drift + (before - self.padding)
            return _slice_from(x, start, extended, self.read_dim.size)
        return x if extended == self.read_dim else mtf.slice(x, 0, self.read_dim.size, name)

    def input_places(self, mesh: mtf.Mesh) -> mtf.Tensor:
        """The index in the whole input of each entry that a device's sliding windows cover.

        The result has `device_dims` and `read_dim`. Padding has indices below 0 or past the end.
        """
        places = ops.indices(mesh, self.read_dim) - self.padding
        for devices in self.device_dims:
            places += ops.indices(mesh, devices) * (self.outputs_per_device * self.stride)
        return places
