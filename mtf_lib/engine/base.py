"""What every engine does: it takes rows at any time, and advances them a step at a time."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from mtf_lib.core.step import Step
from mtf_lib.engine.rows import Row
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.runners.base import Runner

_SHORTEST_PROMPT_SIZE = 32
# Much of the work holds Python's lock, so more would gain nothing.
_COMPILED_AT_ONCE = 2


@dataclass
class Counts:
    """What an engine has done since it was made.

    Attributes:
        read: Tokens that the model has read, without padding.
        reused: Tokens of prompts that it did not read, since the cache had them.
        restarts: Times that a row gave up its pages to an older one, and had to be read again.
        guessed: Tokens that were guessed, of which `accepted` were right.
    """

    steps: int = 0
    read: int = 0
    reused: int = 0
    restarts: int = 0
    guessed: int = 0
    accepted: int = 0


def prompt_sizes(model: TokenModel, longest: int) -> list[int]:
    """The lengths that a prompt is padded to, where it must be read whole."""
    if model.depends_on_padding:
        return [model.max_length]
    sizes = [longest]
    while sizes[0] // 4 >= _SHORTEST_PROMPT_SIZE:
        sizes.insert(0, sizes[0] // 4)
    return sizes


def least_holding(sizes: Iterable[int], count: int) -> int:
    """The least of `sizes` that is at least `count`."""
    return min(size for size in sizes if size >= count)


def left_padded(prompts: Sequence[Sequence[int]], length: int) -> dict[str, np.ndarray]:
    """The inputs `prompts` and `padding` of a step that reads whole prompts."""
    ids = np.zeros((len(prompts), length), np.int32)
    padding = np.array([length - len(prompt) for prompt in prompts], np.int32)
    for row, prompt in enumerate(prompts):
        ids[row, padding[row] :] = prompt
    return {"prompts": ids, "padding": padding}


class Engine(ABC):
    """Decodes rows with the weights that the runner holds. Any thread may add rows, or step.

    A row's tokens depend on its own prompt and settings, and never on the other rows.

    Attributes:
        length: The most tokens that the model reads of a row, and of its source.
        slots: The most rows that run at once. Others wait.
        batches_rows: One step serves all the running rows.
    """

    batches_rows: ClassVar[bool]

    def __init__(self, runner: Runner, length: int, slots: int) -> None:
        self._runner = runner
        self.length = length
        self.slots = slots
        self.counts = Counts()
        self._arrivals: deque[Row] = deque()
        self._waiting: deque[Row] = deque()
        self._stepping = threading.Lock()
        self._is_ready = False

    @abstractmethod
    def all_steps(self) -> Iterator[Step]:
        """Builds each step that it may ever run."""

    @property
    @abstractmethod
    def running(self) -> Collection[Row]:
        """The rows that have a slot."""

    @abstractmethod
    def _advance(self) -> None:
        """Gives free slots to waiting rows, and runs one step."""

    @abstractmethod
    def _release(self, row: Row) -> None:
        """Frees a running row's slot."""

    def forget(self) -> None:  # noqa: B027
        """Drops what it has kept of finished rows. Call it when the weights have changed."""

    def _warm_up(self) -> None:  # noqa: B027
        """Does now what would make the first steps slow."""

    def make_ready(self) -> None:
        """Compiles every step now. Otherwise each is compiled when it is first needed."""
        if self._is_ready:
            return
        with self._stepping:
            steps = list(self.all_steps())
            with ThreadPoolExecutor(_COMPILED_AT_ONCE) as threads:
                list(threads.map(self._runner.prepare, steps))
            self._warm_up()
            self._is_ready = True

    @property
    def waiting(self) -> int:
        """How many rows have no slot yet."""
        return len(self._arrivals) + len(self._waiting)

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, rows: Iterable[Row]) -> None:
        """Queues rows, which join at the next step that has room."""
        self._arrivals.extend(rows)

    def _retire(self) -> None:
        """Lets go of the rows that are done or cancelled, and tells them."""
        leaving = [x for x in (*self.running, *self._waiting) if x.is_done or x.is_cancelled]
        for row in leaving:
            if row in self.running:
                self._release(row)
            else:
                self._waiting.remove(row)
            row.leave()

    def step(self) -> None:
        """Advances the rows by one step. If that fails, the running ones end with its error."""
        with self._stepping:
            while self._arrivals:
                self._waiting.append(self._arrivals[0])
                self._arrivals.popleft()
            self._retire()
            if not self.is_busy:
                return
            try:
                self._advance()
                self.counts.steps += 1
            except BaseException as error:
                for row in self.running:
                    row.failure = error
                    row.is_done = True
                self._retire()
                self.forget()
                raise
            self._retire()

    def finish(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        """Adds rows, and steps until they are done. After each step it yields those that are.

        Leaving early cancels the rest.
        """
        self.add(rows)
        try:
            while rows:
                self.step()
                done = [row for row in rows if row.is_done]
                failure = next((row.failure for row in done if row.failure), None)
                if failure:
                    raise failure
                rows = [row for row in rows if row not in done] if done else rows
                yield done
        finally:
            for row in rows:
                row.cancel()
