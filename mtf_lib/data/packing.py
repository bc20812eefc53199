"""Which pieces of which documents share a row.

A document is cut into full rows and a remainder. The remainders are packed by best fit, longest
first. That is worked out for all pieces of one size at once, so it takes no longer for a billion
documents than for a million.
"""

import bisect
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mtf_lib.data.corpus import Corpus
from mtf_lib.system.cache import cached

# A change to the rows that a corpus gives must raise this, since runs resume by row number.
VERSION = 1


@dataclass(frozen=True)
class _Group:
    """Rows that are filled alike.

    For each run (first, copies), row k holds `copies` pieces from number `first + k * copies` on,
    counting the pieces from the shortest.
    """

    rows: int
    runs: tuple[tuple[int, int], ...] = ()

    def without_first(self, rows: int) -> "_Group":
        runs = tuple((first + rows * copies, copies) for first, copies in self.runs)
        return _Group(self.rows - rows, runs)


def _best_fit(counts: np.ndarray, length: int) -> list[_Group]:
    """Packs `counts[size]` pieces of each size."""
    ends = np.cumsum(counts).tolist()
    by_room: list[tuple[int, _Group]] = []
    for size in reversed(np.flatnonzero(counts[1:]) + 1):
        left = int(counts[size])
        while left:
            at = bisect.bisect_left(by_room, size, key=lambda entry: entry[0])
            room, group = by_room.pop(at) if at < len(by_room) else (length, _Group(left))
            copies = min(int(room // size), left)
            rows = min(group.rows, left // copies)
            filled = _Group(rows, (*group.runs, (ends[size] - left, copies)))
            bisect.insort(by_room, (room - copies * size, filled), key=lambda entry: entry[0])
            if group.runs and rows < group.rows:
                bisect.insort(
                    by_room, (room, group.without_first(rows)), key=lambda entry: entry[0]
                )
            left -= rows * copies
    return [group for _, group in by_room]


class Packing:
    """Rows of `length` that hold each of the corpus's tokens in `span` once."""

    def __init__(self, corpus: Corpus, length: int, span: range) -> None:
        def fill(folder: Path) -> None:
            ends = corpus.document_ends()
            inside = ends[(span.start < ends) & (ends < span.stop)]
            bounds = np.concatenate([[span.start], inside, [span.stop]])
            full, rest = np.divmod(np.diff(bounds), length)
            np.save(folder / "bounds", bounds)
            np.save(folder / "full_rows_before", np.concatenate([[0], np.cumsum(full)]))
            np.save(folder / "by_remainder", np.argsort(rest, kind="stable"))
            np.save(folder / "counts", np.bincount(rest))

        self.key = f"{VERSION}-{corpus.fingerprint}-{span.start}-{span.stop}-{length}"
        folder = cached("packings", self.key, fill)
        self._bounds, self._full_rows_before, self._by_remainder, counts = (
            np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
            for name in ("bounds", "full_rows_before", "by_remainder", "counts")
        )
        self._length = length
        self._groups = _best_fit(counts, length)
        sizes = [self._full_rows_before[-1], *(group.rows for group in self._groups)]
        self._group_starts: list[int] = np.cumsum(sizes).tolist()

    def __len__(self) -> int:
        return self._group_starts[-1]

    def pieces(self, row: int) -> list[tuple[int, int]]:
        """The start and stop, in the corpus, of each piece of a row."""
        number = bisect.bisect_right(self._group_starts, row) - 1
        if number < 0:
            document = np.searchsorted(self._full_rows_before, row, side="right") - 1
            start = self._bounds[document] + (row - self._full_rows_before[document]) * self._length
            return [(int(start), int(start) + self._length)]
        within = row - self._group_starts[number]
        pieces = []
        for first, copies in self._groups[number].runs:
            for document in self._by_remainder[first + within * copies :][:copies]:
                start, stop = self._bounds[document : document + 2].tolist()
                pieces.append((stop - (stop - start) % self._length, stop))
        return pieces
