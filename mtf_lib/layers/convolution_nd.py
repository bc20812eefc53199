"""Convolution along one, two or three dimensions, any of which a layout may split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.convolution_product import ConvolutionProduct, Operand
from mtf_lib.core.dimensions import find_dimension, in_order
from mtf_lib.core.layout import Placement
from mtf_lib.core.variables import Constant, weight
from mtf_lib.layers.linear import matrix
from mtf_lib.layers.window_axis import WindowAxis
from mtf_lib.system.checks import check_choice, check_count, check_switch
from mtf_lib.system.errors import UserError

_PADDINGS = ("same", "valid", "causal")
_MAX_SPATIAL_DIMS = 3


def convolution(
    x: mtf.Tensor,
    name: str,
    spatial_dims: Sequence[mtf.Dimension | str] | mtf.Dimension | str,
    channels: mtf.Dimension,
    window: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    padding: str | Sequence[str] = "same",
    transposed: bool = False,
    use_bias: bool = False,
) -> mtf.Tensor:
    """Convolves [batch, *spatial_dims, input channels] to [batch, *spatial_dims, channels].

    `window`, `stride`, `dilation` and `padding` are one value, or one for each spatial dimension.

    Args:
        x: Its last dimension is the input channels. Any that is not spatial is like `batch`.
        name: That of the kernel, [*window, input channels / groups, channels]. The bias is
            `NAME_bias`.
        spatial_dims: One to three dimensions, or their names. The result has the same names.
        channels: The output's last dimension. It may have the name of the input's.
        groups: Cuts the input and output channels into this many runs, each convolved by itself.
        padding: 'same' gives `ceil(size / stride)` outputs, by the fewest zeros that do, half at
            each end and an odd one at the far end. 'causal' gives as many, with zeros only before
            the start, so that output i ends at input `i * stride`. 'valid' adds no zeros.
        transposed: Each input adds a window to the output, whose size is `size * stride`. With
            'valid' it is all that the windows cover.
    """
    subject = f"convolution '{name}'"
    _check_input(x, name, subject)
    check_switch(f"The option `transposed` of {subject}", transposed)
    check_switch(f"The option `use_bias` of {subject}", use_bias)
    dims = _spatial_dimensions(x, spatial_dims, subject)
    _check_channels(x, channels, groups, subject)
    slides = _slides(dims, window, stride, dilation, padding, transposed, subject)
    placement = x.graph.placement
    placement.check_shapes([x.shape])
    for slide in slides:
        _check_output_size(slide, placement, subject)

    *outer_dims, input_channels = x.shape.dims
    batch_dims = [dim for dim in outer_dims if dim not in dims]
    grouping = _grouping(input_channels, channels, groups, placement)
    window_dims = [slide.window_dim for slide in slides]
    kernel = matrix(x.mesh, name, [*window_dims, grouping.inputs], [channels], x.dtype).as_tensor(
        after=x
    )
    if groups > 1:
        kernel = mtf.replace_dimensions(kernel, channels, [*grouping.dims, grouping.outputs])

    x = in_order(x, mtf.Shape([*batch_dims, *dims, input_channels]))
    x = mtf.replace_dimensions(x, input_channels, [*grouping.dims, grouping.inputs])
    convolve = _convolve_transposed if transposed else _convolve
    y = convolve(x, kernel, batch_dims, slides, grouping)

    new_dim_of = {slide.dim: slide.new_dim for slide in slides}
    y = mtf.reshape(y, [*batch_dims, *new_dim_of.values(), channels])
    y = in_order(y, mtf.Shape([*(new_dim_of.get(dim, dim) for dim in outer_dims), channels]))
    if use_bias:
        y += weight(x.mesh, f"{name}_bias", [channels], Constant(0), x.dtype, use="vector")
    return y


@dataclass(frozen=True)
class _Slide:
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


class _Grouping(NamedTuple):
    """How channels are arranged within the product.

    Attributes:
        dims: The dimension that counts the groups, or none if there is one group.
        inputs: The input channels of one group.
        outputs: The output channels of one group.
    """

    dims: list[mtf.Dimension]
    inputs: mtf.Dimension
    outputs: mtf.Dimension


def _grouping(
    inputs: mtf.Dimension, outputs: mtf.Dimension, groups: int, placement: Placement
) -> _Grouping:
    """Names the channel dimensions of a convolution with `groups` groups.

    Returns the dimension that counts the groups (none for one group), and one group's input and
    output channels. The groups take the name of `outputs`, and so are split over devices in the
    same way, unless that would cut a group in two.
    """
    if groups == 1:
        # The kernel has both dimensions, so their names must differ.
        input_name = f"in_{inputs.name}" if inputs.name == outputs.name else inputs.name
        return _Grouping([], mtf.Dimension(input_name, inputs.size), outputs)
    splits_evenly = groups % placement.ways(outputs.name) == 0
    return _Grouping(
        [mtf.Dimension(outputs.name if splits_evenly else "_channel_groups", groups)],
        mtf.Dimension("_group_inputs", inputs.size // groups),
        mtf.Dimension("_group_outputs", outputs.size // groups),
    )


def _convolve(
    x: mtf.Tensor,
    kernel: mtf.Tensor,
    batch_dims: list[mtf.Dimension],
    slides: Sequence[_Slide],
    grouping: _Grouping,
) -> mtf.Tensor:
    """Convolves `x` with `kernel`, where spatial dimensions may be split over devices.

    `slides` has the window, stride and padding of each spatial dimension. Each device fetches the
    inputs that its windows cover, and convolves them without padding. In the result a split spatial
    dimension is still two, [devices, outputs on each], for the caller to merge.
    """
    axes = [
        WindowAxis(
            dim=slide.dim,
            ways=slide.ways(x.graph.placement),
            span=slide.span,
            stride=slide.stride,
            padding=slide.overhang,
            output_size=slide.new_dim.size,
        )
        for slide in slides
    ]
    for axis in axes:
        x = axis.read(x)  # A later axis's halos include those of the earlier ones: the corners.
    product = ConvolutionProduct(
        batch_dims=batch_dims + [dim for axis in axes for dim in axis.device_dims],
        input_dims=[axis.read_dim for axis in axes],
        output_dims=[axis.output_dim for axis in axes],
        window_dims=[slide.window_dim for slide in slides],
        group_dims=grouping.dims,
        group_inputs=grouping.inputs,
        group_outputs=grouping.outputs,
        strides=[slide.stride for slide in slides],
        dilations=[slide.dilation for slide in slides],
    )
    y = product.compute(Operand.OUTPUT, {Operand.INPUT: x, Operand.KERNEL: kernel})
    return _ready_to_join(y, batch_dims, axes, product.output_dims, grouping)


def _convolve_transposed(
    x: mtf.Tensor,
    kernel: mtf.Tensor,
    batch_dims: list[mtf.Dimension],
    slides: Sequence[_Slide],
    grouping: _Grouping,
) -> mtf.Tensor:
    """The transposed convolution of `x`, whose spatial dimensions may be split over devices.

    `slides` has the settings of each spatial dimension. Each device fetches the inputs that reach
    its outputs, computes a plain convolution's input gradient with them as the output gradient, and
    crops that to its own outputs. In the result a split spatial dimension is still two,
    [devices, outputs on each], for the caller to merge.
    """
    axes = [_inputs_in_reach(slide, x.graph.placement) for slide in slides]
    fetched_dims = []
    covered_dims = []
    for slide, axis in zip(slides, axes, strict=True):
        fetched = mtf.Dimension(f"_fetched_{slide.dim.name}", axis.read_dim.size)
        x = mtf.replace_dimensions(axis.read(x), axis.read_dim, fetched)
        fetched_dims.append(fetched)
        covered_size = (fetched.size - 1) * slide.stride + max(slide.span, slide.stride)
        covered_dims.append(mtf.Dimension(f"{ops.WINDOW_INPUT}{slide.dim.name}", covered_size))
    product = ConvolutionProduct(
        batch_dims=batch_dims + [dim for axis in axes for dim in axis.device_dims],
        input_dims=covered_dims,
        output_dims=fetched_dims,
        window_dims=[slide.window_dim for slide in slides],
        group_dims=grouping.dims,
        group_inputs=grouping.outputs,
        group_outputs=grouping.inputs,
        strides=[slide.stride for slide in slides],
        dilations=[slide.dilation for slide in slides],
    )
    y = product.compute(Operand.INPUT, {Operand.OUTPUT: x, Operand.KERNEL: kernel})
    for slide, axis, covered in zip(slides, axes, covered_dims, strict=True):
        start = axis.padding * slide.stride + slide.overhang
        y = mtf.slice(y, start, slide.new_dim.size // axis.ways, covered.name)
    kept_dims = [y.shape.get_dim_by_name(dim.name) for dim in covered_dims]
    return _ready_to_join(y, batch_dims, axes, kept_dims, grouping)


def _inputs_in_reach(slide: _Slide, placement: Placement) -> WindowAxis:
    """Describes which inputs a device needs along one dimension of a transposed convolution.

    The result's `read` fetches the device's own inputs, and the neighbouring ones before and after
    them whose windows overlap the device's outputs.
    """
    ways = slide.ways(placement)
    before = after = 0
    if ways > 1:
        before = (slide.span - 1 - slide.overhang) // slide.stride
        after = -(-slide.overhang // slide.stride)
    return WindowAxis(
        dim=slide.dim,
        ways=ways,
        span=before + 1 + after,
        stride=1,
        padding=before,
        output_size=slide.dim.size,
    )


def _ready_to_join(
    y: mtf.Tensor,
    batch_dims: list[mtf.Dimension],
    axes: Sequence[WindowAxis],
    local_dims: Sequence[mtf.Dimension],
    grouping: _Grouping,
) -> mtf.Tensor:
    """Transposes a convolution's output, so that one reshape can merge the devices' parts.

    `local_dims` are one device's outputs along each of `axes`. Each goes just after the dimension
    that counts that axis's devices, with `batch_dims` first and the channels last.
    """
    dims = list(batch_dims)
    for axis, local_dim in zip(axes, local_dims, strict=True):
        dims += [*axis.device_dims, local_dim]
    return in_order(y, mtf.Shape([*dims, *grouping.dims, grouping.outputs]))


def _check_input(x: object, name: object, subject: str) -> None:
    """Refuses a kernel's `name` that is no text, or an `x` that is no tensor of floats.

    `subject` is what the message calls the convolution.
    """
    if not (isinstance(name, str) and name):
        raise UserError(f"The second argument of convolution is its kernel's name, not {name!r}.")
    if not (isinstance(x, mtf.Tensor) and x.dtype.is_floating):
        raise UserError(f"The input of {subject} must be an mtf tensor of floats, not {x!r}.")


def _spatial_dimensions(x: mtf.Tensor, given: Any, subject: str) -> list[mtf.Dimension]:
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


def _check_channels(x: mtf.Tensor, channels: object, groups: int, subject: str) -> None:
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


def _slides(
    dims: Sequence[mtf.Dimension],
    window: int | Sequence[int],
    stride: int | Sequence[int],
    dilation: int | Sequence[int],
    padding: str | Sequence[str],
    transposed: bool,
    subject: str,
) -> list[_Slide]:
    """Checks a convolution's settings, and returns one `_Slide` of them for each of `dims`.

    Each setting is one value, or one for each dimension. `subject` is what error messages call the
    convolution.
    """
    windows = _for_each_dimension(window, len(dims), f"The window of {subject}")
    strides = _for_each_dimension(stride, len(dims), f"The stride of {subject}")
    dilations = _for_each_dimension(dilation, len(dims), f"The dilation of {subject}")
    paddings = _for_each_dimension(padding, len(dims), f"The padding of {subject}")
    slides = [
        _Slide(dim, windows[axis], strides[axis], dilations[axis], paddings[axis], transposed)
        for axis, dim in enumerate(dims)
    ]
    for slide in slides:
        check_count(f"The window of {subject}", slide.window)
        check_count(f"The stride of {subject}", slide.stride)
        check_count(f"The dilation of {subject}", slide.dilation)
        check_choice(f"The padding of {subject}", slide.padding, _PADDINGS)
    return slides


def _check_output_size(slide: _Slide, placement: Placement, subject: str) -> None:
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
