"""Cells that lists describe, from the search space of the Evolved Transformer (So et al., 2019)."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.variables import Normal, scope, weight
from mtf_lib.layers.attention.full import CrossAttention, SelfAttention
from mtf_lib.layers.context import Context, Output, State
from mtf_lib.layers.evolved import ConvolutionBranch, GatedLinearUnit
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.layers.taps import taps
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import CountOrZero, InstanceOf, OneOf, Positive, Rate, Settings

# A number is a window, or for attention the heads.
LAYERS = (
    *("nothing", "identity", "dense", "gated_linear_unit", "convolution_3"),
    *(f"separable_{window}" for window in (3, 5, 7, 9, 11)),
    *(f"{kind}_{window}" for kind in ("depthwise", "dilated") for window in (3, 5, 7)),
    *(f"lightweight_{window}" for window in (3, 5, 7, 15)),
    *("attention", "attention_4", "attention_8", "attention_16", "cross_attention"),
)
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": mtf.relu,
    "leaky_relu": mtf.leaky_relu,
    "swish": mtf.swish,
}
COMBINERS = ("add", "multiply", "join")
_Combiner = Annotated[str, OneOf(*COMBINERS)]
_DILATION = 2
# In a lightweight convolution, this many features share their taps.
_SHARING = 4
_WHOLE = "_features"


def _whole(x: mtf.Tensor) -> mtf.Tensor:
    return mtf.rename_dimension(x, x.shape[-1].name, _WHOLE)


def _widened(x: mtf.Tensor, size: int, filler: float) -> mtf.Tensor:
    """`x` with `size` features, of which any new ones are `filler`."""
    missing = size - x.shape[-1].size
    return mtf.pad(_whole(x) - filler, [0, missing], _WHOLE) + filler if missing else _whole(x)


def _combined(terms: Sequence[mtf.Tensor], combiner: str) -> mtf.Tensor:
    """Their sum, their product, or all their features. A narrower term changes only its own."""
    if len(terms) > 1 and combiner == "join":
        return join(terms, _WHOLE)
    if len({x.shape[-1] for x in terms}) > 1:
        size = max(x.shape[-1].size for x in terms)
        terms = [_widened(x, size, float(combiner == "multiply")) for x in terms]
    return functools.reduce(mtf.multiply if combiner == "multiply" else mtf.add, terms)


@dataclass(frozen=True)
class CellBranch(Settings):
    """Reads an earlier state of its cell, through a norm, a layer and an activation.

    Attributes:
        layer: A number in its name is a window, or for attention the heads.
        state: 0 is the cell's input, and n the result of its nth block.
        normalized: A layer norm comes first.
        width: The outputs of a dense layer or of a convolution that mixes features, as a multiple
            of `d_model`. Other layers keep the width.
    """

    layer: Annotated[str, OneOf(*LAYERS)] = "nothing"
    state: CountOrZero = 0
    _: KW_ONLY
    normalized: bool = False
    width: Positive = 1.0
    activation: Annotated[str, OneOf(*ACTIVATIONS)] = "none"


@dataclass(frozen=True)
class CellBlock(Settings):
    """Two branches, and how their results become one.

    Attributes:
        left: One branch.
        right: The other.
        combiner: 'join' puts their features side by side.
    """

    left: Annotated[CellBranch, InstanceOf(CellBranch)] = CellBranch()
    right: Annotated[CellBranch, InstanceOf(CellBranch)] = CellBranch()
    combiner: _Combiner = "add"


@dataclass(frozen=True)
class Cell(Settings):
    """Blocks, each of which adds a state. The states that no branch reads make the result.

    A cell has only the residual connections that its branches make. See `NoResidual`.

    Attributes:
        blocks: Block n gives state n.
        combiner: How the unread states become one.
        attention: The settings of each branch whose layer is an attention.
        cross_attention: The same for 'cross_attention'.
    """

    blocks: Sequence[Annotated[CellBlock, InstanceOf(CellBlock)]]
    _: KW_ONLY
    combiner: _Combiner = "add"
    attention: Annotated[SelfAttention, InstanceOf(SelfAttention)] = SelfAttention(
        8, 64, scale_logits=True
    )
    cross_attention: Annotated[CrossAttention, InstanceOf(CrossAttention)] = CrossAttention(
        8, 64, scale_logits=True
    )
    dropout_rate: Rate = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for number, block in enumerate(self.blocks, 1):
            if max(block.left.state, block.right.state) >= number:
                raise UserError(
                    f"Block {number} of a Cell can read only the states below {number}."
                )

    def _attend(self, layer: str, x: mtf.Tensor, context: Context, earlier: Iterator) -> Output:
        attention = self.cross_attention if layer == "cross_attention" else self.attention
        if layer[-1].isdecimal():
            heads = int(layer.rpartition("_")[2])
            d_kv = max(attention.num_heads * attention.d_kv // heads, 1)
            attention = replace(attention, num_heads=heads, d_kv=d_kv)
        return attention(
            x, context, tuple(itertools.islice(earlier, 1 if attention.shared_kv else 2))
        )

    def _convolve(
        self, layer: str, x: mtf.Tensor, outputs: mtf.Dimension, context: Context, earlier: Iterator
    ) -> Output:
        kind, _, size = layer.partition("_")
        window = int(size or 1)
        dilation = _DILATION if kind == "dilated" else 1
        state = tuple(itertools.islice(earlier, (window - 1) * dilation))
        if kind in ("dense", "convolution", "separable"):
            return ConvolutionBranch(window, separable=kind == "separable")(
                x, outputs, context, state
            )
        inputs, state = taps(x, window, context, state, dilation)
        features, places = x.shape[-1], mtf.Dimension("_window", window)
        stacked = mtf.stack(inputs, places.name, x.shape.ndims - 1)
        if kind == "dilated":
            return Output(
                linear(stacked, "kernel", [places, features], [outputs], use_bias=True), state
            )
        if kind == "depthwise":
            kernel = weight(x.mesh, "taps", [places, features], Normal(window**-0.5), x.dtype)
        else:
            groups = mtf.Dimension("_tap_groups", -(-features.size // _SHARING))
            shares = mtf.softmax(weight(x.mesh, "taps", [places, groups], Normal(1.0)), places)
            group = mtf.floordiv(ops.indices(x.mesh, features), _SHARING)
            kernel = mtf.cast(
                mtf.einsum([shares, mtf.one_hot(group, groups)], [places, features]), x.dtype
            )
        return Output(mtf.reduce_sum(stacked * kernel, output_shape=x.shape), state)

    def _branch(
        self,
        branch: CellBranch,
        x: mtf.Tensor,
        d_model: mtf.Dimension,
        context: Context,
        earlier: Iterator,
    ) -> Output:
        """`earlier` yields the cell's decoding state, of which the branch takes its own part."""
        if branch.normalized:
            with scope("norm"):
                x = LayerNorm()(x)
        if branch.layer == "identity":
            return Output(ACTIVATIONS[branch.activation](x))
        size = max(round(branch.width * d_model.size), 1)
        outputs = mtf.Dimension("d_ff" if branch.width > 1 else "_outputs", size)
        # Only a map from `d_ff` to a narrower result can read split features.
        if not (branch.layer == "dense" and x.shape[-1].name == "d_ff" != outputs.name):
            x = _whole(x)
        if "attention" in branch.layer:
            output = self._attend(branch.layer, x, context, earlier)
        elif branch.layer == "gated_linear_unit":
            output = GatedLinearUnit()(x, context)
        else:
            output = self._convolve(branch.layer, x, outputs, context, earlier)
        y = ACTIVATIONS[branch.activation](output.value)
        return Output(context.dropout(y, self.dropout_rate), output.state)

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Maps [..., d_model] to the same. A wider result is projected, a narrower filled up."""
        d_model = x.shape[-1]
        earlier = iter(state)
        states = [x]
        unread = {0}
        new_state: State = ()
        for number, block in enumerate(self.blocks, 1):
            terms = []
            for side, branch in ("left", block.left), ("right", block.right):
                if branch.layer != "nothing":
                    with scope(f"block_{number}/{side}"):
                        output = self._branch(
                            branch, states[branch.state], d_model, context, earlier
                        )
                    terms.append(output.value)
                    new_state += tuple(output.state)
                    unread.discard(branch.state)
            states.append(_combined(terms, block.combiner) if terms else mtf.zeros_like(x))
            unread |= {number} if terms else set()
        y = _whole(_combined([states[number] for number in sorted(unread)], self.combiner))
        if y.shape[-1].size > d_model.size:
            return Output(linear(y, "narrowing", [y.shape[-1]], [d_model]), new_state)
        return Output(
            mtf.rename_dimension(_widened(y, d_model.size, 0.0), _WHOLE, d_model.name), new_state
        )
