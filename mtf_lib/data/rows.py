"""Data as numbered rows, from which batches are made."""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from mtf_lib.data.corpus import Corpus
from mtf_lib.data.features import REAL, REJECTED, TEXT_FEATURES, Example, Feature, HostBatch
from mtf_lib.data.order import shuffled
from mtf_lib.data.packing import Packing
from mtf_lib.data.vocabulary.kinds import IdVocabulary

_REMOTE_READERS = 64
_DECODED_AT_ONCE = 2**20
# The arrays whose examples and tokens are numbered, and the prefix of the arrays that do it.
_NUMBERED = (("targets", ""), ("source", "source_"), (f"{REJECTED}targets", REJECTED))


def packed_batch(
    lengths: Mapping[str, int], batch_size: int, rows: Mapping[int, Iterable[Example]]
) -> HostBatch:
    """A batch of text whose row i has the examples `rows[i]`, end to end. The rest is zeros.

    It adds the arrays that number each row's examples, and each example's tokens. Those are
    `segment`, from 1, and `position`, from 0. `lengths` has each array's length by name.
    """
    batch = {name: np.zeros((batch_size, size), np.int32) for name, size in lengths.items()}
    for place, examples in rows.items():
        filled = dict.fromkeys(batch, 0)
        for number, example in enumerate(examples, 1):
            arrays = dict(example)
            for name, prefix in _NUMBERED:
                if name in example:
                    arrays[f"{prefix}segment"] = np.full(len(example[name]), number)
                    arrays[f"{prefix}position"] = np.arange(len(example[name]))
            for name, values in arrays.items():
                start = filled[name]
                filled[name] += len(values)
                batch[name][place, start : filled[name]] = values
    return batch


def read_in_threads(
    rows: Mapping[int, Iterable[Example]], threads: int | None = None
) -> dict[int, list[Example]]:
    """The examples of some rows, read side by side, since each may wait for a file."""
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(rows, pool.map(list, rows.values()), strict=True))


def array_batch(
    features: Sequence[Feature], batch_size: int, rows: Mapping[int, Iterable[Example]]
) -> HostBatch:
    """A batch whose row i has the one example of `rows[i]`. The others are zeros, and not real."""
    batch = {x.name: np.zeros((batch_size, *x.shape), x.dtype) for x in features}
    batch[REAL] = np.zeros(batch_size, bool)
    for place, (example,) in rows.items():
        batch[REAL][place] = True
        for x in features:
            batch[x.name][place] = example[x.name]
    return batch


class Rows(ABC):
    """Rows that can be read in any order. A row of text may hold several examples.

    Attributes:
        lengths: The length of each array of a row of text.
        fingerprint: Differs if any row does.
        is_remote: Each read waits for a round trip, so a batch's rows are read at once.
        needed_length: The most tokens that a row will ever hold, if that is known.
    """

    lengths: Mapping[str, int]
    fingerprint: str
    is_remote = False
    needed_length: int | None = None

    @abstractmethod
    def __len__(self) -> int:
        """The number of rows in one pass over the data. A row is one entry of a batch."""
        ...

    @abstractmethod
    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterable[Example]:
        """The examples packed into row number `row`, each a dict of arrays.

        `draw` seeds any randomness, such as augmentation. In training it is the seed and the epoch,
        and otherwise empty.
        """

    def in_order(self) -> Iterator[Example]:
        """Every example, in the order of the data."""
        return (example for row in range(len(self)) for example in self.examples(row))

    def in_stream(self, position: int, seed: int) -> Iterable[Example]:
        """The examples of the row at a position of the endless, shuffled training stream."""
        epoch = position // len(self)
        return self.examples(shuffled(position, len(self), seed), (seed, epoch))

    def epochs(self, rows: int) -> float | None:
        """How many passes over the data that many rows are, if that is known."""
        return rows / len(self)

    @property
    def text_bytes(self) -> int | None:
        """The size in UTF-8 of the text that the rows predict, if that is running text."""
        return None

    @property
    def parts(self) -> Mapping[str, "Rows"]:
        """The rows of each task of a mixture, by name, so that each can be evaluated apart.

        Data that is no mixture has one part, itself, with the name ''.
        """
        return {"": self}

    @property
    def digest(self) -> str:
        """A short hash that tells this data from other data, for the name of a folder."""
        return hashlib.sha256(self.fingerprint.encode()).hexdigest()[:8]

    def _batch(self, batch_size: int, rows: Mapping[int, Iterable[Example]]) -> HostBatch:
        """A batch that holds `rows[i]` in place i. The other places are padding."""
        if self.is_remote:
            rows = read_in_threads(rows, _REMOTE_READERS)
        return packed_batch(self.lengths, batch_size, rows)

    def shuffled(
        self, batch_size: int, places: Sequence[int], seed: int, position: int
    ) -> Iterator[HostBatch]:
        """Endless training batches, from row `position` of the stream that `seed` shuffles.

        `places` are the indices, within a batch, of the rows that this host feeds. The others are
        not read, and stay padding.
        """
        for first in itertools.count(position, batch_size):
            yield self._batch(batch_size, {n: self.in_stream(first + n, seed) for n in places})

    def once(self, batch_size: int, places: Sequence[int]) -> Iterator[HostBatch]:
        """Batches of every row in order, for one pass. The last is filled with padding.

        `places` are the indices, within a batch, of the rows that this host feeds. The others are
        not read, and stay padding.
        """
        for first in range(0, len(self), batch_size):
            rows = {n: self.examples(first + n) for n in places if first + n < len(self)}
            yield self._batch(batch_size, rows)


