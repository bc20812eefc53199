"""A tokenized corpus: one stream of tokens, cut into shards that are read by index.

`corpus.json` lists the shards, whose files `shards.py` describes. In a corpus of pairs, an input
and its target are two documents in a row.
"""

import bisect
import functools
import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np

from mtf_lib.data.reading import Notes
from mtf_lib.data.shards import ENDS, TOKENS, Shard, ShardFiles
from mtf_lib.data.token_ids import warn_of_lost_characters
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system import files, stored
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

FORMAT_VERSION = 2
MANIFEST = "corpus.json"
_SHARDS_WITH_SUMS_AT_HAND = 2**12
# A corpus up to the first size is checked whole when it is opened. Of a larger one, the shards
# that were touched after it was finished are, up to the second.
_SMALL_BYTES = 2**23
_MOST_CHECKED_BYTES = 2**28


def token_dtype(vocabulary: Vocabulary) -> np.dtype:
    """The type in which a corpus stores this vocabulary's ids: 16 bits if they fit, or 32."""
    return np.dtype("<u2" if vocabulary.size < 2**16 else "<u4")


def write_manifest(
    folder: str, vocabulary: Vocabulary, shards: Sequence[Shard], pairs: bool, notes: Notes
) -> None:
    """Writes `corpus.json`, which lists the shards and marks the corpus as finished.

    `pairs` says that the documents alternate between an input and its target. `notes` are the
    messages from reading the data, which later runs log again.
    """
    fields = {
        "vocabulary": vocabulary.fingerprint,
        "dtype": token_dtype(vocabulary).str,
        "pairs": pairs,
        "notes": notes.levels,
        "shards": list(map(asdict, shards)),
    }
    stored.write_record(f"{folder}/{MANIFEST}", FORMAT_VERSION, fields)


