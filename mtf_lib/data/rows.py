"""Batches of packed rows."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mtf_lib.data.corpus import Corpus
from mtf_lib.data.order import shuffled
from mtf_lib.data.packing import Packing

FEATURES = ("inputs", "targets", "segment", "position")

Batch = dict[str, np.ndarray]


class Rows:
    """The tokens of a corpus, or of a `span` of it, each a target in exactly one row."""

    def __init__(self, corpus: Corpus, length: int, span: range | None = None) -> None:
        self.length = length
        self._corpus = corpus
        self._packing = Packing(corpus, length, span or range(corpus.size))

    def __len__(self) -> int:
        return len(self._packing)

    @property
    def fingerprint(self) -> str:
        return self._packing.key

    @property
    def digest(self) -> str:
        """A short form of the fingerprint, for the name of a folder."""
        return hashlib.sha256(self.fingerprint.encode()).hexdigest()[:8]

    def _batch(self, batch_size: int, rows: Mapping[int, int]) -> Batch:
        """A batch that holds row `rows[i]` in place i. The other places are padding."""
        batch = {name: np.zeros((batch_size, self.length), np.int32) for name in FEATURES}
        for place, row in rows.items():
            inputs, targets, segment, position = (batch[name][place] for name in FEATURES)
            end = 0
            for number, (start, stop) in enumerate(self._packing.pieces(row), 1):
                begin, end = end, end + stop - start
                targets[begin:end] = self._corpus.tokens(start, stop)
                inputs[begin] = self._corpus.vocabulary.start_id
                inputs[begin + 1 : end] = targets[begin : end - 1]
                segment[begin:end] = number
                position[begin:end] = np.arange(end - begin)
        return batch

    def shuffled(
        self, batch_size: int, places: Sequence[int], seed: int, position: int
    ) -> Iterator[Batch]:
        """Endless batches, from the `position`-th row on. Only `places` of each are read."""
        for first in itertools.count(position, batch_size):
            rows = {place: shuffled(first + place, len(self), seed) for place in places}
            yield self._batch(batch_size, rows)

    def once(self, batch_size: int, places: Sequence[int]) -> Iterator[Batch]:
        """Every row in order. The last batch is filled up with padding."""
        for first in range(0, len(self), batch_size):
            rows = {place: first + place for place in places if first + place < len(self)}
            yield self._batch(batch_size, rows)
