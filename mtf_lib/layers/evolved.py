"""The sublayers that the Evolved Transformer (So et al., 2019) adds."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import Normal, scope, weight
from mtf_lib.layers.context import Context, Output, State
from mtf_lib.layers.feed_forward import ACTIVATIONS
from mtf_lib.layers.linear import linear
from mtf_lib.layers.norms import LayerNorm, Norm
from mtf_lib.layers.taps import taps
from mtf_lib.system.checks import check_choice
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, InstanceOf, Positive, Rate, Settings, Whole

MAX_WINDOW = 256


@dataclass(frozen=True)
class GatedLinearUnit:
    """`(x W_value + b) * sigmoid(x W_gate + c)`."""

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Maps [..., d_model] to the same: one linear map, gated by the sigmoid of another."""
        d_model = x.shape[-1]
        units = mtf.Dimension("_units", d_model.size)
        value = linear(x, "value", [d_model], [units], use_bias=True)
        gate = linear(x, "gate", [d_model], [units], use_bias=True)
        return Output(mtf.reshape(value * mtf.sigmoid(gate), x.shape))


@dataclass(frozen=True)
class ConvolutionBranch(Settings):
    """A convolution within an example: over the last `window` tokens, or in an encoder around each.

    Attributes:
        width: Its outputs, as a multiple of `d_model`.
        separable: Each feature is convolved by itself, and then they are mixed.
    """

    window: Annotated[int, Whole(most=MAX_WINDOW)] = 1
    width: Positive = 1.0
    _: KW_ONLY
    separable: bool = False
    activation: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation:
            check_choice("ConvolutionBranch.activation", self.activation, ACTIVATIONS)

    def output_size(self, d_model: mtf.Dimension) -> int:
        """The convolution's number of output features: `width` times `d_model`, and at least 1."""
        return max(round(self.width * d_model.size), 1)

    def __call__(
        self, x: mtf.Tensor, outputs: mtf.Dimension, context: Context, state: State
    ) -> Output:
        """Convolves along the sequence within each example, [..., features] to [..., outputs].

        A causal model reads the last `window` tokens, and any other a window around each token. The
        state for decoding is the last `window - 1` inputs.
        """
        inputs, state = taps(x, self.window, context, state)
        y = self._convolve(inputs, outputs)
        if self.activation:
            y = ACTIVATIONS[self.activation](y)
        return Output(y, state)

    def _convolve(self, inputs: list[mtf.Tensor], outputs: mtf.Dimension) -> mtf.Tensor:
        """Applies a full or depthwise-separable convolution kernel, giving [..., outputs].

        `inputs` are `window` shifted copies of the input, [..., features], the latest token first.
        """
        latest = inputs[0]
        features = latest.shape[-1]
        window = mtf.Dimension("_window", self.window)
        if not self.separable:
            stacked = mtf.stack(inputs, window.name, latest.shape.ndims - 1)
            return linear(stacked, "kernel", [window, features], [outputs], use_bias=True)
        initializer = Normal(self.window**-0.5)
        kernel = weight(latest.mesh, "taps", [window, features], initializer, latest.dtype)
        terms = [x * tap for x, tap in zip(inputs, mtf.unstack(kernel, window), strict=True)]
        return linear(mtf.add_n(terms), "kernel", [features], [outputs], use_bias=True)


@dataclass(frozen=True)
class ConvolutionalFeedForward(Settings):
    """A feed-forward layer whose first map is a convolution over `window` tokens."""

    d_ff: Count
    window: Annotated[int, Whole(most=MAX_WINDOW)] = 9
    _: KW_ONLY
    dropout_rate: Rate = 0.0

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Maps [..., d_model] to the same, through `d_ff` ReLU units."""
        d_ff = mtf.Dimension("d_ff", self.d_ff)
        hidden = ConvolutionBranch(self.window, activation="relu")(x, d_ff, context, state)
        y = context.dropout(hidden.value, self.dropout_rate)
        return Output(linear(y, "output", [d_ff], [x.shape[-1]], use_bias=True), hidden.state)


def _pad_features(x: mtf.Tensor, features: mtf.Dimension) -> mtf.Tensor:
    """Turns the last dimension of `x` into `features`, by adding zeros at its end."""
    old_features = x.shape[-1]
    missing = features.size - old_features.size
    if missing > 0:
        x = mtf.pad(x, [0, missing], old_features.name)
    return mtf.reshape(x, [*x.shape.dims[:-1], features])


@dataclass(frozen=True)
class BranchedConvolutions(Settings):
    """`merge(norm(wide(x) + narrow(x)))`. The narrower of two terms is filled up with zeros.

    The outputs of `wide` are the dimension `d_ff`.

    Attributes:
        wide: The first of two convolutions that read the input.
        narrow: The second. Its result is added to the first one's.
        merge: The convolution that reads their normalized sum.
    """

    wide: Annotated[ConvolutionBranch, InstanceOf(ConvolutionBranch)]
    narrow: Annotated[ConvolutionBranch, InstanceOf(ConvolutionBranch)]
    merge: Annotated[ConvolutionBranch, InstanceOf(ConvolutionBranch)]
    _: KW_ONLY
    norm: Norm = LayerNorm()
    dropout_rate: Rate = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.narrow.width > self.wide.width or self.merge.width > 1:
            raise UserError(
                "In BranchedConvolutions, `narrow` is at most as wide as `wide`, and `merge` has a "
                "width of at most 1."
            )

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Computes the Evolved Transformer's convolutions, `merge(norm(wide(x) + narrow(x)))`.

        It maps [..., d_model] to the same, padding narrower results with zeros. The state for
        decoding is the three convolutions' recent inputs, in one tuple.
        """
        d_model = x.shape[-1]
        new_state: list[mtf.Tensor] = []

        def convolve(
            name: str, branch: ConvolutionBranch, y: mtf.Tensor, outputs_name: str
        ) -> mtf.Tensor:
            """Applies one convolution, with the next part of `state`, and keeps its new state."""
            start = len(new_state)
            branch_state = state[start : start + branch.window - 1]
            outputs = mtf.Dimension(outputs_name, branch.output_size(d_model))
            with scope(name):
                output = branch(y, outputs, context, branch_state)
            new_state.extend(output.state)
            return output.value

        wide = context.dropout(convolve("wide", self.wide, x, "d_ff"), self.dropout_rate)
        narrow = context.dropout(convolve("narrow", self.narrow, x, "_narrow"), self.dropout_rate)
        with scope("inner_norm"):
            y = self.norm(wide + _pad_features(narrow, wide.shape[-1]))
        merged = convolve("merge", self.merge, y, "_narrow")
        return Output(_pad_features(merged, d_model), tuple(new_state))
