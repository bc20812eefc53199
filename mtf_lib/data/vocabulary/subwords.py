"""Tensor2Tensor's subword vocabularies, which spell any text without loss."""

import functools
import itertools
import re
import sys
from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np

from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.piece_files import RESERVED, check_reserved, lines_of
from mtf_lib.system.errors import UserError

ESCAPE_CHARACTERS = frozenset("\\_u;0123456789")
_RUN = re.compile(r"[^\W_]+|[\W_]+")
_ESCAPE = re.compile(r"\\(u|\\|[0-9]+;)")
_LONGEST_ESCAPE = len(f"\\{sys.maxunicode};")
_IMPOSSIBLE_CHARACTER = "\u3013"
_SURROGATES = range(0xD800, 0xE000)
_REMEMBERED_RUNS = 2**18


def runs_of(text: str) -> list[str]:
    """Cuts a text into runs of letters and numbers, and runs of anything else.

    One space between two words is left out, since decoding puts it back.
    """
    runs = _RUN.findall(text)
    ends = 0, len(runs) - 1
    return [run for place, run in enumerate(runs) if run != " " or place in ends]


def escaped(run: str, alphabet: Container[str]) -> str:
    """A run in the characters of `alphabet`, with `_` at its end and nowhere else."""
    run = run.replace("\\", "\\\\").replace("_", "\\u")
    return "".join(x if x in alphabet and x != "\n" else f"\\{ord(x)};" for x in run) + "_"


def _unescaped_character(match: re.Match[str]) -> str:
    code = match[1]
    if not code.endswith(";"):
        return "_" if code == "u" else "\\"
    digits = code[:-1].lstrip("0") or "0"
    if len(digits) > _LONGEST_ESCAPE or int(digits) > sys.maxunicode or int(digits) in _SURROGATES:
        return _IMPOSSIBLE_CHARACTER
    return chr(int(digits))


def longest_pieces(text: str, pieces: Container[str], longest: int) -> Iterator[str]:
    """Cuts an escaped run into `pieces`, by taking the longest that matches, from the left."""
    start = 0
    while start < len(text):
        ends = range(min(len(text), start + longest), start, -1)
        end = next((end for end in ends if text[start:end] in pieces), None)
        if end is None:
            raise UserError(f"The subword vocabulary has no piece for {text[start]!r}.")
        yield text[start:end]
        start = end


def _unquoted(line: str) -> str:
    is_quoted = line[:1] in ("'", '"') and line.endswith(line[0])
    return line[1:-1] if is_quoted else line


def subword_file(pieces: Iterable[str]) -> bytes:
    """The content of a `.subwords` file with these pieces."""
    return "".join(f"'{piece}'\n" for piece in pieces).encode()


class SubwordVocabulary(Vocabulary):
    """The pieces of a `.subwords` file, given as its content. `name` is for messages."""

    kind = "subwords"

    def __init__(self, content: bytes, name: str = "The vocabulary") -> None:
        self._pieces = [_unquoted(line) for line in lines_of(content, name)]
        check_reserved(self._pieces, name)
        self.model = subword_file(self._pieces)
        self.size = len(self._pieces)
        self._ids = {piece: number for number, piece in enumerate(self._pieces)}
        self._alphabet = ESCAPE_CHARACTERS.union(*self._pieces)
        self._longest = max(map(len, self._pieces))
        self._run_ids = functools.lru_cache(_REMEMBERED_RUNS)(self._encode_run)

    def _encode_run(self, run: str) -> list[int]:
        pieces = longest_pieces(escaped(run, self._alphabet), self._ids, self._longest)
        return [self._ids[piece] for piece in pieces]

    def encode_all(self, texts: Sequence[str], threads: int = 1) -> list[np.ndarray]:
        """An int32 array of ids for each text, with no start or end added."""
        by_run = (map(self._run_ids, runs_of(text)) for text in texts)
        return [np.fromiter(itertools.chain.from_iterable(ids), np.int32) for ids in by_run]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without padding and ends of sequence."""
        joined = "".join(self._pieces[token] for token in ids if token >= len(RESERVED))
        runs = [_ESCAPE.sub(_unescaped_character, run) for run in joined.split("_") if run]
        parts = runs[:1]
        for before, run in itertools.pairwise(runs):
            parts += [" ", run] if before[0].isalnum() and run[0].isalnum() else [run]
        return "".join(parts)

    def may_change(self, text: str, last_token: int) -> bool:
        """Whether the text may end in an unfinished escape."""
        return not self._pieces[last_token].endswith("_") and "\\" in text[-_LONGEST_ESCAPE:]
