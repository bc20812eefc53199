"""Rows of pairs. Each takes the next pairs for as long as both their inputs and targets fit."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mtf_lib.data.arrangement import Arrangement, Example
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.readers.sources import Source
from mtf_lib.data.records import Pair
from mtf_lib.data.rows import Rows
from mtf_lib.models.form import UNSCORED, Kind
from mtf_lib.system.cache import cached
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

# A change to the rows that a corpus gives must raise this, since runs resume by row number.
VERSION = 1


def pair_sizes(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """Inputs without their end of sequence, and targets with it."""
    sizes = np.diff(corpus.document_ends(), prepend=0)
    return sizes[0::2] - 1, sizes[1::2]


def _row_bounds(sizes: Sequence[np.ndarray], lengths: Sequence[int]) -> np.ndarray:
    totals = [np.cumsum(size) for size in sizes]
    # For a row that begins at each pair, the pair that begins the next one.
    following = np.min(
        [
            np.searchsorted(total, total - size + length, side="right")
            for total, size, length in zip(totals, sizes, lengths, strict=True)
        ],
        axis=0,
    )
    bounds = [0]
    while bounds[-1] < len(following):
        bounds.append(following[bounds[-1]])
    return np.array(bounds)


class PairRows(Rows):
    """Each pair in `span` once.

    Args:
        mixed: Neighbours in a file are often alike, so for training they go to different rows.
        source: Has the texts as they were written, which tokenizing may have changed.
    """

    def __init__(
        self,
        corpus: Corpus,
        arrangement: Arrangement,
        span: range | None = None,
        mixed: bool = False,
        source: Source | None = None,
    ) -> None:
        self._corpus, self._arrangement, self._source = corpus, arrangement, source
        self.span = span or range(corpus.pair_count)
        self.lengths, self.is_remote = arrangement.lengths, corpus.is_remote
        facts = (
            arrangement.form.kind.name,
            arrangement.vocabulary.adds_start,
            arrangement.truncate,
        )
        digest = hashlib.sha256(repr((*facts, self.lengths, self.span, mixed)).encode())
        self.fingerprint = f"pairs{VERSION}-{corpus.fingerprint}-{digest.hexdigest()[:16]}"
        folder = cached("packings", self.fingerprint, lambda draft: self._pack(draft, mixed))
        self._places, self._bounds, cuts = (
            np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
            for name in ("places", "bounds", "cuts")
        )
        self.cut_pairs, cut_inputs, cut_targets = cuts.tolist()
        if self.cut_pairs:
            log.warning(
                "%d of the %d pairs of %s are too long for sequence_length: %d lose the %s of "
                "their input, and %d the end of their target. See --truncate.",
                *(self.cut_pairs, len(self.span), corpus.name),
                *(cut_inputs, arrangement.truncate, cut_targets),
            )

    def _pack(self, folder: Path, mixed: bool) -> None:
        arrangement, order = self._arrangement, np.arange(self.span.start, self.span.stop)
        if mixed:  # NumPy keeps the results of this older generator the same for good.
            order = np.random.RandomState(0).permutation(order)
        inputs, targets = (sizes[order] for sizes in pair_sizes(self._corpus))
        kept_inputs, kept_targets = arrangement.kept(inputs, targets)
        cuts = kept_inputs < inputs, kept_targets < targets
        too_long = order[cuts[0] | cuts[1]]
        if len(too_long) and arrangement.truncate == "error":
            pair = next(itertools.islice(self.pairs(), too_long.min() - self.span.start, None))
            raise UserError(
                f"{pair.where}: this pair is too long, and so are {len(too_long) - 1} more. "
                "Raise sequence_length, or choose an end to cut with --truncate."
            )
        space = arrangement.space(kept_inputs, kept_targets)
        starts = self._corpus.document_ends()[0::2][order] - inputs - 1
        np.save(folder / "places", np.stack([starts, inputs, targets], axis=1))
        np.save(
            folder / "bounds", _row_bounds(list(space.values()), [self.lengths[x] for x in space])
        )
        np.save(folder / "cuts", np.array([len(too_long), *map(np.count_nonzero, cuts)]))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def pairs_in(self, row: int) -> int:
        return int(self._bounds[row + 1] - self._bounds[row])

    def _read(self, start: int, inputs: int, targets: int) -> tuple[np.ndarray, np.ndarray]:
        tokens = self._corpus.tokens(start, start + inputs + 1 + targets).astype(np.int32)
        return tokens[:inputs], tokens[inputs + 1 :]

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        for place in self._places[self._bounds[row] : self._bounds[row + 1]].tolist():
            inputs, targets = self._read(*place)
            if self._arrangement.form.kind is Kind.LABELLED:
                targets = targets[:-1] + UNSCORED
            yield self._arrangement.lay_out(inputs, targets)

    def pairs(self) -> Iterator[Pair]:
        """Their texts, in the order of the data."""
        if self._source:
            found = (example for example in self._source.examples() if isinstance(example, Pair))
            yield from itertools.islice(found, self.span.start, self.span.stop)
            return
        corpus, (inputs, targets) = self._corpus, pair_sizes(self._corpus)
        starts, decode = corpus.document_ends()[0::2] - inputs - 1, corpus.vocabulary.decode
        for n in self.span:
            given, wanted = self._read(starts[n], inputs[n], targets[n])
            yield Pair(
                decode(given.tolist()), decode(wanted[:-1].tolist()), f"{corpus.name}, pair {n + 1}"
            )
