"""The inputs of a convolution over tokens, in packed rows and in decoding."""

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.layers.context import Context, State
from mtf_lib.layers.tokens import Tokens


def _neighbour(x: mtf.Tensor, distance: int, tokens: Tokens, state: State) -> mtf.Tensor:
    """For each token, `x` at `distance` tokens earlier, or zeros if that is outside its example.

    A negative distance looks ahead. In a decoding step `x` is one token of each row, and `state`
    holds the earlier inputs, the latest first.
    """
    if distance == 0:
        return x
    in_same_example = mtf.greater_equal(tokens.position, distance)
    if state:
        return ops.select(in_same_example, state[distance - 1], 0)
    length = x.shape.get_dim_by_name("length")
    if distance < 0:
        later_segment = mtf.shift(tokens.segment, distance, length, wrap=False)
        in_same_example = mtf.equal(later_segment, tokens.segment)
    return ops.select(in_same_example, mtf.shift(x, distance, length, wrap=False), 0)


def taps(
    x: mtf.Tensor, window: int, context: Context, state: State, dilation: int = 1
) -> tuple[list[mtf.Tensor], State]:
    """`window` shifted copies of `x`, the latest token first, and the state for decoding.

    A causal model reads the last tokens, and any other a window around each. The state is the last
    `(window - 1) * dilation` inputs.
    """
    ahead = 0 if context.causal else window // 2
    distances = [place * dilation for place in range(-ahead, window - ahead)]
    remembered = range((window - 1) * dilation if context.cache_size else 0)
    copies = {n: _neighbour(x, n, context.tokens, state) for n in sorted({*distances, *remembered})}
    still_needed = [copies[distance] for distance in remembered]
    # In the pass over the prompts, decoding is to go on from their end.
    if still_needed and not state:
        length = x.shape.get_dim_by_name("length")
        still_needed = [ops.last(earlier, length) for earlier in still_needed]
    return [copies[distance] for distance in distances], tuple(still_needed)
