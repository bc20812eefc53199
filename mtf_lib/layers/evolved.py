"""The sublayers that the Evolved Transformer (So et al., 2019) adds."""

from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.variables import Normal, scope, weight
from mtf_lib.layers.context import Context, Output, State
from mtf_lib.layers.feed_forward import ACTIVATIONS
from mtf_lib.layers.linear import linear
from mtf_lib.layers.norms import LayerNorm, Norm
from mtf_lib.system.checks import (
    check_callable,
    check_choice,
    check_count,
    check_number,
    check_part,
    check_switches,
)
from mtf_lib.system.errors import UserError

MAX_WINDOW = 256


@dataclass(frozen=True)
class GatedLinearUnit:
    """`(x W_value + b) * sigmoid(x W_gate + c)`."""

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        outputs = mtf.Dimension("_units", x.shape[-1].size)
        value, gate = (
            linear(x, k, [x.shape[-1]], [outputs], use_bias=True) for k in ("value", "gate")
        )
        return Output(mtf.reshape(value * mtf.sigmoid(gate), x.shape))


@dataclass(frozen=True)
class ConvolutionBranch:
    """Along a token's own example: over its last `window` tokens, or in an encoder around it.

    Attributes:
        width: Its outputs, as a multiple of `d_model`.
        separable: Each feature is convolved by itself, and then they are mixed.
    """

    window: int = 1
    width: float = 1.0
    _: KW_ONLY
    separable: bool = False
    activation: str | None = None

    def __post_init__(self) -> None:
        check_switches(self)
        check_count("ConvolutionBranch.window", self.window, most=MAX_WINDOW)
        check_number("ConvolutionBranch.width", self.width, positive=True)
        check_choice("ConvolutionBranch.activation", self.activation or "relu", ACTIVATIONS)

    def outputs(self, d_model: mtf.Dimension) -> int:
        return max(round(self.width * d_model.size), 1)

    def _neighbours(self, x: mtf.Tensor, context: Context, state: State) -> list[mtf.Tensor]:
        """The latest first. Those of other examples are zeros."""
        tokens, ahead = context.tokens, 0 if context.causal else self.window // 2
        found = []
        for back in range(-ahead, self.window - ahead):
            if back == 0:
                found.append(x)
                continue
            is_own = mtf.greater_equal(tokens.position, back)
            if state:
                other = state[back - 1]
            else:
                length = x.shape.get_dim_by_name("length")
                other = mtf.shift(x, back, length, wrap=False)
                if back < 0:
                    is_own = mtf.equal(
                        mtf.shift(tokens.segment, back, length, False), tokens.segment
                    )
            found.append(ops.select(is_own, other, 0))
        return found

    def __call__(
        self, x: mtf.Tensor, outputs: mtf.Dimension, context: Context, state: State
    ) -> Output:
        """Its state is its last `window - 1` inputs."""
        features, near = x.shape[-1], self._neighbours(x, context, state)
        window = mtf.Dimension("_window", self.window)
        if self.separable:
            taps = weight(x.mesh, "taps", [window, features], Normal(self.window**-0.5), x.dtype)
            y = mtf.add_n([a * b for a, b in zip(near, mtf.unstack(taps, window), strict=True)])
            y = linear(y, "kernel", [features], [outputs], use_bias=True)
        else:
            y = mtf.stack(near, window.name, x.shape.ndims - 1)
            y = linear(y, "kernel", [window, features], [outputs], use_bias=True)
        kept = near[:-1] if context.cache_size else []
        if not state:
            kept = [ops.last(z, z.shape.get_dim_by_name("length")) for z in kept]
        return Output(ACTIVATIONS[self.activation](y) if self.activation else y, tuple(kept))


def _fitted(x: mtf.Tensor, features: mtf.Dimension) -> mtf.Tensor:
    """With zeros after its own features."""
    own = x.shape[-1]
    x = mtf.pad(x, [0, features.size - own.size], own.name) if own.size < features.size else x
    return mtf.reshape(x, [*x.shape.dims[:-1], features])


@dataclass(frozen=True)
class BranchedConvolutions:
    """`merge(norm(wide(x) + narrow(x)))`. The narrower of two terms is filled up with zeros.

    The outputs of `wide` are the dimension `d_ff`.
    """

    wide: ConvolutionBranch
    narrow: ConvolutionBranch
    merge: ConvolutionBranch
    _: KW_ONLY
    norm: Norm = LayerNorm()
    dropout_rate: float = 0.0

    def __post_init__(self) -> None:
        for setting in "wide", "narrow", "merge":
            check_part(f"BranchedConvolutions.{setting}", getattr(self, setting), ConvolutionBranch)
        check_callable("BranchedConvolutions.norm", self.norm, "x")
        check_number("BranchedConvolutions.dropout_rate", self.dropout_rate, below=1)
        if self.narrow.width > self.wide.width or self.merge.width > 1:
            raise UserError(
                "In BranchedConvolutions, `narrow` is at most as wide as `wide`, and `merge` has a "
                "width of at most 1."
            )

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        d_model, new_state = x.shape[-1], list[mtf.Tensor]()

        def convolved(name: str, y: mtf.Tensor, dimension: str) -> mtf.Tensor:
            layer: ConvolutionBranch = getattr(self, name)
            own = state[len(new_state) :][: layer.window - 1]
            with scope(name):
                found = layer(y, mtf.Dimension(dimension, layer.outputs(d_model)), context, own)
            new_state.extend(found.state)
            return found.value

        wide = context.dropout(convolved("wide", x, "d_ff"), self.dropout_rate)
        narrow = context.dropout(convolved("narrow", x, "_narrow"), self.dropout_rate)
        with scope("inner_norm"):
            y = self.norm(wide + _fitted(narrow, wide.shape[-1]))
        return Output(_fitted(convolved("merge", y, "_narrow"), d_model), tuple(new_state))
