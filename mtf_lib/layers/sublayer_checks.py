"""Calling sublayers that a user may have written, with messages that name their mistakes."""

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.layers.context import Context, FixedState, Output, State, Sublayer
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Takes

IS_SUBLAYER = Takes("x", "context", "state")

_DECODING_ADVICE = (
    "While decoding, x has no `length` after the pass over the prompts, and a sublayer keeps "
    "what it needs of earlier tokens in its `state`. See docs/guides/python.md."
)


def check_output(name: str, output: object, x: mtf.Tensor) -> None:
    """Refuses a sublayer's result unless it is an `Output` that can be added to its input, `x`."""
    if isinstance(output, Output) and set(output.value.shape) <= set(x.shape):
        return
    actual = output.value.shape if isinstance(output, Output) else type(output).__name__
    raise UserError(f"Sublayer '{name}' must return mtf_lib.Output of {x.shape}, not {actual}.")


def _check_state_keeps_shapes(name: str, old: State, new: State) -> None:
    """Refuses a decoding step that changes the shapes of its state, which a loop cannot carry."""
    before = [x.shape for x in old]
    after = [x.shape for x in new]
    if before != after:
        raise UserError(
            f"Sublayer '{name}' cannot decode: its state must keep its shapes, but went from "
            f"{before} to {after}."
        )


def call_sublayer(
    name: str, sublayer: Sublayer, x: mtf.Tensor, context: Context, state: State
) -> Output:
    """Calls a sublayer, and while decoding turns its likely mistakes into errors that name it.

    A user's sublayer may have been written for whole sequences only. In a decoding step it must
    also keep the shapes of its `state`.
    """
    if context.cache_size is None:
        return sublayer(x, context, state)
    try:
        output = sublayer(x, context, state)
    except UserError:
        raise
    except (ValueError, LookupError, AssertionError) as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UserError(
            f"Sublayer '{name}' cannot decode {x.shape} ({cause}). {_DECODING_ADVICE}"
        ) from error
    if state and not isinstance(state, FixedState) and isinstance(output, Output):
        _check_state_keeps_shapes(name, state, output.state)
    return output
