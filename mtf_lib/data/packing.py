"""Which pieces of which documents share a row.

A document is cut into full rows and a remainder. The remainders are packed by best fit, longest
first. That is worked out for all pieces of one size at once, so it takes no longer for a billion
documents than for a million.
"""

import bisect
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mtf_lib.data.corpus import Corpus
from mtf_lib.system.cache import cached

# A change to the rows that a corpus gives must raise this, since runs resume by row number.
VERSION = 1


class _Run(NamedTuple):
    """Pieces of one size that a group of rows shares out, `per_row` to each row.

    Row k gets those from number `first + k * per_row` on, counting all pieces from the shortest.
    """

    first: int
    per_row: int


@dataclass(frozen=True)
class _RowGroup:
    """A number of rows that hold pieces of the same sizes, one run for each size."""

    rows: int
    runs: tuple[_Run, ...] = ()

    def without_first(self, rows: int) -> "_RowGroup":
        """The group that is left when its first `rows` rows are split off."""
        runs = tuple(_Run(first + rows * per_row, per_row) for first, per_row in self.runs)
        return _RowGroup(self.rows - rows, runs)


class _OpenGroup(NamedTuple):
    """A group of rows, each of which has `room` for more tokens."""

    room: int
    group: _RowGroup


def _best_fit(counts: np.ndarray, length: int, margin: int = 0) -> list[_RowGroup]:
    """Packs `counts[size]` pieces of each size into rows of `length`, longest pieces first.

    Pieces go into the rows with the least room that still fits them, or else into new rows. Each
    takes `margin` more places than its size.
    """
    pieces_up_to = np.cumsum(counts).tolist()
    room_of = operator.attrgetter("room")
    by_room: list[_OpenGroup] = []
    sizes = np.flatnonzero(counts[1:]) + 1
    for size in reversed(sizes):
        unplaced = int(counts[size])
        space = size + margin
        while unplaced:
            index = bisect.bisect_left(by_room, space, key=room_of)
            are_new_rows = index == len(by_room)
            room, group = (length, _RowGroup(unplaced)) if are_new_rows else by_room.pop(index)
            per_row = min(int(room // space), unplaced)
            rows = min(group.rows, unplaced // per_row)
            run = _Run(first=pieces_up_to[size] - unplaced, per_row=per_row)
            filled = _RowGroup(rows, (*group.runs, run))
            bisect.insort(by_room, _OpenGroup(room - per_row * space, filled), key=room_of)
            if not are_new_rows and rows < group.rows:
                bisect.insort(by_room, _OpenGroup(room, group.without_first(rows)), key=room_of)
            unplaced -= rows * per_row
    return [entry.group for entry in by_room]


class Packing:
    """Rows of `length` that hold each of the corpus's tokens in `span` once.

    The full rows come first, in the order of their documents. The packed remainders follow.
    """

    def __init__(self, corpus: Corpus, length: int, span: range, margin: int = 0) -> None:
        """Cuts each document in `span` into full rows and a remainder, and packs the remainders.

        The arrays that say where each document is cut are kept in the cache, and mapped from there.
        Each piece takes `margin` more places of its row, for tokens that are put around it.
        """
        row_length = length
        length -= margin

        def fill(folder: Path) -> None:
            """Writes the arrays of a new entry of the cache into `folder`."""
            ends = corpus.document_ends()
            inside = ends[(span.start < ends) & (ends < span.stop)]
            bounds = np.concatenate([[span.start], inside, [span.stop]])
            full_rows, remainders = np.divmod(np.diff(bounds), length)
            # Document d runs from bounds[d] to bounds[d + 1].
            np.save(folder / "bounds", bounds)
            np.save(folder / "full_rows_before", np.concatenate([[0], np.cumsum(full_rows)]))
            # The documents in order of their remainders' sizes, and how many have each size.
            np.save(folder / "by_remainder", np.argsort(remainders, kind="stable"))
            np.save(folder / "counts", np.bincount(remainders))

        self.key = f"{VERSION}-{corpus.fingerprint}-{span.start}-{span.stop}-{length}"
        folder = cached("packings", self.key, fill)

        def load(name: str) -> np.ndarray:
            return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))

        self._bounds = load("bounds")
        self._full_rows_before = load("full_rows_before")
        self._by_remainder = load("by_remainder")
        self._length = length
        self._groups = _best_fit(load("counts"), row_length, margin)
        num_full_rows = self._full_rows_before[-1]
        row_counts = [num_full_rows, *(group.rows for group in self._groups)]
        # The first row of each group, and last the number of all rows.
        self._group_starts: list[int] = np.cumsum(row_counts).tolist()

    def __len__(self) -> int:
        return self._group_starts[-1]

    def pieces(self, row: int) -> list[tuple[int, int]]:
        """The start and stop, in the corpus, of each piece of a row.

        A piece is a document, or a part of one that was cut to fit.
        """
        group_number = bisect.bisect_right(self._group_starts, row) - 1
        if group_number < 0:  # It is a full row.
            document = np.searchsorted(self._full_rows_before, row, side="right") - 1
            start = self._bounds[document] + (row - self._full_rows_before[document]) * self._length
            return [(int(start), int(start) + self._length)]
        row_in_group = row - self._group_starts[group_number]
        pieces = []
        for first, per_row in self._groups[group_number].runs:
            for document in self._by_remainder[first + row_in_group * per_row :][:per_row]:
                start, stop = self._bounds[document : document + 2].tolist()
                remainder = (stop - start) % self._length
                pieces.append((stop - remainder, stop))
        return pieces
