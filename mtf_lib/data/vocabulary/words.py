"""Vocabularies with an id for each word, as in Tensor2Tensor's `.tokens` files."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.piece_files import RESERVED, check_reserved, lines_of
from mtf_lib.system.errors import UserError

# The spellings of the word that stands for all those that are not listed.
_UNKNOWN = ("<unk>", "<UNK>", "UNK")


class WordVocabulary(Vocabulary):
    """The words of a `.tokens` file, given as its content. White space parts a text's words."""

    kind = "tokens"
    parts_texts = True

    def __init__(self, content: bytes, name: str = "The vocabulary") -> None:
        self._words = [line.strip() for line in lines_of(content, name)]
        check_reserved(self._words, name)
        self._name = name
        self.model = "".join(f"{word}\n" for word in self._words).encode()
        self.size = len(self._words)
        numbered = enumerate(self._words[len(RESERVED) :], len(RESERVED))
        self._ids = {word: number for number, word in numbered}
        self.unknown_id = next((self._ids[x] for x in _UNKNOWN if x in self._ids), None)

    def _id_of(self, word: str) -> int:
        number = self._ids.get(word, self.unknown_id)
        if number is None:
            raise UserError(
                f"{self._name} lacks the word '{word[:40]}', and has no line {_UNKNOWN[0]} to "
                "stand for it."
            )
        return number

    def encode_all(self, texts: Sequence[str], threads: int = 1) -> list[np.ndarray]:
        """An int32 array of ids for each text, with no start or end added."""
        return [np.fromiter(map(self._id_of, text.split()), np.int32) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        """The words of `ids`, parted by spaces, without padding and ends of sequence."""
        return " ".join(self._words[token] for token in ids if token >= len(RESERVED))

    def token_bytes(self, token: int) -> bytes:
        """A word after its space, or the name of a special token."""
        return self.chat_names.get(token, f" {self._words[token]}").encode()

    def loses(self, character: str) -> bool:
        """All white space becomes one space."""
        return character.isspace()


def commonest_words(lines: Iterable[str], size: int) -> WordVocabulary:
    """A vocabulary of up to `size` ids: the reserved ones, `<unk>`, and the commonest words."""
    special = [*RESERVED, _UNKNOWN[0]]
    counts = Counter(word for line in lines for word in line.split() if word not in special)
    words = [word for word, _ in counts.most_common(size - len(special))]
    return WordVocabulary("\n".join([*special, *words]).encode())
