"""Rows of pairs. Each takes the next pairs for as long as both their inputs and targets fit."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mtf_lib.data.corpus import Corpus
from mtf_lib.data.features import Example
from mtf_lib.data.readers.sources import Source
from mtf_lib.data.records import Pair
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.system.cache import cached
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

if TYPE_CHECKING:
    from mtf_lib.data.examples.text import TextExamples

# A change to the rows that a corpus gives must raise this, since runs resume by row number.
VERSION = 1


def pair_sizes(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """The token counts of each pair's input, without its end of sequence, and target, with it."""
    sizes = np.diff(corpus.document_ends(), prepend=0)
    return sizes[0::2] - 1, sizes[1::2]


def row_bounds(sizes: Sequence[np.ndarray], lengths: Sequence[int]) -> np.ndarray:
    """The number of each row's first pair, and lastly the number of pairs.

    For each array of a row, `sizes` has the places that each pair takes, and `lengths` its room.
    """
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
    """Packed rows that hold each of the pairs in `span` once.

    Args:
        mixed: Neighbours in a file are often alike, so for training they go to different rows.
        source: Has the texts as they were written, which tokenizing may have changed.
    """

    def __init__(
        self,
        corpus: Corpus,
        examples: "TextExamples",
        row_format: RowFormat,
        span: range | None = None,
        mixed: bool = False,
        source: Source | None = None,
    ) -> None:
        """Packs the pairs into rows, or maps a cached packing, and warns of those that are cut.

        `span` gives the numbers of the corpus's pairs to use, by default all. With `mixed` they are
        shuffled before they are packed. `examples` is the model's example format. `source` has the
        pairs' texts as written, before tokenizing, if those are at hand.
        """
        self._corpus = corpus
        self._examples = examples
        self._row_format = row_format
        self._source = source
        self.span = span or range(corpus.pair_count)
        self.lengths = examples.row_lengths(row_format.length, row_format.target_length)
        self.is_remote = corpus.is_remote
        facts = examples.stored_name, row_format.vocabulary.adds_start, row_format.truncate
        digest = hashlib.sha256(repr((*facts, self.lengths, self.span, mixed)).encode())
        self.fingerprint = f"pairs{VERSION}-{corpus.fingerprint}-{digest.hexdigest()[:16]}"
        folder = cached("packings", self.fingerprint, lambda draft: self._pack(draft, mixed))
        self._places = np.asarray(np.load(folder / "places.npy", mmap_mode="r"))
        self._bounds = np.asarray(np.load(folder / "bounds.npy", mmap_mode="r"))
        self.cut_pairs, cut_inputs, cut_targets = np.load(folder / "cuts.npy").tolist()
        if self.cut_pairs:
            log.warning(
                f"{self.cut_pairs} of the {len(self.span)} pairs of %s are too long for "
                f"sequence_length: {cut_inputs} lose the {row_format.truncate} of their input, and "
                f"{cut_targets} the end of their target. See --truncate.",
                corpus.name,
            )

    def _pack(self, folder: Path, mixed: bool) -> None:
        """Decides which pairs share a row, and saves that in `folder`.

        `places` has each pair's start in the corpus and its two sizes, `bounds` each row's first
        pair, and `cuts` the numbers of pairs, of inputs and of targets that lose tokens. With
        `mixed`, the pairs are shuffled first.
        """
        order = np.arange(self.span.start, self.span.stop)
        if mixed:  # NumPy keeps the results of this older generator the same for good.
            order = np.random.RandomState(0).permutation(order)
        input_sizes, target_sizes = pair_sizes(self._corpus)
        inputs = input_sizes[order]
        targets = target_sizes[order]
        kept_inputs, kept_targets = self._examples.kept_sizes(inputs, targets, self._row_format)
        input_is_cut = kept_inputs < inputs
        target_is_cut = kept_targets < targets
        too_long = order[input_is_cut | target_is_cut]
        if len(too_long) and self._row_format.truncate == "error":
            pair = next(itertools.islice(self.pairs(), too_long.min() - self.span.start, None))
            raise UserError(
                f"{pair.where}: this pair is too long, and so are {len(too_long) - 1} more. "
                "Raise sequence_length, or choose an end to cut with --truncate."
            )
        if self._examples.packs:
            space = self._examples.space(kept_inputs, kept_targets, self._row_format.vocabulary)
            bounds = row_bounds(list(space.values()), [self.lengths[name] for name in space])
        else:
            bounds = np.arange(len(order) + 1)
        starts = self._corpus.document_ends()[0::2][order] - inputs - 1
        np.save(folder / "places", np.stack([starts, inputs, targets], axis=1))
        np.save(folder / "bounds", bounds)
        np.save(folder / "cuts", np.array([len(too_long), input_is_cut.sum(), target_is_cut.sum()]))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def pairs_in(self, row: int) -> int:
        """How many pairs a row holds."""
        return int(self._bounds[row + 1] - self._bounds[row])

    def _read(self, start: int, inputs: int, targets: int) -> tuple[np.ndarray, np.ndarray]:
        """The token ids of one pair's input and of its target.

        `start` is the pair's position in the corpus, and `inputs` and `targets` are its token
        counts.
        """
        tokens = self._corpus.tokens(start, start + inputs + 1 + targets).astype(np.int32)
        return tokens[:inputs], tokens[inputs + 1 :]

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        """Reads each pair that was packed into a row, and gives it as the model's arrays.

        `draw` would seed random changes to the examples, and these rows make none.
        """
        for place in self._places[self._bounds[row] : self._bounds[row + 1]].tolist():
            inputs, targets = self._read(*place)
            yield self._examples.encode(inputs, targets, self._row_format)

    def pairs(self) -> Iterator[Pair]:
        """The texts of the pairs, in the order of the data."""
        if self._source:
            pairs = (example for example in self._source.examples() if isinstance(example, Pair))
            yield from itertools.islice(pairs, self.span.start, self.span.stop)
            return
        corpus = self._corpus
        input_sizes, target_sizes = pair_sizes(corpus)
        starts = corpus.document_ends()[0::2] - input_sizes - 1
        for n in self.span:
            inputs, targets = self._read(starts[n], input_sizes[n], target_sizes[n])
            yield Pair(
                corpus.vocabulary.decode(inputs.tolist()),
                corpus.vocabulary.decode(targets[:-1].tolist()),
                f"{corpus.name}, pair {n + 1}",
            )
