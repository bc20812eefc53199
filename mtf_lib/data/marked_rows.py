"""Rows of texts that are tokenized whole, with the tokens that count in the loss marked.

A record is one such text, as a conversation is, or two, as a preference is. In its corpus each text
is two documents: its ids, and then a 1 or a 0 for each.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mtf_lib.data import corpus
from mtf_lib.data.chat.encoding import MarkedIds
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.features import REJECTED, TEXT_FEATURES, UNSCORED, Example
from mtf_lib.data.pair_rows import row_bounds
from mtf_lib.data.reading import Notes
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.shards import Shard, write_shard_files
from mtf_lib.system.cache import cached
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, progress_bar

# A change to the rows that some data gives must raise this, since runs resume by row number.
VERSION = 1
_SHARD_TOKENS = 2**23
_PREFIXES = ("", REJECTED)


class MarkedRecord(NamedTuple):
    """The one or two texts of a record. `where` is its file and line, for errors."""

    where: str
    texts: Sequence[MarkedIds]


@dataclass(frozen=True)
class MarkedSource:
    """Records that can be tokenized.

    Attributes:
        name: What messages call the data.
        noun: What they call a record, such as 'conversation'.
        identity: A text that changes whenever the records' tokens may have.
        records: Starts a pass over them.
    """

    name: str
    noun: str
    identity: str
    records: Callable[[], Iterable[MarkedRecord]]
    notes: Notes


def _cut_to_fit(record: MarkedRecord, row_format: RowFormat) -> list[MarkedIds]:
    """A record's texts within a row's length. At the start, all lose the same tokens."""
    longest = max(len(text.ids) for text in record.texts)
    excess = max(longest - row_format.length, 0)
    if excess and row_format.truncate == "error":
        raise UserError(
            f"{record.where}: this has {longest:,} tokens, and sequence_length is "
            f"{row_format.length:,}. Raise that, or choose an end to cut with --truncate."
        )
    first = excess if row_format.truncate == "start" else 0
    kept = slice(first, first + row_format.length)
    return [MarkedIds(text.ids[kept], text.counted[kept]) for text in record.texts]


def _has_targets(texts: Sequence[MarkedIds]) -> bool:
    """Whether each text has a token to learn. Nothing predicts a first token."""
    return all(text.counted[1:].any() for text in texts)


def _usable_texts(source: MarkedSource, row_format: RowFormat) -> Iterator[MarkedIds]:
    """The texts of each record that has something to learn once it is cut. Notes what was lost."""
    counts = Counter[str]()
    first_empty = ""
    for record in progress_bar("Tokenizing", iterable=source.records(), unit=" records"):
        texts = _cut_to_fit(record, row_format)
        if not _has_targets(record.texts):
            counts["empty"] += 1
            first_empty = first_empty or record.where
        elif not _has_targets(texts):
            counts["too long"] += 1
        else:
            counts["kept"] += 1
            counts["cut"] += any(len(text.ids) > row_format.length for text in record.texts)
            counts["tokens"] += sum(len(text.ids) for text in texts)
            counts["targets"] += sum(int(text.counted[1:].sum()) for text in texts)
            counts["unknown"] += sum(
                int(np.sum(text.ids == row_format.vocabulary.unknown_id)) for text in texts
            )
            yield from texts
    records = f"{source.noun}(s) of {source.name}"
    warnings = {
        "empty": f"{records} have no reply to learn, and are left out. First: {first_empty}.",
        "too long": f"{records} are left out, as no reply fits in sequence_length.",
        "cut": f"{records} are too long for sequence_length, and are cut at the "
        f"{row_format.truncate}. See --truncate.",
        "unknown": f"token(s) of {source.name} are unknown to the vocabulary.",
    }
    for name, warning in warnings.items():
        if counts[name]:
            source.notes.warning(f"{counts[name]:,} {warning}")
    if not counts["kept"]:
        raise UserError(f"The data {source.name} has no {source.noun} with a reply to learn from.")
    source.notes.info(
        f"Data: {counts['tokens']:,} tokens, {counts['targets']:,} of them in the loss, in "
        f"{counts['kept']:,} {records}"
    )


def _write_corpus(source: MarkedSource, row_format: RowFormat, folder: Path) -> None:
    """Tokenizes the records into a corpus in `folder`, a shard at a time."""
    log.info("Tokenizing %s", source.name)
    shards: list[Shard] = []
    documents: list[np.ndarray] = []

    def write_shard() -> None:
        tokens = np.concatenate(documents).astype(corpus.token_dtype(row_format.vocabulary))
        ends = np.cumsum([len(document) for document in documents])
        digest = write_shard_files(str(folder), len(shards), tokens, ends)
        shards.append(Shard(len(tokens), len(ends), 0, 0, digest))
        documents.clear()

    size = 0
    for text in _usable_texts(source, row_format):
        if size >= _SHARD_TOKENS:
            write_shard()
            size = 0
        documents += text
        size += 2 * len(text.ids)
    write_shard()
    corpus.write_manifest(str(folder), row_format.vocabulary, shards, True, source.notes)


def marked_corpus(source: MarkedSource, row_format: RowFormat) -> Corpus:
    """The tokens of the records, each cut to fit a row: from the cache, or made and put there."""
    vocabulary = row_format.vocabulary
    special = vocabulary.start_id, vocabulary.eos_id, vocabulary.adds_start
    facts = VERSION, source.noun, source.identity, vocabulary.fingerprint, special
    key = hashlib.sha256(repr((facts, row_format.length, row_format.truncate)).encode())
    folder = cached(
        "corpora", key.hexdigest()[:32], lambda draft: _write_corpus(source, row_format, draft)
    )
    opened = Corpus(str(folder), vocabulary, source.name)
    opened.repeat_notes(source.notes)
    return opened


def marked_features(width: int) -> list[str]:
    """The names of a row's arrays, if a record has `width` texts."""
    return [prefix + name for prefix in _PREFIXES[:width] for name in TEXT_FEATURES]


