"""Guessing the tokens that greedy decoding will give, so that one step can confirm several.

A wrong guess costs time, and never changes the text.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mtf_lib.core.step import Step
from mtf_lib.engine.lanes import Piece, Slot
from mtf_lib.engine.paged_model import PagedModel, Pick, first_places
from mtf_lib.layers.guess_heads import GuessHeads


class Guess(NamedTuple):
    """Asks for `wanted` guesses for a row, whose newest token was chosen at `place` of the step."""

    slot: Slot
    place: int
    wanted: int


class Guesser(ABC):
    """Fills in rows' `guesses`.

    Attributes:
        count: The most tokens that it guesses for a row.
        rows: The most rows of a lane that it guesses for. With more, the step is full without.
    """

    def __init__(self, count: int, rows: int) -> None:
        self.count = count
        self.rows = rows

    @abstractmethod
    def all_steps(self) -> Iterator[Step]:
        """Builds each step that it may ever run."""

    @abstractmethod
    def guess(self, lanes: Sequence[Sequence[Guess]]) -> None:
        """Guesses for some rows of each lane, just after the step that gave their newest token."""

    def forget(self) -> None:  # noqa: B027
        """Frees any cache of its own."""


class HeadsGuesser(Guesser):
    """Blockwise parallel decoding: the model's own further heads guess, all at once."""

    def __init__(self, model: PagedModel, heads: GuessHeads, count: int, rows: int) -> None:
        super().__init__(count, rows)
        self._model = model
        self._heads = GuessHeads(count, heads.d_ff)
        self._sizes = sorted({1, rows})

    def all_steps(self) -> Iterator[Step]:
        return (self._model.guessing_step(size, self._heads) for size in self._sizes)

    def guess(self, lanes: Sequence[Sequence[Guess]]) -> None:
        """Reads the guesses off the hidden states that the step has left."""
        picks = [[Pick(x.place) for x in guesses] for guesses in lanes]
        size = 1 if max(map(len, picks)) == 1 else self.rows
        tokens = self._model.guess(picks, size, self._heads)
        for lane, guesses in enumerate(lanes):
            for number, (slot, _, count) in enumerate(guesses):
                slot.guesses = tokens[lane, number, :count].tolist()


class DraftGuesser(Guesser):
    """A small model of the same vocabulary guesses, a token at a time (Leviathan et al., 2023).

    Its cache has the same pages as the large model's, so each row finds its own in both.
    """

    def __init__(self, draft: PagedModel, count: int, rows: int) -> None:
        super().__init__(count, rows)
        self._draft = draft

    def all_steps(self) -> Iterator[Step]:
        return self._draft.all_steps()

    def forget(self) -> None:
        self._draft.forget()

    def _catching_up(self, guesses: Sequence[Guess]) -> list[Piece]:
        """As much as one step holds of what the draft has not read of a lane's rows."""
        room = self._draft.sizes[-1]
        pieces = []
        for slot, _, _ in sorted(guesses, key=lambda x: len(x.slot.row.ids) - x.slot.drafted):
            ids = slot.row.ids[slot.drafted : slot.drafted + room]
            if ids:
                pieces.append(Piece(slot, slot.drafted, ids))
            room -= len(ids)
        return pieces

    def _encode(self, lanes: Sequence[Sequence[Guess]]) -> None:
        """Encodes the sources of the rows that are new to the draft."""
        new = [[x.slot for x in lane if x.slot.row.source and not x.slot.drafted] for lane in lanes]
        for slots in itertools.zip_longest(*new):
            self._draft.encode(slots)

    def _guess_next(self, lanes: Sequence[Sequence[Piece]]) -> None:
        """Reads pieces, and adds a guess to each row of which the draft has then read all."""
        self._draft.read(lanes)
        picks = [
            [
                Pick(first + len(x.ids) - 1)
                for first, x in zip(first_places(lane), lane, strict=True)
            ]
            for lane in lanes
        ]
        tokens = self._draft.choose(picks)["token"]
        for lane, pieces in enumerate(lanes):
            for number, (slot, start, ids) in enumerate(pieces):
                slot.drafted = start + len(ids)
                if slot.drafted >= len(slot.row.ids):
                    slot.guesses.append(int(tokens[lane, number]))

    def guess(self, lanes: Sequence[Sequence[Guess]]) -> None:
        """Reads what is new in each row, and then each of its own guesses in turn."""
        self._encode(lanes)
        pieces = [self._catching_up(guesses) for guesses in lanes]
        while any(pieces):
            self._guess_next(pieces)
            pieces = [
                [
                    Piece(slot, slot.drafted, slot.guesses[-1:])
                    for slot, _, count in guesses
                    if 0 < len(slot.guesses) < count
                ]
                for guesses in lanes
            ]
