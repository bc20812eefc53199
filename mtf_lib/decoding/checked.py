"""A model's decoder, with what it returns checked, since it may be a user's."""

from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.interfaces.decoder import Decoder, Prompts
from mtf_lib.layers.context import State
from mtf_lib.system.errors import UserError


class CheckedDecoder(Decoder):
    """Puts the dimensions of logits and states in the order that the decoding loops need."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def _unpack(self, method: str, result: Any, rows: mtf.Shape) -> tuple[mtf.Tensor, State]:
        """The logits, as [*rows, vocab], and the state, from what a method has returned.

        It raises if a user's decoder gave the wrong form. `method` is the name for that message,
        and `rows` the dimensions before `vocab`: the batch, and any beams.
        """
        name = f"{type(self._decoder).__name__}.{method}"
        logits, state = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
        is_state = isinstance(state, tuple | list) and all(isinstance(x, mtf.Tensor) for x in state)
        if not (isinstance(logits, mtf.Tensor) and is_state):
            raise UserError(f"{name} must return logits, and a state that is a tuple of tensors.")
        vocab = logits.shape - rows
        if vocab.dimension_names != ["vocab"] or (rows - logits.shape).dims:
            raise UserError(f"{name} must give logits of {rows} and `vocab`, not {logits.shape}.")
        return mtf.transpose(logits, rows + vocab), tuple(state or ())

    def prefill(self, prompts: Prompts) -> tuple[mtf.Tensor, State]:
        """The wrapped decoder's first logits, as [batch, vocab], and its state, both checked."""
        return self._unpack("prefill", self._decoder.prefill(prompts), prompts.padding.shape)

    def step(
        self, token: mtf.Tensor, generated: mtf.Tensor, state: State
    ) -> tuple[mtf.Tensor, State]:
        """The decoder's step, refused unless the state keeps its shapes and types.

        It reads each row's newest `token`, and gives the next one's logits and the new state.
        `generated` counts the new tokens so far, with `token`.
        """
        result = self._decoder.step(token, generated, state)
        logits, new_state = self._unpack("step", result, token.shape)
        before = [(set(x.shape), x.dtype) for x in state]
        if before != [(set(x.shape), x.dtype) for x in new_state]:
            raise UserError(
                f"{type(self._decoder).__name__}.step must keep the shapes and types of its state, "
                f"which went from {list(state)} to {list(new_state)}."
            )
        pairs = zip(new_state, state, strict=True)
        return logits, tuple(mtf.transpose(new, old.shape) for new, old in pairs)

    def reorder(self, state: State, parent: mtf.Tensor, generated: mtf.Tensor) -> State:
        """Gives each beam the state of its `parent`, in the wrapped decoder's own way.

        `parent`, [batch, beams], is the beam that each one extends. `generated` counts the new
        tokens so far.
        """
        return self._decoder.reorder(state, parent, generated)
