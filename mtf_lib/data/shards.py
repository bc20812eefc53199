"""The files of one shard of a tokenized corpus, and their checksums.

Shard N has `N.tokens`, its little-endian ids, and `N.ends`, the int64 offsets in it at which
documents end. `N.sums` has a CRC-32 for each block of the first and then of the second, so that
any part can be checked without reading the rest. Version 1 has only a digest of the whole.
"""

import hashlib
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mtf_lib.system import files
from mtf_lib.system.cache import cached
from mtf_lib.system.stored import DamagedError

END_DTYPE = np.dtype("<i8")
# The kinds of file, which are also their suffixes.
TOKENS = "tokens"
ENDS = "ends"
_SUMS = "sums"
_BLOCK_BYTES = 2**13
_SUM_DTYPE = np.dtype("<u4")


@dataclass(frozen=True)
class Shard:
    """A shard's entry in `corpus.json`: its counts, and a digest of its tokens and ends.

    Attributes:
        lost_characters: How often the text had each character that the vocabulary loses.
        merged_seams: How many pairs have a token that spans their prompt's end.
    """

    tokens: int
    documents: int
    unknown_tokens: int
    empty_documents: int
    digest: str
    lost_characters: dict = field(default_factory=dict)
    merged_seams: int = 0


def shard_path(folder: str, number: int, kind: str) -> str:
    """The path of a shard's file of one `kind`, such as `TOKENS`."""
    return f"{folder}/{number:06d}.{kind}"


def _digest(tokens: bytes, ends: bytes) -> str:
    """A shard's digest, from the contents of its two files."""
    digest = hashlib.sha256(tokens)
    digest.update(ends)
    return digest.hexdigest()[:32]


def _block_sums(content: bytes, digest: str) -> np.ndarray:
    """The CRC-32 of each block of `content`.

    Each is seeded with the shard's digest, so that another shard's files fail even with their sums.
    """
    view = memoryview(content)
    seed = zlib.crc32(digest.encode())
    blocks = (view[start : start + _BLOCK_BYTES] for start in range(0, len(view), _BLOCK_BYTES))
    return np.array([zlib.crc32(block, seed) for block in blocks], _SUM_DTYPE)


def _all_sums(tokens: bytes, ends: bytes, digest: str) -> bytes:
    """The content of a shard's `.sums` file."""
    return _block_sums(tokens, digest).tobytes() + _block_sums(ends, digest).tobytes()


def _num_blocks(size: int) -> int:
    """How many blocks `size` bytes reach into."""
    return -(-size // _BLOCK_BYTES)


def write_shard_files(folder: str, number: int, tokens: np.ndarray, ends: np.ndarray) -> str:
    """Writes a shard's three files, and returns its digest."""
    contents = {TOKENS: tokens.tobytes(), ENDS: ends.astype(END_DTYPE).tobytes()}
    digest = _digest(contents[TOKENS], contents[ENDS])
    contents[_SUMS] = _all_sums(contents[TOKENS], contents[ENDS], digest)
    for kind, content in contents.items():
        files.write_atomically(shard_path(folder, number, kind), content)
    return digest


@dataclass(frozen=True, eq=False)
class ShardFiles:
    """Reads a shard, and refuses what has changed since it was written."""

    folder: str
    number: int
    shard: Shard
    dtype: np.dtype
    has_sums: bool

    def path(self, kind: str) -> str:
        """The path of the shard's file of one `kind`: its tokens, ends or checksums."""
        return shard_path(self.folder, self.number, kind)

    def size(self, kind: str) -> int:
        """The size in bytes that its file of `TOKENS`, or of `ENDS`, must have.

        The first holds its token ids, and the second the offsets at which its documents end.
        """
        if kind == TOKENS:
            return self.shard.tokens * self.dtype.itemsize
        return self.shard.documents * END_DTYPE.itemsize

    def damaged(self, kind: str, how: str = "has changed since it was written") -> DamagedError:
        """The error to raise for the shard's damaged file of that `kind`, such as its tokens.

        `how` says what is wrong with the file, such as "is gone".
        """
        return DamagedError(
            f"The shard {self.path(kind)} is damaged: it {how}. Delete {self.folder}, and make "
            "it again."
        )

    def _read_file(self, kind: str) -> bytes:
        """The whole content of the shard's file of that `kind`. A missing one counts as damage."""
        content = files.read_if_present(self.path(kind))
        if content is None:
            raise self.damaged(kind, "is gone")
        return content

    def read_and_verify(self) -> tuple[bytes, bytes]:
        """Reads all its tokens and all its ends, as bytes, and checks them against its digest.

        The ends are the offsets at which its documents end.
        """
        tokens = self._read_file(TOKENS)
        ends = self._read_file(ENDS)
        if _digest(tokens, ends) != self.shard.digest:
            raise self.damaged(TOKENS, f"or its .{ENDS} has changed since it was written")
        return tokens, ends

    def block_sums(self) -> np.ndarray:
        """The checksum of each block of its tokens, and then of each block of its ends.

        A shard with no `.sums` file is read whole, once, and its sums are kept in the cache.
        """

        def fill(entry: Path) -> None:
            (entry / _SUMS).write_bytes(_all_sums(*self.read_and_verify(), self.shard.digest))

        if self.has_sums:
            content = self._read_file(_SUMS)
        else:
            key = hashlib.sha256(self.shard.digest.encode()).hexdigest()[:32]
            content = (cached("checksums", key, fill) / _SUMS).read_bytes()
        blocks = _num_blocks(self.size(TOKENS)) + _num_blocks(self.size(ENDS))
        if len(content) != blocks * _SUM_DTYPE.itemsize:
            raise self.damaged(_SUMS)
        return np.frombuffer(content, _SUM_DTYPE)

    def _read_range(self, kind: str, start: int, size: int) -> bytes:
        """`size` bytes of one of its files, with retries if the storage fails."""

        def attempt() -> bytes:
            try:
                return files.read_range(self.path(kind), start, size)
            except files.STORAGE_ERRORS as error:
                if files.is_not_found(error) and not files.exists(self.path(kind)):
                    raise self.damaged(kind, "is gone") from error
                raise

        return files.retrying(f"read {self.path(kind)}", attempt)

    def read(self, kind: str, first: int, count: int, sums: np.ndarray) -> np.ndarray:
        """Reads `count` entries of one of the shard's files, from number `first`, and checks them.

        `kind` is TOKENS for token ids, or ENDS for the offsets at which documents end. `sums` are
        the shard's expected checksums, from `block_sums`.
        """
        dtype = self.dtype if kind == TOKENS else END_DTYPE
        start = first * dtype.itemsize
        stop = (first + count) * dtype.itemsize
        # Only whole blocks can be checked.
        first_block = start // _BLOCK_BYTES
        stop_block = _num_blocks(stop)
        offset = first_block * _BLOCK_BYTES
        size = min(stop_block * _BLOCK_BYTES, self.size(kind)) - offset
        content = self._read_range(kind, offset, size)
        if len(content) < size:
            raise self.damaged(kind, "is cut short")
        if kind == ENDS:
            sums = sums[_num_blocks(self.size(TOKENS)) :]
        actual_sums = _block_sums(content, self.shard.digest)
        if actual_sums.tobytes() != sums[first_block:stop_block].tobytes():
            raise self.damaged(kind)
        return np.frombuffer(content, dtype, count, start - offset)