class Corpus:
    """The corpus in `folder`. Every part of it is checked as it is read.

    Attributes:
        name: What messages call it.
        size: Its number of tokens.
        pair_count: Its number of pairs, or 0 if it holds documents.
        fingerprint: A digest of its tokens and of where its documents end.
    """

    def __init__(self, folder: str, vocabulary: Vocabulary, name: str) -> None:
        """Reads the manifest in `folder`, which lists the shards. Tokens are read on demand.

        It refuses a corpus that is unfinished, damaged, or of another vocabulary.
        """
        self.name = name
        self.vocabulary = vocabulary
        self.is_remote = files.is_remote(folder)
        self._manifest = f"{folder}/{MANIFEST}"
        versioned = stored.read_versioned(self._manifest, FORMAT_VERSION)
        if versioned is None:
            raise UserError(f"{folder} is unfinished. Run `mtf prepare` again to complete it.")
        self.version, record = versioned
        try:
            prepared_with = record["vocabulary"]
            has_pairs = record["pairs"]
            dtype = np.dtype(record["dtype"])
            self._shards = [
                stored.as_dataclass(Shard, fields, self._manifest) for fields in record["shards"]
            ]
        except (KeyError, TypeError) as error:
            raise stored.DamagedError(f"{self._manifest} is damaged: {error!r}.") from error
        if prepared_with not in (vocabulary.fingerprint, vocabulary.plain.fingerprint):
            raise UserError(
                f"{folder} was prepared with the vocabulary {prepared_with}, but this run has "
                f"{vocabulary.fingerprint}."
            )
        self._notes: dict[str, int] = record.get("notes", {})
        self._files = [
            ShardFiles(folder, number, shard, dtype, has_sums=self.version > 1)
            for number, shard in enumerate(self._shards)
        ]
        self._block_sums_of = functools.lru_cache(_SHARDS_WITH_SUMS_AT_HAND)(ShardFiles.block_sums)
        self._shard_starts = [0, *itertools.accumulate(shard.tokens for shard in self._shards)]
        self.size = self._shard_starts[-1]
        self._num_documents = sum(shard.documents for shard in self._shards)
        self.pair_count = self._num_documents // 2 if has_pairs else 0
        digests = "".join(shard.digest for shard in self._shards)
        self.fingerprint = hashlib.sha256(digests.encode()).hexdigest()[:32]

    def _shards_to_check(self) -> list[ShardFiles]:
        """All the shards of a small corpus. Of a large one, those touched since it was finished."""
        if sum(shard.size(TOKENS) for shard in self._files) <= _SMALL_BYTES:
            return self._files
        if self.is_remote:  # Asking about each shard would take a round trip.
            return []
        finished = os.stat(self._manifest).st_mtime_ns

        def is_touched(shard: ShardFiles) -> bool:
            """Whether a file of the shard is gone, or has changed since the corpus was done."""
            paths = (shard.path(kind) for kind in (TOKENS, ENDS))
            return any(
                not files.exists(path) or os.stat(path).st_mtime_ns > finished for path in paths
            )

        return list(filter(is_touched, self._files))

    def check(self) -> None:
        """Verifies the digests and token ids of some shards, so that damage shows before a run.

        It reads all of a small corpus, and of a large local one the shards modified since it was
        finished, up to a limit of bytes.
        """
        checked_bytes = 0
        for shard in self._shards_to_check():
            tokens, _ = shard.read_and_verify()
            if np.frombuffer(tokens, shard.dtype).max(initial=0) >= self.vocabulary.size:
                raise shard.damaged(TOKENS, "has ids past the vocabulary")
            checked_bytes += len(tokens)
            if checked_bytes >= _MOST_CHECKED_BYTES:
                break

    def repeat_notes(self, notes: Notes) -> None:
        """Logs the messages stored from reading the data, but for those that `notes` has logged."""
        for message, level in self._notes.items():
            notes.add(level, message)

    def report(self, notes: Notes | None = None) -> None:
        """Logs the corpus's size, and warns of text that was left out or lost in tokenizing it.

        It also repeats the messages stored from reading the data, except those that `notes` has
        logged already.
        """
        self.repeat_notes(notes or Notes())
        parts = (
            f"{self.pair_count:,} pair(s)"
            if self.pair_count
            else f"{self._num_documents:,} document(s)"
        )
        log.info("Data: %s tokens in %s, from %s", f"{self.size:,}", parts, self.name)
        empty = sum(shard.empty_documents for shard in self._shards)
        if empty:
            log.warning("Left out %d empty document(s) of %s.", empty, self.name)
        unknown = sum(shard.unknown_tokens for shard in self._shards)
        if unknown:
            log.warning("%d token(s) of %s are unknown to the vocabulary.", unknown, self.name)
        lost = sum((Counter(shard.lost_characters) for shard in self._shards), Counter[str]())
        warn_of_lost_characters(lost, self.name)
        merged = sum(shard.merged_seams for shard in self._shards)
        if merged:
            log.warning(
                "In %d pair(s) of %s, one token spans the end of the prompt and the start of the "
                "completion. It counts as the completion's. To avoid that, end a prompt with a "
                "word, and begin its completion with the space or the line break.",
                merged,
                self.name,
            )

    def _read(self, shard: int, kind: str, first: int, count: int) -> np.ndarray:
        """`count` entries of a shard's `TOKENS` or `ENDS`, from number `first` on.

        Those are its two files: the token ids, and the offsets at which documents end.
        """
        shard_files = self._files[shard]
        return shard_files.read(kind, first, count, self._block_sums_of(shard_files))

    def tokens(self, start: int, stop: int) -> np.ndarray:
        """The ids from position `start` up to `stop` of the whole stream."""
        parts = []
        while start < stop:
            shard = bisect.bisect_right(self._shard_starts, start) - 1
            count = min(stop, self._shard_starts[shard + 1]) - start
            parts.append(self._read(shard, TOKENS, start - self._shard_starts[shard], count))
            start += count
        return np.concatenate(parts)

    def _ends_by_shard(self) -> Iterator[np.ndarray]:
        """For each shard, the positions in the whole stream at which its documents end."""
        for number, shard in enumerate(self._shards):
            yield self._read(number, ENDS, 0, shard.documents) + self._shard_starts[number]

    def each_document_end(self) -> Iterator[int]:
        """Yields the position just after each document's last token, reading a shard at a time."""
        return (end for ends in self._ends_by_shard() for end in ends.tolist())

    def document_ends(self) -> np.ndarray:
        """For each document, the position in the stream just after its last token."""
        return np.concatenate(list(self._ends_by_shard()))