class DocumentRows(Rows):
    """The tokens of a corpus, or of a `span` of it, each a target in exactly one row."""

    # How many places each piece of a document takes beyond its own tokens.
    margin = 0

    def __init__(self, corpus: Corpus, length: int, span: range | None = None) -> None:
        """Rows of `length` tokens, over the tokens in `span`, which is by default all of them."""
        self._corpus = corpus
        self._length = length
        self._span = span or range(corpus.size)
        self.is_remote = corpus.is_remote
        self.lengths = dict.fromkeys(TEXT_FEATURES, length)

    @cached_property
    def _packing(self) -> Packing:
        """Which pieces of documents share each row. Computed late, as a preview needs none."""
        return Packing(self._corpus, self._length, self._span, self.margin)

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        """A text that differs if any row does, by which a resumed run can tell changed data."""
        return self._packing.key

    def __len__(self) -> int:
        return len(self._packing)

    @cached_property
    def text_bytes(self) -> int | None:
        """The size in UTF-8 of the text that the rows predict. None if the tokens are bare ids."""
        vocabulary = self._corpus.vocabulary
        if isinstance(vocabulary, IdVocabulary):
            return None
        total = 0
        for document in self._documents():
            for start in document[::_DECODED_AT_ONCE]:
                ids = self._corpus.tokens(start, min(start + _DECODED_AT_ONCE, document.stop))
                total += vocabulary.byte_count(ids.tolist())
        return total

    def _documents(self) -> Iterator[range]:
        """The places in the corpus of each document's tokens, as far as they are in the span."""
        first = self._span.start
        for end in self._corpus.each_document_end():
            if first < min(end, self._span.stop):
                yield range(first, min(end, self._span.stop))
                first = end

    def _example(self, start: int, stop: int) -> Example:
        """The example whose targets are these tokens of the corpus."""
        targets = self._corpus.tokens(start, stop)
        inputs = np.append(self._corpus.vocabulary.start_id, targets[:-1])
        return {"inputs": inputs, "targets": targets}

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        """An example for each piece of a document that was packed into the row.

        `draw` would seed random changes to the examples, and these rows make none.
        """
        for start, stop in self._packing.pieces(row):
            yield self._example(start, stop)

    def in_order(self) -> Iterator[Example]:
        """Each document of the whole corpus in turn, in pieces of at most a row."""
        first = 0
        longest = self._length - self.margin
        for end in self._corpus.each_document_end():
            for start in range(first, end, longest):
                yield self._example(start, min(start + longest, end))
            first = end
