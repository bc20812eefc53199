"""A recurrence over tokens, which reads whole rows, or in decoding one token of each."""

from collections.abc import Callable
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.scan import scan
from mtf_lib.layers.context import Context, State

RecurrentStep = Callable[[State, Any], tuple[State, mtf.Tensor]]


def recur(
    step: RecurrentStep,
    first: State,
    inputs: Any,
    context: Context,
    state: State = (),
    reverse: bool = False,
) -> tuple[State, mtf.Tensor]:
    """Runs `state, y = step(state, x)` along `length`, from `first` in each example.

    Given the `state` of decoding, it takes just one step from that. It returns the last state, and
    the outputs.
    """
    if state:
        new_state, y = step(state, inputs)
        pairs = zip(new_state, state, strict=True)
        return tuple(mtf.broadcast(new, old.shape) for new, old in pairs), y
    return scan(step, first, inputs, "length", segment=context.tokens.segment, reverse=reverse)
