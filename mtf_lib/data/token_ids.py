"""The ids of a text in its place in an example, and what tokenizing loses of it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system.progress import log

_CHARACTER_NAMES = {"\n": "line break(s)", "\t": "tab(s)", "\u2581": "U+2581 character(s)"}
# No tokenizer joins two words across a space. The second place is for text that has no spaces.
_SEAMS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\n(?=\S)"))
_SEAM_REACH = 4096
_CONTEXT_CHARACTERS = 64


class TokenizedText(str):
    """A prompt with the very `ids` that a model is to read for it. No token is added to them.

    Attributes:
        is_chat: The output is a reply, which is a text by itself and does not continue this one.
    """

    ids: list[int]
    is_chat: bool

    def __new__(cls, text: str, ids: list[int], is_chat: bool = False) -> "TokenizedText":
        tokenized = super().__new__(cls, text)
        tokenized.ids = ids
        tokenized.is_chat = is_chat
        return tokenized


class DecodedText(str):
    """The text of some `ids` that a file holds. Tokenizing gives those very ids back."""

    ids: np.ndarray

    def __new__(cls, text: str, ids: np.ndarray) -> "DecodedText":
        decoded = super().__new__(cls, text)
        decoded.ids = ids
        return decoded


def encode_texts(texts: Sequence[str], vocabulary: Vocabulary, threads: int) -> list[np.ndarray]:
    """The ids of each text, which are its own if it was decoded from some."""
    plain = [text for text in texts if not isinstance(text, DecodedText)]
    encoded = iter(vocabulary.encode_all(plain, threads) if plain else ())
    return [text.ids if isinstance(text, DecodedText) else next(encoded) for text in texts]


def without_start(ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """A text's ids without a start token that it has itself, since one will be added."""
    return ids[1:] if len(ids) and ids[0] == vocabulary.start_id else ids


def without_end(ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """A text's ids without an end of sequence that it has itself, since one will be added."""
    return ids[:-1] if len(ids) and ids[-1] == vocabulary.eos_id else ids


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the common prefix of two arrays of token ids."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def shared_start(first: str, second: str) -> str:
    """The longest text with which both begin."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differing, len(second))]


def cut_between_words(blocks: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Cuts a document's blocks of text anew between words, so that no token spans a cut.

    It yields (the end of the text before, the block). A tokenizer may treat the start of a text
    specially, so it needs that context for a block from the middle.
    """
    before = waiting = ""
    for block in blocks:
        if waiting:
            reach = max(len(waiting) - _SEAM_REACH, 0)
            seams = (seam.match(waiting, reach) for seam in _SEAMS)
            cut = next((seam.end() for seam in seams if seam), len(waiting))
            yield before, waiting[:cut]
            before = waiting[:cut][-_CONTEXT_CHARACTERS:]
            waiting = waiting[cut:]
        waiting += block
    if waiting:
        yield before, waiting


class LostCharacters:
    """Counts the characters that a vocabulary drops or turns into spaces."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        """Finds which characters, such as line breaks and tabs, this vocabulary does not keep."""
        self.counts = Counter[str]()
        self._lost = [x for x in _CHARACTER_NAMES if vocabulary.model and vocabulary.loses(x)]

    def add(self, text: str) -> None:
        """Counts the characters of `text` that the vocabulary will lose."""
        for character in self._lost:
            count = text.count(character)
            if count:
                self.counts[character] += count


def warn_of_lost_characters(counts: Mapping[str, int], name: str) -> None:
    """Warns of characters, such as line breaks, that the vocabulary drops from the data `name`.

    `counts` says how often the data has each.
    """
    if counts:
        lost = " and ".join(f"{n:,} {_CHARACTER_NAMES[x]}" for x, n in counts.items())
        log.warning("The vocabulary has no token for %s of %s, so they are lost.", lost, name)
