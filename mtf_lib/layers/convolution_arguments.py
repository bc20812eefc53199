"""Checks the arguments of `convolution`, and works out how its window slides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.dimensions import find_dimension
from mtf_lib.core.layout import Placement
from mtf_lib.system.checks import check_choice, check_count
from mtf_lib.system.errors import UserError

_PADDINGS = ("same", "valid", "causal")
_MAX_SPATIAL_DIMS = 3


@dataclass(frozen=True)
class Slide:
    """A convolution's settings along one spatial dimension, `dim`, and the sizes that follow."""

    dim: mtf.Dimension
    window: int
    stride: int
    dilation: int
    padding: str
    transposed: bool

    @property
    def window_dim(self) -> mtf.Dimension:
        """The kernel's dimension along this spatial axis, of size `window`."""
        return mtf.Dimension(f"_kernel_{self.dim.name}", self.window)

    @property
    def span(self) -> int:
        """The extent of the dilated kernel: the entries from its first tap to its last."""
        return (self.window - 1) * self.dilation + 1

    @property
    def new_dim(self) -> mtf.Dimension:
        """The convolution's output dimension along this spatial axis, named as the input's is."""
        size = self.dim.size
        if self.transposed and self.padding == "valid":
            new_size = (size - 1) * self.stride + self.span
        elif self.transposed:
            new_size = size * self.stride
        elif self.padding == "valid":
            new_size = (size - self.span) // self.stride + 1
        else:
            new_size = -(-size // self.stride)
        return mtf.Dimension(self.dim.name, new_size)

    @property
    def overhang(self) -> int:
        """The leading padding: how far before the input the first window begins.

        For a transposed convolution, it is how many entries are cropped from the output's start.
        """
        if self.padding == "valid":
            return 0
        if self.padding == "causal":
            return 0 if self.transposed else self.span - 1
        if self.transposed:
            return max(self.span - self.stride, 0) // 2
        covered = (self.new_dim.size - 1) * self.stride + self.span
        return max(covered - self.dim.size, 0) // 2

    def ways(self, placement: Placement) -> int:
        """The number of devices that share the convolution along this spatial dimension.

        They exchange halos, the borders of their slices. It is 1, and a split dimension is gathered
        whole, if the kernel spans more than all of it or the slices would not align with strides.
        """
        halos_hold_everything = self.span > max(self.dim.size, self.new_dim.size)
        # The devices' parts of such an output do not begin at whole strides.
        is_misaligned = self.transposed and self.new_dim.size != self.dim.size * self.stride
        return 1 if halos_hold_everything or is_misaligned else placement.ways(self.dim.name)


def check_input(x: object, name: object, subject: str) -> None:
    """Refuses a kernel's `name` that is no text, or an `x` that is no tensor of floats.

    `subject` is what the message calls the convolution.
    """
    if not (isinstance(name, str) and name):
        raise UserError(f"The second argument of convolution is its kernel's name, not {name!r}.")
    if not (isinstance(x, mtf.Tensor) and x.dtype.is_floating):
        raise UserError(f"The input of {subject} must be an mtf tensor of floats, not {x!r}.")


def spatial_dimensions(x: mtf.Tensor, given: Any, subject: str) -> list[mtf.Dimension]:
    """Checks `given`, a convolution's `spatial_dims` argument, and finds those dimensions in `x`.

    `subject` is what error messages call the convolution.
    """
    entries = [given] if isinstance(given, mtf.Dimension | str) else given
    if not (
        isinstance(entries, list | tuple | mtf.Shape)
        and 1 <= len(entries) <= _MAX_SPATIAL_DIMS
        and all(isinstance(entry, mtf.Dimension | str) for entry in entries)
    ):
        raise UserError(
            f"The spatial_dims of {subject} must be 1 to {_MAX_SPATIAL_DIMS} dimensions or their "
            f"names, not {given!r}."
        )
    dims = [find_dimension(x, entry, f"The input of {subject}") for entry in entries]
    if len(set(dims)) < len(dims):
        raise UserError(f"The spatial_dims of {subject} name a dimension twice: {given!r}.")
    if x.shape[-1] in dims:
        raise UserError(
            f"The input of {subject} is {x.shape}. Its last dimension must be the channels, so "
            f"'{x.shape[-1].name}' cannot be spatial."
        )
    return dims


def check_channels(x: mtf.Tensor, channels: object, groups: int, subject: str) -> None:
    """Refuses output channels that the result cannot have, and groups that do not divide them."""
    if not isinstance(channels, mtf.Dimension):
        raise UserError(
            f"The channels of {subject} must be such as mtf.Dimension('channels', 64), not "
            f"{channels!r}."
        )
    check_count(f"The number of channels of {subject}", channels.size)
    if channels.name in x.shape.dimension_names[:-1]:
        raise UserError(
            f"The channels of {subject} cannot be named '{channels.name}', since the result keeps "
            f"that dimension of its input, {x.shape}."
        )
    check_count(f"The groups of {subject}", groups)
    input_channels = x.shape[-1]
    if input_channels.size % groups or channels.size % groups:
        raise UserError(
            f"The {groups} groups of {subject} must divide both its {input_channels.size} input "
            f"channels and its {channels.size} output channels."
        )


def _for_each_dimension(value: Any, count: int, setting: str) -> list[Any]:
    """A setting's value for each of `count` spatial dimensions, from one value or from a list."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise UserError(
            f"{setting} must be one value, or {count}: one for each spatial dimension. It cannot "
            f"be {value!r}."
        )
    return list(value)


def checked_slides(
    dims: Sequence[mtf.Dimension],
    window: int | Sequence[int],
    stride: int | Sequence[int],
    dilation: int | Sequence[int],
    padding: str | Sequence[str],
    transposed: bool,
    subject: str,
) -> list[Slide]:
    """Checks a convolution's settings, and returns one `Slide` of them for each of `dims`.

    Each setting is one value, or one for each dimension. `subject` is what error messages call the
    convolution.
    """
    windows = _for_each_dimension(window, len(dims), f"The window of {subject}")
    strides = _for_each_dimension(stride, len(dims), f"The stride of {subject}")
    dilations = _for_each_dimension(dilation, len(dims), f"The dilation of {subject}")
    paddings = _for_each_dimension(padding, len(dims), f"The padding of {subject}")
    slides = [
        Slide(dim, windows[axis], strides[axis], dilations[axis], paddings[axis], transposed)
        for axis, dim in enumerate(dims)
    ]
    for slide in slides:
        check_count(f"The window of {subject}", slide.window)
        check_count(f"The stride of {subject}", slide.stride)
        check_count(f"The dilation of {subject}", slide.dilation)
        check_choice(f"The padding of {subject}", slide.padding, _PADDINGS)
    return slides


def check_output_size(slide: Slide, placement: Placement, subject: str) -> None:
    """Raises if a convolution's output is empty along one axis, or cannot be split evenly there.

    `slide` has that axis's settings, and `subject` is what the message calls the convolution.
    """
    name, new_size = slide.new_dim
    if new_size < 1:
        raise UserError(
            f"The window of {subject} spans {slide.span} entries of '{name}', which has only "
            f"{slide.dim.size}. With padding 'valid' that leaves no result."
        )
    ways = placement.ways(name)
    if new_size % ways:
        raise UserError(
            f"Layout '{placement.layout}' splits '{name}' {ways} ways, but {subject} takes its "
            f"size from {slide.dim.size} to {new_size}, which cannot be split so. To keep it "
            "whole, first give it another name with mtf.rename_dimension."
        )
