"""The engine for a model that cannot be paged. Its rows take turns, a token each."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mtf_lib.core.step import Step
from mtf_lib.decoding.lone_steps import LoneSteps
from mtf_lib.engine.base import Engine, least_holding, left_padded, prompt_sizes
from mtf_lib.engine.rows import Row
from mtf_lib.runners.base import Arrays, Runner


@dataclass
class _Turn:
    """A running row's `prompts` and `padding`, its state, and how many steps it has had.

    Attributes:
        first: The position of the last token that the first step reads.
    """

    inputs: Arrays
    first: int
    steps: int = 0
    kept: dict[str, Any] = field(default_factory=dict)


class LoneEngine(Engine):
    """Runs a step for each row by itself, through the model's own `Decoder`."""

    batches_rows = False

    def __init__(self, runner: Runner, steps: LoneSteps, slots: int) -> None:
        super().__init__(runner, steps.new_tokens, slots)
        self._copies = runner.placement.ways("batch")
        self._sizes = prompt_sizes(steps.model, self.length)
        self._step = functools.cache(steps.step)
        self._turns: dict[Row, _Turn] = {}

    def all_steps(self) -> Iterator[Step]:
        return (self._step(size, is_first) for size in self._sizes for is_first in (True, False))

    @property
    def running(self) -> Collection[Row]:
        return self._turns.keys()

    def _release(self, row: Row) -> None:
        del self._turns[row]

    def _start(self, row: Row) -> _Turn:
        """Prepares a row's first step. A prompt that is scored is read a token at a time."""
        first = row.first_wanted
        prompt = row.source or row.ids[: first + 1]
        size = least_holding(self._sizes, len(prompt))
        return _Turn(left_padded([prompt] * self._copies, size), first)

    def _advance(self) -> None:
        while self._waiting and len(self._turns) < self.slots:
            row = self._waiting.popleft()
            self._turns[row] = self._start(row)
        for row, turn in self._turns.items():
            position = turn.first + turn.steps
            settings = row.inputs_after(position) | {"token": row.ids[position]}
            inputs = {name: np.full(self._copies, x) for name, x in settings.items()}
            inputs |= {**turn.inputs, "count": np.asarray(turn.steps)}
            step = self._step(turn.inputs["prompts"].shape[1], not turn.steps)
            row.take(position, self._runner.call_keeping(step, inputs, turn.kept), (0,))
            self.counts.read += 1 if turn.steps else turn.first + 1
            turn.steps += 1
