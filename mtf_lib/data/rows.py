"""Batches of packed rows."""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mtf_lib.data.arrangement import Example
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.order import shuffled
from mtf_lib.data.packing import Packing
from mtf_lib.models.form import FEATURES

HostBatch = dict[str, np.ndarray]

_REMOTE_READERS = 64


class Rows(ABC):
    """Rows that can be read in any order.

    Attributes:
        lengths: Those of the features.
        fingerprint: Differs if any row does.
        is_remote: Each read waits for a round trip, so a batch's rows are read at once.
    """

    lengths: Mapping[str, int]
    fingerprint: str
    is_remote = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterable[Example]:
        """Those in a row. `draw` seeds whatever is random about them."""

    def in_stream(self, position: int, seed: int) -> Iterable[Example]:
        """The row at a position of the endless training stream."""
        return self.examples(shuffled(position, len(self), seed), (seed, position // len(self)))

    def epochs(self, rows: int) -> float | None:
        """How often that many rows go through them all, if that is known."""
        return rows / len(self)

    @property
    def parts(self) -> Mapping[str, "Rows"]:
        """What is evaluated apart, by name."""
        return {"": self}

    @property
    def digest(self) -> str:
        """A short form of the fingerprint, for the name of a folder."""
        return hashlib.sha256(self.fingerprint.encode()).hexdigest()[:8]

    def _batch(self, batch_size: int, rows: Mapping[int, Iterable[Example]]) -> HostBatch:
        """A batch that holds `rows[i]` in place i. The other places are padding."""
        if self.is_remote:
            with ThreadPoolExecutor(_REMOTE_READERS) as pool:
                rows = dict(zip(rows, pool.map(list, rows.values()), strict=True))
        batch = {
            name: np.zeros((batch_size, size), np.int32) for name, size in self.lengths.items()
        }
        for place, examples in rows.items():
            ends = dict.fromkeys(batch, 0)
            for number, example in enumerate(examples, 1):
                features = dict(example)
                for name, prefix in ("targets", ""), ("source", "source_"):
                    if name in example:
                        features[f"{prefix}segment"] = np.full(len(example[name]), number)
                        features[f"{prefix}position"] = np.arange(len(example[name]))
                for name, values in features.items():
                    begin, ends[name] = ends[name], ends[name] + len(values)
                    batch[name][place, begin : ends[name]] = values
        return batch

    def shuffled(
        self, batch_size: int, places: Sequence[int], seed: int, position: int
    ) -> Iterator[HostBatch]:
        """Endless batches, from the `position`-th row on. Only `places` of each are read."""
        for first in itertools.count(position, batch_size):
            yield self._batch(batch_size, {n: self.in_stream(first + n, seed) for n in places})

    def once(self, batch_size: int, places: Sequence[int]) -> Iterator[HostBatch]:
        """Every row in order. The last batch is filled up with padding."""
        for first in range(0, len(self), batch_size):
            rows = {n: self.examples(first + n) for n in places if first + n < len(self)}
            yield self._batch(batch_size, rows)


def _piece(corpus: Corpus, start: int, stop: int) -> Example:
    targets = corpus.tokens(start, stop)
    return {"inputs": np.append(corpus.vocabulary.start_id, targets[:-1]), "targets": targets}


def document_pieces(corpus: Corpus, length: int) -> Iterator[Example]:
    """The examples that `DocumentRows` packs, in the order of the corpus."""
    first = 0
    for end in corpus.each_document_end():
        for start in range(first, end, length):
            yield _piece(corpus, start, min(start + length, end))
        first = end


class DocumentRows(Rows):
    """The tokens of a corpus, or of a `span` of it, each a target in exactly one row."""

    def __init__(self, corpus: Corpus, length: int, span: range | None = None) -> None:
        self._corpus, self.is_remote = corpus, corpus.is_remote
        self._packing = Packing(corpus, length, span or range(corpus.size))
        self.lengths, self.fingerprint = dict.fromkeys(FEATURES, length), self._packing.key

    def __len__(self) -> int:
        return len(self._packing)

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        for start, stop in self._packing.pieces(row):
            yield _piece(self._corpus, start, stop)
