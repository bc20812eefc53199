"""T5's pre-training task (Raffel et al., 2020): restore the spans that were cut out of a text."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mtf_lib.data.arrangement import Arrangement, Example
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.rows import Rows
from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError

# A change to the examples that a corpus gives must raise this, since runs resume by row number.
VERSION = 1


def _split(total: int, parts: int, draws: np.random.RandomState) -> np.ndarray:
    """Sizes of 1 or more that add up to `total`. All such are equally likely."""
    cuts = np.sort(draws.permutation(total - 1)[: parts - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)


@dataclass(frozen=True)
class SpanCorruption:
    """The input has a sentinel in the place of each span. The target has it and then the span."""

    noise_density: float = 0.15
    mean_span_length: float = 3.0

    def __post_init__(self) -> None:
        check_number("SpanCorruption.noise_density", self.noise_density, below=1, positive=True)
        check_number("SpanCorruption.mean_span_length", self.mean_span_length, positive=True)

    def counts(self, size: int) -> tuple[int, int]:
        """How many tokens a text of `size` loses, and in how many spans."""
        noise = max(round(size * self.noise_density), 1)
        return noise, max(min(round(noise / self.mean_span_length), noise, size - noise), 1)

    def __call__(
        self, ids: np.ndarray, sentinels: Sequence[int], draws: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        if not len(ids):
            return ids, ids
        noise, spans = self.counts(len(ids))
        sizes = np.empty(2 * spans + 1, int)
        sizes[1::2] = _split(noise, spans, draws)
        sizes[0::2] = _split(len(ids) - noise + 2, spans + 1, draws)
        sizes[[0, -1]] -= 1  # A span may open or close the text.
        parts = np.split(ids, np.cumsum(sizes)[:-1])
        inputs = [
            np.append(kept, mark) for kept, mark in zip(parts[:-1:2], sentinels, strict=False)
        ]
        targets = [
            np.append(mark, lost) for lost, mark in zip(parts[1::2], sentinels, strict=False)
        ]
        return np.concatenate([*inputs, parts[-1]]), np.concatenate(targets)


class CorruptedRows(Rows):
    """The documents are joined, and cut into texts that just fill a row once corrupted."""

    def __init__(
        self, corpus: Corpus, arrangement: Arrangement, corruption: SpanCorruption, span: range
    ) -> None:
        self._corpus, self._arrangement, self._corruption = corpus, arrangement, corruption
        self.lengths, self._span, self.is_remote = arrangement.lengths, span, corpus.is_remote
        self._size = bisect.bisect(range(1, sum(self.lengths.values())), False, key=self._overflows)
        if self._size < 2:
            raise UserError("Span corruption needs a larger sequence_length or target_length.")
        needed, sentinels = corruption.counts(self._size)[1], len(arrangement.vocabulary.sentinels)
        if needed > sentinels:
            raise UserError(
                f"Span corruption of rows this long needs {needed} sentinels, and the vocabulary "
                f"has {sentinels}. For a new model, set Data.extra_ids."
            )
        facts = (
            corruption.noise_density,
            corruption.mean_span_length,
            self._size,
            span.start,
            span.stop,
        )
        self.fingerprint = "-".join(map(str, (f"spans{VERSION}", corpus.fingerprint, *facts)))

    def _overflows(self, size: int) -> bool:
        noise, spans = self._corruption.counts(size)
        space = self._arrangement.space(
            np.asarray(size - noise + spans), np.asarray(noise + spans + 1)
        )
        return any(needed > self.lengths[name] for name, needed in space.items())

    def __len__(self) -> int:
        return -(-len(self._span) // self._size)

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        vocabulary, part = (
            self._arrangement.vocabulary,
            self._span[row * self._size :][: self._size],
        )
        ids = self._corpus.tokens(part.start, part.stop).astype(np.int32)
        draws = np.random.RandomState([number % 2**32 for number in (row, *draw)])
        # An end of sequence inside a target would teach the model to stop there.
        inputs, targets = self._corruption(
            ids[ids != vocabulary.eos_id], vocabulary.sentinels, draws
        )
        yield self._arrangement.lay_out(inputs, np.append(targets, vocabulary.eos_id))
