"""Tokens and their log-probabilities, as each endpoint writes them."""

import codecs
from collections.abc import Sequence
from typing import Any

from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.engine.rows import Token

# JSON has no infinity. OpenAI writes this for a token that is very unlikely.
_LOWEST = -9999.0


def _finite(log_prob: float) -> float:
    return log_prob if log_prob > _LOWEST else _LOWEST


class TokenWriter:
    """Writes the tokens of one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._bytes: dict[int, bytes] = {}

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to a text. An id that no token has adds nothing."""
        if token not in self._bytes:
            is_usable = token < self._vocabulary.usable
            self._bytes[token] = self._vocabulary.token_bytes(token) if is_usable else b""
        return self._bytes[token]

    def name(self, token: int) -> str:
        """A token's text. One that is part of a character is spelled out, as `bytes:\\xe2`."""
        content = self.bytes_of(token)
        try:
            return content.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)

    def offsets_in(self, text: str, ids: Sequence[int]) -> list[int]:
        """Where each token of a prompt begins in its `text`. A missing one takes no room."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offsets = []
        place = 0
        for token in ids:
            offsets.append(place)
            piece = decoder.decode(self.bytes_of(token))
            # A tokenizer may put a space before a text's first word.
            place += next((len(x) for x in (piece, piece.lstrip()) if text.startswith(x, place)), 0)
        return offsets

    def _rivals_by_name(self, token: Token) -> dict[str, float] | None:
        """A token's rivals, and itself. Of two with the same name, the likelier stays."""
        if token.log_prob is None:
            return None
        rivals: dict[str, float] = {}
        for rival, log_prob in [*token.rivals, (token.id, token.log_prob)]:
            rivals.setdefault(self.name(rival), _finite(log_prob))
        return rivals

    def for_completion(self, tokens: Sequence[Token], offsets: Sequence[int]) -> dict[str, Any]:
        """The `logprobs` of /v1/completions."""
        return {
            "tokens": [self.name(token.id) for token in tokens],
            "token_logprobs": [x.log_prob and _finite(x.log_prob) for x in tokens],
            "top_logprobs": list(map(self._rivals_by_name, tokens)),
            "text_offset": list(offsets),
        }

    def _entry(self, token: int, log_prob: float) -> dict[str, Any]:
        content = list(self.bytes_of(token))
        return {"token": self.name(token), "logprob": _finite(log_prob), "bytes": content}

    def for_chat(self, tokens: Sequence[Token]) -> dict[str, Any]:
        """The `logprobs` of /v1/chat/completions."""
        content = [
            self._entry(token.id, token.log_prob or 0.0)
            | {"top_logprobs": [self._entry(*rival) for rival in token.rivals]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}
