"""One text on its way through the engine, and what it gives back."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.row_choice import ROW_INPUTS
from mtf_lib.runners.base import Arrays


class Token(NamedTuple):
    """An id. A row that is scored also gets its log-probability, and those of its `rivals`."""

    id: int
    log_prob: float | None = None
    rivals: tuple[tuple[int, float], ...] = ()


@dataclass(eq=False)
class Row:
    """A prompt with its own settings. The engine adds to `output` until it `is_done`.

    Attributes:
        prompt: The ids that the model reads first.
        budget: The most tokens to generate.
        seed: With `example` and each token's place in the output, the key of its noise.
        generated_before: Where that count of places starts.
        end_ids: Tokens that end the output, and are its last.
        also_allowed: A token that it may give, though the engine's rules ban it.
        source: What an encoder reads.
        rivals: How many of the likeliest tokens to report with each one. None scores nothing.
        scores_prompt: The prompt's tokens but the first are scored too, as `prompt_scores`.
        on_token: Is told of each new token, in the engine's thread. It returns True to stop.
        on_done: Is called there once the row is done, whatever the reason.
        reused: How many tokens of the prompt were in the cache already.
        failure: The error that has ended it, if one has.
    """

    prompt: Sequence[int]
    budget: int
    sampling: Sampling = Sampling(0)
    _: KW_ONLY
    seed: int = 0
    example: int = 0
    generated_before: int = 0
    end_ids: Collection[int] = ()
    also_allowed: int | None = None
    source: Sequence[int] = ()
    rivals: int | None = None
    scores_prompt: bool = False
    on_token: Callable[[Token], bool] = lambda _: False
    on_done: Callable[[], None] = lambda: None

    output: list[Token] = field(default_factory=list, init=False)
    prompt_scores: list[Token] = field(default_factory=list, init=False)
    reused: int = field(default=0, init=False)
    is_done: bool = field(default=False, init=False)
    is_cancelled: bool = field(default=False, init=False)
    failure: BaseException | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        # The prompt and then the output.
        self.ids = list(self.prompt)

    def cancel(self) -> None:
        """Has the engine drop it before the next step. Any thread may call this."""
        self.is_cancelled = True

    def leave(self) -> None:
        """Ends it, and calls `on_done`."""
        self.is_done = True
        on_done = self.on_done
        # Their owner refers to the row too, so both would wait for the garbage collector.
        del self.on_token, self.on_done
        on_done()

    @property
    def first_wanted(self) -> int:
        """The first position after which the next token is still to be scored or chosen."""
        scored = len(self.prompt_scores)
        return scored if self.scores_prompt and scored < len(self.prompt) - 1 else len(self.ids) - 1

    def inputs_after(self, position: int) -> dict[str, Any]:
        """The `ROW_INPUTS` that choose or score the token after `position`."""
        is_given = position + 1 < len(self.prompt)
        sampling = Sampling(0) if is_given or not self.sampling.temperature else self.sampling
        return {
            "seed": self.seed,
            "example": self.example,
            "generated": self.generated_before + position + 1 - len(self.prompt),
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "also_allowed": -1 if self.also_allowed is None else self.also_allowed,
            "given": self.prompt[position + 1] if is_given else -1,
            "is_scored": int(self.rivals is not None),
        }

    def take(self, position: int, choices: Arrays, place: tuple[int, ...]) -> None:
        """Takes the token after `position`, which is at that `place` of a step's `row_choices`."""
        token = Token(int(choices["token"][place]))
        if self.rivals is not None:
            own, *others = choices["log_probs"][place].tolist()
            rivals = zip(choices["rivals"][place][: self.rivals].tolist(), others, strict=False)
            token = Token(token.id, own, tuple(rivals))
        if position + 1 < len(self.prompt):
            self.prompt_scores.append(token)
        elif self.budget == 0:
            self.is_done = True
        else:
            self.ids.append(token.id)
            self.output.append(token)
            is_stopped = self.on_token(token)
            self.is_done = is_stopped or token.id in self.end_ids or len(self.output) == self.budget


def unused_rows(*shape: int) -> dict[str, np.ndarray]:
    """Arrays of that shape for `ROW_INPUTS`, in which no row is used yet."""
    return {
        name: np.full(shape, unused, np.float32 if isinstance(unused, float) else np.int32)
        for name, unused in ROW_INPUTS.items()
    }
