"""Shuffle-exchange (Freivalds et al., 2019), and its residual form (Draguns et al., 2021)."""

import functools
import math
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ops import indices
from mtf_lib.core.rows import take_along
from mtf_lib.core.scan import scan
from mtf_lib.core.variables import Constant, scope, weight
from mtf_lib.layers.linear import linear
from mtf_lib.models.bases.aligned_model import AlignedModel
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.system.settings import Whole

_PAIR = mtf.Dimension("_pair", 2)
_EPSILON = 1e-6
# A residual switch starts by keeping this much, and its other term restores the variance.
_KEPT = 0.9
_RESIDUAL_SCALE = 0.25 * math.sqrt(1 - _KEPT**2)


def shuffle_order(place: mtf.Tensor, size: mtf.Tensor, inverse: bool) -> mtf.Tensor:
    """Where each place fetches from: its bits rotated left, or right. `size` is a power of 2."""
    if inverse:
        return mtf.floordiv(size * mtf.mod(place, 2) + place, 2)
    return mtf.mod(place * 2, size) + mtf.floordiv(place * 2, size)


def _dense(x: mtf.Tensor, name: str, *outputs: mtf.Dimension) -> mtf.Tensor:
    """An affine map of all the features of each pair, [..., _pair, channels]."""
    x = mtf.reshape(x, [*x.shape.dims[:-2], mtf.Dimension("_inputs", 2 * x.shape[-1].size)])
    return linear(x, name, [x.shape[-1]], outputs, use_bias=True)


@dataclass(frozen=True, kw_only=True)
class ShuffleExchange(AlignedModel):
    """Mixes n tokens in a number of steps that grows as log n, by switches between neighbours.

    Each input is filled up to its own power of 2, which decides its number of steps.

    Attributes:
        num_layers: Its blocks, each of shuffles and then of inverse shuffles.
        residual: A switch is a residual network with a norm along the input, and not a GRU.
    """

    num_layers: Annotated[int, Whole(most=4096)] = 2
    residual: bool = False

    def _gated_switch(self, pairs: mtf.Tensor) -> mtf.Tensor:
        """Keeps part of each pair, with half of its channels exchanged, and rewrites the rest."""
        channels = pairs.shape[-1]
        halves = []
        for half in range(_PAIR.size):
            reset = mtf.sigmoid(_dense(pairs, f"reset_{half}", _PAIR, channels) + 0.5)
            halves.append(mtf.tanh(_dense(reset * pairs, f"candidate_{half}", channels)))
        candidate = mtf.stack(halves, _PAIR.name, axis=2)
        other = mtf.stack(mtf.unstack(pairs, _PAIR)[::-1], _PAIR.name, axis=2)
        is_exchanged = mtf.less(indices(pairs.mesh, channels), channels.size // 2)
        swapped = pairs + (other - pairs) * mtf.cast(is_exchanged, pairs.dtype)
        keep = mtf.sigmoid(_dense(pairs, "update", _PAIR, channels) + 0.5)
        return candidate + keep * (swapped - candidate)

    def _residual_switch(self, pairs: mtf.Tensor, is_used: mtf.Tensor) -> mtf.Tensor:
        """Adds a feed-forward term, whose hidden units are normalized over the pairs."""
        _, length, _, channels = pairs.shape
        hidden = mtf.to_float(_dense(pairs, "input", mtf.Dimension("d_ff", 4 * channels.size)))
        shares = is_used / mtf.reduce_sum(is_used, reduced_dim=length)
        hidden -= mtf.reduce_sum(hidden * shares, reduced_dim=length)
        hidden *= mtf.rsqrt(
            mtf.reduce_sum(mtf.square(hidden) * shares, reduced_dim=length) + _EPSILON
        )
        outputs = [_PAIR, mtf.Dimension("_outputs", channels.size)]
        hidden = mtf.cast(mtf.gelu(hidden), pairs.dtype)
        term = mtf.reshape(
            linear(hidden, "output", [hidden.shape[-1]], outputs, use_bias=True), pairs.shape
        )
        start = Constant(math.log(_KEPT / (1 - _KEPT)))
        keep = weight(pairs.mesh, "keep", [_PAIR, channels], start, pairs.dtype, use="vector")
        return pairs * mtf.sigmoid(keep) + term * _RESIDUAL_SCALE

    def _switch(self, x: mtf.Tensor, size: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """Applies a switch to each pair of neighbours among the first `size` places of each row."""
        batch, length, channels = x.shape
        halved = mtf.Dimension("length", length.size // 2)
        pairs = mtf.reshape(x, [batch, halved, _PAIR, channels])
        if self.residual:
            is_used = mtf.greater(size, indices(x.mesh, halved) * 2)
            pairs = self._residual_switch(pairs, mtf.to_float(is_used))
        else:
            pairs = self._gated_switch(pairs)
        return forward.context.dropout(mtf.reshape(pairs, x.shape), self.dropout_rate)

    def transform(self, ids: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """The embedded input, through every block and a last switch."""
        length = ids.shape[-1]
        levels = mtf.Dimension("_levels", max((length.size - 1).bit_length(), 1))
        tokens = mtf.reduce_sum(mtf.to_int32(forward.is_real), reduced_dim=length)
        powers = [mtf.constant(ids.mesh, 2**level, dtype=ids.dtype) for level in range(levels.size)]
        power = mtf.stack(powers, levels.name)
        takes_step = mtf.to_int32(mtf.greater(mtf.maximum(tokens, 2), power))
        size = mtf.reduce_sum(takes_step * power, reduced_dim=levels) + 1
        place = indices(ids.mesh, mtf.Dimension("length", 2**levels.size))

        def step(order: mtf.Tensor, x: mtf.Tensor, _: None) -> tuple[mtf.Tensor, None]:
            return take_along(self._switch(x, size, forward), "length", order), None

        x = take_along(forward.masked(self.embed(ids, as_dim="channels")), length, place)
        for number in range(self.num_layers):
            for name, inverse in ("shuffles", False), ("inverse_shuffles", True):
                shuffle = functools.partial(step, shuffle_order(place, size, inverse))
                with scope(f"block_{number}/{name}"):
                    x, _ = scan(shuffle, x, None, levels, segment=takes_step)
        with scope("last_switch"):
            x = self._switch(x, size, forward)
        return take_along(x, "length", forward.context.tokens.position)