def marked_example(text: MarkedIds) -> Example:
    """The arrays of a text. Its last token is an input too, since a reward is read there."""
    targets = np.where(text.counted[1:], text.ids[1:], UNSCORED)
    return {"inputs": text.ids, "targets": np.append(targets, UNSCORED)}


class MarkedRows(Rows):
    """Packed rows that hold each of the records in `span` once.

    Args:
        width: How many texts a record has. A second one has arrays of its own.
        mixed: Neighbours in a file are often alike, so for training they go to different rows.
    """

    def __init__(self, tokens: Corpus, width: int, length: int, span: range, mixed: bool) -> None:
        self._corpus = tokens
        self.lengths = dict.fromkeys(marked_features(width), length)
        self.fingerprint = f"marked{VERSION}-{tokens.fingerprint}-{length}-{span}-{mixed}"
        order = np.arange(span.start, span.stop)
        if mixed:  # NumPy keeps the results of this older generator the same for good.
            order = np.random.RandomState(0).permutation(order)
        ends = tokens.document_ends().reshape(-1, width, 2)[order]
        # Both are [records, width].
        self._sizes = ends[..., 1] - ends[..., 0]
        self._starts = ends[..., 0] - self._sizes
        self._bounds = row_bounds(list(self._sizes.T), [length] * width)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        """The arrays of each record in a row. `draw` would seed random changes, and is not used."""
        for record in range(self._bounds[row], self._bounds[row + 1]):
            example: Example = {}
            places = zip(_PREFIXES, self._starts[record], self._sizes[record], strict=False)
            for prefix, start, size in places:
                stored = self._corpus.tokens(start, start + 2 * size).astype(np.int32)
                arrays = marked_example(MarkedIds(stored[:size], stored[size:] == 1))
                example |= {prefix + name: array for name, array in arrays.items()}
            yield example
