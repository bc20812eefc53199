"""Several tasks in one stream, which can be entered at any position."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

from mtf_lib.data.features import Example
from mtf_lib.data.rows import Rows


class Mixture(Rows):
    """Tasks take turns as evenly as their weights allow, and each goes through its own epochs."""

    def __init__(self, parts: Mapping[str, Rows], weights: Sequence[float] | None = None) -> None:
        """Mixes the rows of `parts`, by task name, in proportion to `weights` or to their sizes."""
        self._parts = parts
        self.is_remote = any(x.is_remote for x in parts.values())
        exact = [Fraction(str(weight)) for weight in weights or map(len, parts.values())]
        # Each task's share of the places that the tasks before it have left.
        self._shares = [weight / sum(exact[number:]) for number, weight in enumerate(exact)]
        self.lengths = next(iter(parts.values())).lengths
        facts = [rows.fingerprint for rows in parts.values()], list(map(str, self._shares))
        self.fingerprint = f"mixture-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"

    @property
    def parts(self) -> Mapping[str, Rows]:
        """Each task's own rows, by its name, so that it can be evaluated apart."""
        return self._parts

    def __len__(self) -> int:
        return sum(map(len, self._parts.values()))

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterable[Example]:
        """The examples in one row, where the tasks' rows are numbered one task after another.

        `draw` seeds whatever is random about them.
        """
        for rows in self._parts.values():
            if row < len(rows):
                break
            row -= len(rows)
        return rows.examples(row, draw)

    def in_stream(self, position: int, seed: int) -> Iterable[Example]:
        """The examples of the row at `position` of the training stream that mixes the tasks.

        It finds the task whose turn that is, and takes that task's next row, as shuffled by `seed`.
        """
        for rows, share in zip(self._parts.values(), self._shares, strict=True):
            taken = math.floor(position * share)
            if math.floor((position + 1) * share) > taken:
                return rows.in_stream(taken, seed)
            position -= taken
        raise AssertionError("The last task takes every place that is left.")
