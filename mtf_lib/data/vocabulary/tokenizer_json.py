"""The vocabulary of a Hugging Face `tokenizer.json`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models

from mtf_lib.data.vocabulary.kinds import Vocabulary, sentinel_name
from mtf_lib.system.errors import UserError

# With `tidies_spaces`, decoding drops the spaces around each of these.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# GPT-2's kind spells a byte as that character if it is visible, and the others from U+0100 on.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + number): byte
    for number, byte in enumerate(x for x in range(256) if x not in _VISIBLE_BYTES)
}


def _unknown_id(tokenizer: Tokenizer, model: bytes) -> int | None:
    """The id that stands for text with no token, whatever the tokenizer calls it."""
    if isinstance(tokenizer.model, models.Unigram):
        return json.loads(model)["model"]["unk_id"]  # The library does not show it.
    name = tokenizer.model.unk_token
    # GPT-2's kind may name its end token here, though it has a token for every byte.
    if isinstance(tokenizer.decoder, decoders.ByteLevel) and name == "<|endoftext|>":
        return None
    return tokenizer.token_to_id(name or "<unk>")


def _sentinel_ids(tokenizer: Tokenizer, size: int) -> tuple[int, ...]:
    """The ids of <extra_id_0>, <extra_id_1>, ..., up to the first that has none below `size`."""
    ids: list[int] = []
    while True:
        token = tokenizer.token_to_id(sentinel_name(len(ids)))
        if token is None or token >= size:
            return tuple(ids)
        ids.append(token)


class TokenizerVocabulary(Vocabulary):
    """The tokens of a `tokenizer.json`, whose content is `model`.

    As in `transformers`, any token may be generated, and special ones are not printed.

    Args:
        size: The number of rows in the model's embedding, some of which no token may use.
        tidies_spaces: Decoding drops the space before punctuation and English contractions.
        companions: The tokenizer's other files, by name, which an export gives back.
        splits_special_tokens: The name of a special token in a text is ordinary text.
        drops_broken_bytes: The tokens are ByT5's, whose decoding drops bytes that are not UTF-8.
        config_ids: The special ids of the model's `config.json`, which an export gives back.
    """

    kind = "tokenizer"
    control_ids = ()

    def __init__(
        self,
        model: bytes,
        size: int,
        start_id: int,
        end_ids: Sequence[int],
        adds_start: bool,
        tidies_spaces: bool,
        companions: Mapping[str, str],
        name: str = "The vocabulary",
        splits_special_tokens: bool = False,
        drops_broken_bytes: bool = False,
        config_ids: Mapping[str, int | list[int]] | None = None,
    ) -> None:
        """Loads the content of a `tokenizer.json`, and checks that its ids fit the model's `size`.

        It is set never to cut or pad a text. Added tokens may lie beyond `size`, and are then
        listed in `tokens_without_embedding`.

        Args:
            adds_start: A language model reads `start_id` before each prompt.
            tidies_spaces: Decoding drops the space before punctuation and English contractions.
            companions: The contents of the tokenizer's other files, by name, kept for an export.
            splits_special_tokens: The name of a special token in a text is ordinary text.
            drops_broken_bytes: Decoding drops bytes that are not UTF-8, as ByT5's does.
            config_ids: The special ids of the model's `config.json`, kept for an export.
        """
        try:
            self._tokenizer = tokenizer = Tokenizer.from_buffer(model)
        except ValueError as error:
            raise UserError(f"{name} is not a tokenizer: {error}.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = splits_special_tokens
        self.model = model
        self.size = size
        self.start_id = start_id
        self.eos_id = end_ids[0]
        self._end_ids = tuple(end_ids)
        self.adds_start = adds_start
        self.tidies_spaces = tidies_spaces
        self.companions = companions
        self.splits_special_tokens = splits_special_tokens
        self.drops_broken_bytes = drops_broken_bytes
        self.config_ids = dict(config_ids or {})
        self.unknown_id = _unknown_id(tokenizer, model)

        added = dict(sorted(tokenizer.get_added_tokens_decoder().items()))
        self.added_tokens: dict[int, str] = {token: entry.content for token, entry in added.items()}
        ids = tokenizer.get_vocab().values()
        # A token is often added, for padding, to a model that is not then given a row for it.
        if any(token >= size and token not in added for token in ids):
            raise UserError(f"{name} has {max(ids) + 1} ids, but the model has only {size}.")
        self.tokens_without_embedding = [
            entry.content for token, entry in added.items() if token >= size
        ]
        self._usable = max((token for token in ids if token < size), default=-1) + 1

        self.sentinels = _sentinel_ids(tokenizer, size)
        self._unprinted_ids = {token for token, entry in added.items() if entry.special} - set(
            self.sentinels
        )

    @property
    def usable(self) -> int:
        """One more than the highest id with a token and an embedding. No later id is sampled."""
        return self._usable

    @property
    def end_ids(self) -> tuple[int, ...]:
        """All the ids that end a generated text, with `eos_id` first."""
        return self._end_ids

    @property
    def record(self) -> dict[str, Any]:
        """The arguments that restore this vocabulary. Optional ones are saved only if set."""
        names = "size", "start_id", "end_ids", "adds_start", "tidies_spaces", "companions"
        record = super().record | {name: getattr(self, name) for name in names}
        optional = "splits_special_tokens", "drops_broken_bytes", "config_ids"
        return record | {name: getattr(self, name) for name in optional if getattr(self, name)}

    def token_name(self, token: int) -> str | None:
        """The token as the tokenizer's files spell it. None for an id that no token has."""
        return self._tokenizer.id_to_token(token)

    @property
    def special_names(self) -> Mapping[int, str]:
        """The text of each token that was added to the tokenizer, special or not, by its id."""
        return self.added_tokens

    def encode_all(self, texts: Sequence[str], threads: int = 1) -> list[np.ndarray]:
        """The ids of each text. Refuses a token for which the model has no embedding."""
        encodings = self._tokenizer.encode_batch(list(texts), add_special_tokens=False)
        encoded = [np.array(encoding.ids, np.int32) for encoding in encodings]
        if self.tokens_without_embedding:
            self._check_embedded(max((int(ids.max(initial=0)) for ids in encoded), default=0))
        return encoded

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A text's ids, and the characters at which each token starts and stops."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        self._check_embedded(max(encoding.ids, default=0))
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        return np.array(encoding.ids, np.int32), starts, stops

    def _check_embedded(self, token: int) -> None:
        """Refuses an id for which the model has no embedding."""
        if token >= self.size:
            raise UserError(
                f"A text holds the token {self.token_name(token)}, whose id is {token}, "
                f"but the model has embeddings for only {self.size} ids."
            )

    def byte_count(self, ids: Sequence[int]) -> int:
        """How many bytes of UTF-8 text `ids` stand for, before any spaces are tidied away."""
        return len(self._untidied(ids).encode())

    def _token_bytes(self, token: int) -> bytes:
        """The byte that a token such as <0x41> stands for, or any other token's name in UTF-8."""
        name = self.token_name(token) or ""
        byte = _BYTE_TOKEN.fullmatch(name)
        return bytes.fromhex(byte[1]) if byte else name.encode()

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, perhaps part of a character. For a special one, its name."""
        name = self.token_name(token) or ""
        if token in self.added_tokens or _BYTE_TOKEN.fullmatch(name):
            return self._token_bytes(token)
        is_byte_level = isinstance(self._tokenizer.decoder, decoders.ByteLevel)
        if is_byte_level and set(name) <= _BYTE_OF_CHARACTER.keys():
            return bytes(_BYTE_OF_CHARACTER[character] for character in name)
        # After another token it keeps a space at its start.
        before = self.encode("2")
        return self._untidied([*before, token]).removeprefix(self._untidied(before)).encode()

    def may_change(self, text: str, last_token: int) -> bool:
        """Whether `text` ends in part of a character, or in a space that may yet be tidied away.

        Also after a token such as <0x41>: if a run of those ends broken, all of it becomes U+FFFD.
        """
        starts = tuple(spaced[:n] for spaced in _SPACED for n in range(1, len(spaced)))
        return (
            super().may_change(text, last_token)
            or (self.tidies_spaces and text.endswith((*starts, "'")))
            or bool(_BYTE_TOKEN.fullmatch(self.token_name(last_token) or ""))
        )

    def _untidied(self, ids: Sequence[int]) -> str:
        """The text of `ids`, with all its spaces."""
        printed = [token for token in ids if token not in self._unprinted_ids]
        if self.drops_broken_bytes:
            return b"".join(map(self._token_bytes, printed)).decode(errors="ignore")
        return self._tokenizer.decode(printed, skip_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without any special tokens other than sentinels."""
        text = self._untidied(ids)
        if self.tidies_spaces:
            for spaced in _SPACED:
                text = text.replace(spaced, spaced.strip())
        return text
