"""A tokenized corpus: one stream of tokens, cut into shards that are read by index.

`corpus.json` lists the shards. Shard N has `N.tokens`, its little-endian ids, and `N.ends`, the
int64 offsets in it at which documents end. In a corpus of pairs, an input and its target are two
documents in a row.
"""

import bisect
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system import files, stored
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

FORMAT_VERSION = 1
MANIFEST = "corpus.json"
END_DTYPE = np.dtype("<i8")


@dataclass(frozen=True)
class Shard:
    """Counts, and a digest of the shard's two files."""

    tokens: int
    documents: int
    unknown_tokens: int
    empty_documents: int
    digest: str


def shard_path(folder: str, number: int, kind: str) -> str:
    return f"{folder}/{number:06d}.{kind}"


def token_dtype(vocabulary: Vocabulary) -> np.dtype:
    return np.dtype("<u2" if vocabulary.size < 2**16 else "<u4")


def write_manifest(
    folder: str, vocabulary: Vocabulary, shards: Sequence[Shard], pairs: bool
) -> None:
    fields = {
        "vocabulary": vocabulary.fingerprint,
        "dtype": token_dtype(vocabulary).str,
        "pairs": pairs,
        "shards": list(map(asdict, shards)),
    }
    stored.write_record(f"{folder}/{MANIFEST}", FORMAT_VERSION, fields)


class Corpus:
    def __init__(self, folder: str, vocabulary: Vocabulary, name: str) -> None:
        record = stored.read_record(f"{folder}/{MANIFEST}", FORMAT_VERSION)
        if record is None:
            raise UserError(f"{folder} is unfinished. Run `mtf prepare` again to complete it.")
        if record["vocabulary"] not in (vocabulary.fingerprint, vocabulary.plain.fingerprint):
            raise UserError(
                f"{folder} was prepared with the vocabulary {record['vocabulary']}, but this run "
                f"has {vocabulary.fingerprint}."
            )
        self.name, self.vocabulary, self.is_remote = name, vocabulary, files.is_remote(folder)
        self._folder, self._dtype = folder, np.dtype(record["dtype"])
        self._shards = [Shard(**fields) for fields in record["shards"]]
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in self._shards)]
        self.size = self._starts[-1]
        self._documents = sum(shard.documents for shard in self._shards)
        self.pair_count = self._documents // 2 if record["pairs"] else 0
        digests = "".join(shard.digest for shard in self._shards)
        self.fingerprint = hashlib.sha256(digests.encode()).hexdigest()[:32]

    def report(self) -> None:
        parts = (
            f"{self.pair_count:,} pair(s)"
            if self.pair_count
            else f"{self._documents:,} document(s)"
        )
        log.info("Data: %s tokens in %s, from %s", f"{self.size:,}", parts, self.name)
        if empty := sum(shard.empty_documents for shard in self._shards):
            log.warning("Left out %d empty document(s) of %s.", empty, self.name)
        if unknown := sum(shard.unknown_tokens for shard in self._shards):
            log.warning("%d token(s) of %s are unknown to the vocabulary.", unknown, self.name)

    def _read(self, shard: int, kind: str, dtype: np.dtype, first: int, count: int) -> np.ndarray:
        path, size = shard_path(self._folder, shard, kind), count * dtype.itemsize
        content = files.retrying(
            f"read {path}", lambda: files.read_range(path, first * dtype.itemsize, size)
        )
        if len(content) < size:
            raise stored.DamagedError(f"{path} is cut short. Delete {self._folder}, and redo it.")
        return np.frombuffer(content, dtype)

    def tokens(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            shard = bisect.bisect_right(self._starts, start) - 1
            count = min(stop, self._starts[shard + 1]) - start
            parts.append(
                self._read(shard, "tokens", self._dtype, start - self._starts[shard], count)
            )
            start += count
        return np.concatenate(parts)

    def document_ends(self) -> np.ndarray:
        return np.concatenate(
            [
                self._read(number, "ends", END_DTYPE, 0, shard.documents) + self._starts[number]
                for number, shard in enumerate(self._shards)
            ]
        )
