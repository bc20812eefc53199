"""Convolution along one, two or three dimensions, any of which a layout may split."""

from collections.abc import Sequence
from typing import NamedTuple

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.convolution_product import ConvolutionProduct, Operand
from mtf_lib.core.dimensions import in_order
from mtf_lib.core.layout import Placement
from mtf_lib.core.variables import Constant, weight
from mtf_lib.layers.convolution_arguments import (
    Slide,
    check_channels,
    check_input,
    check_output_size,
    checked_slides,
    spatial_dimensions,
)
from mtf_lib.layers.linear import matrix
from mtf_lib.layers.norms import with_unit_spectral_norm
from mtf_lib.layers.window_axis import WindowAxis
from mtf_lib.system.checks import check_switch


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
    gain: float = 1.0,
    spectral_norm: bool = False,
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
        gain: Scales the kernel's first values, as for `linear`.
        spectral_norm: Divides the kernel by its largest singular value, as a critic's often is.
    """
    subject = f"convolution '{name}'"
    check_input(x, name, subject)
    check_switch(f"The option `transposed` of {subject}", transposed)
    check_switch(f"The option `use_bias` of {subject}", use_bias)
    dims = spatial_dimensions(x, spatial_dims, subject)
    check_channels(x, channels, groups, subject)
    slides = checked_slides(dims, window, stride, dilation, padding, transposed, subject)
    placement = x.graph.placement
    placement.check_shapes([x.shape])
    for slide in slides:
        check_output_size(slide, placement, subject)

    *outer_dims, input_channels = x.shape.dims
    batch_dims = [dim for dim in outer_dims if dim not in dims]
    grouping = _grouping(input_channels, channels, groups, placement)
    window_dims = [slide.window_dim for slide in slides]
    kernel_inputs = [*window_dims, grouping.inputs]
    kernel = matrix(x.mesh, name, kernel_inputs, [channels], x.dtype, gain).as_tensor(after=x)
    if spectral_norm:
        kernel = with_unit_spectral_norm(kernel, name)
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
    slides: Sequence[Slide],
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
    slides: Sequence[Slide],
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


def _inputs_in_reach(slide: Slide, placement: Placement) -> WindowAxis:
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
