"""Turning text into token ids and back."""

import copy
import hashlib
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sentencepiece

from mtf_lib.system.errors import UserError

MAX_SIZE = 2**20


class Vocabulary(ABC):
    """Turns text into token ids and back.

    Every example is read after `start_id`, and ends with `eos_id`.
    """

    # The name under which a saved vocabulary records its class.
    kind: str
    size: int
    start_id = 0
    eos_id = 1
    unknown_id: int | None = None
    # Never a target, so never sampled.
    control_ids: tuple[int, ...] = (0,)
    # The content of the file that defines the tokens, if there is one.
    model = b""
    # Whether a language model reads `start_id` before a prompt that is not empty.
    adds_start = True
    # Whether the end of a text always ends a word, so that a target cannot continue one.
    parts_texts = False
    # The ids of <extra_id_0>, <extra_id_1>, ...
    sentinels: tuple[int, ...] = ()
    # The contents of a Hugging Face tokenizer's other files, by name.
    companions: Mapping[str, str] = {}
    # The run's own chat template, if it has one, and the day that any template takes for today.
    chat_template: str | None = None
    chat_date: str | None = None

    def for_chat(self, template: str | None, date: str | None) -> "Vocabulary":
        """A copy with that `chat_template` and `chat_date`, neither of which is saved with it."""
        vocabulary = copy.copy(self)
        vocabulary.chat_template = template
        vocabulary.chat_date = date
        return vocabulary

    @property
    def plain(self) -> "Vocabulary":
        """This vocabulary without the sentinels and unused ids that `add_sentinels` has added.

        Sentinels are T5's `<extra_id_N>` tokens, which stand for the spans cut out of a text. Here
        none were added, so it is itself.
        """
        return self

    @property
    def usable(self) -> int:
        """The number of ids in use. Those from here up to `size` stand for no text."""
        return self.size

    @property
    def end_ids(self) -> tuple[int, ...]:
        """All the ids that end a sample, with `eos_id` first."""
        return (self.eos_id,)

    @property
    def special_names(self) -> Mapping[int, str]:
        """The added and special tokens that a text can hold, by their ids."""
        return {}

    @property
    def chat_names(self) -> Mapping[int, str]:
        """The texts by which a chat template writes special tokens, by their ids."""
        return self.special_names or {self.start_id: "<s>", self.eos_id: "</s>"}

    @abstractmethod
    def encode_all(self, texts: Sequence[str], threads: int = 1) -> list[np.ndarray]:
        """An int32 array of ids for each text, with no start or end added."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text that `ids` stand for."""

    def encode(self, text: str) -> list[int]:
        """The ids of one text, with no start or end added."""
        return self.encode_all([text])[0].tolist()

    def byte_count(self, ids: Sequence[int]) -> int:
        """How many bytes of UTF-8 text `ids` stand for."""
        return len(self.decode(ids).encode())

    def continuation(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add to `prompt`. Decoded alone, they could lose a leading space."""
        before = self.decode(prompt)
        after = self.decode([*prompt, *ids])
        return after.removeprefix(before) if after.startswith(before) else self.decode(ids)

    def loses(self, character: str) -> bool:
        """Whether a character is gone from a text that has been encoded and decoded."""
        return character not in self.decode(self.encode(f"a{character}a"))

    def may_change(self, text: str, last_token: int) -> bool:
        """Whether more tokens may alter the end of some decoded `text`, and not just add to it."""
        return text.endswith("\ufffd")

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, perhaps part of a character. For a special one, its name."""
        if token in self.chat_names:
            return self.chat_names[token].encode()
        return self.continuation(self.encode("2"), [token]).encode()

    @property
    def fingerprint(self) -> str:
        """A text that names the vocabulary in messages, and differs if any token does."""
        digest = f", {hashlib.sha256(self.model).hexdigest()[:16]}" if self.model else ""
        return f"{self.kind} ({self.size} ids{digest})"

    @property
    def record(self) -> dict[str, Any]:
        """The JSON fields that are saved beside `model`, and restore the vocabulary with it.

        `model` is the content of the tokenizer's file, if there is one.
        """
        return {"kind": self.kind}


class ByteVocabulary(Vocabulary):
    """A token for each UTF-8 byte. Its id is the byte plus 2, after the start and the end."""

    kind = "bytes"
    _OFFSET = 2
    size = 256 + _OFFSET

    def encode_all(self, texts: Sequence[str], threads: int = 1) -> list[np.ndarray]:
        """An int32 array for each text: its UTF-8 bytes, moved up past the special ids."""
        return [
            np.frombuffer(text.encode(), np.uint8).astype(np.int32) + self._OFFSET for text in texts
        ]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without start and end tokens. Broken UTF-8 becomes U+FFFD."""
        return bytes(token - self._OFFSET for token in ids if token >= self._OFFSET).decode(
            errors="replace"
        )

    def byte_count(self, ids: Sequence[int]) -> int:
        """How many of `ids` are bytes, whether or not those are whole characters."""
        return sum(token >= self._OFFSET for token in ids)

    def token_bytes(self, token: int) -> bytes:
        """The token's byte, or the name of a special one."""
        is_byte = self._OFFSET <= token < self.size
        return bytes([token - self._OFFSET]) if is_byte else super().token_bytes(token)


class IdVocabulary(Vocabulary):
    """For data that is tokens already. Its text is their ids, parted by spaces."""

    kind = "ids"

    def __init__(self, size: int) -> None:
        self.size = size

    @property
    def record(self) -> dict[str, Any]:
        """The JSON fields that restore this vocabulary: its kind and its size."""
        return super().record | {"size": self.size}

    def _parse_ids(self, text: str) -> np.ndarray:
        """The ids that a text spells out. Refuses a word that is no ordinary id."""
        words = text.split()
        for word in words:
            if not (word.isdecimal() and self.eos_id < int(word) < self.size):
                raise UserError(
                    f"'{word[:20]}' is not a token id from 2 to {self.size - 1}. 0 is padding and "
                    "1 is the end of sequence, so they may only end a row."
                )
        return np.array(words, np.int32)

    def encode_all(self, texts: Sequence[str], threads: int = 1) -> list[np.ndarray]:
        """An array for each text, which is itself a list of ids that are parted by spaces."""
        return list(map(self._parse_ids, texts))

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(f"{token} " for token in ids)


class SentencePieceVocabulary(Vocabulary):
    """The pieces of a SentencePiece model, given as its file's content. `name` is for messages."""

    kind = "sentencepiece"

    def __init__(self, model: bytes, name: str = "The vocabulary") -> None:
        """Loads a SentencePiece model from its file's content, and reads its special ids.

        Examples start from its beginning-of-sequence id, or failing that its padding or its end.
        """
        self.model = model
        self._pieces = pieces = sentencepiece.SentencePieceProcessor()
        try:
            pieces.load_from_serialized_proto(model)
        except (RuntimeError, ValueError, OSError):
            raise UserError(f"{name} is not a SentencePiece model.") from None
        if pieces.eos_id() < 0:
            raise UserError(f"{name} has no end-of-sequence piece. Train it with an eos_id.")
        self.size = pieces.get_piece_size()
        self.eos_id = pieces.eos_id()
        self.unknown_id = pieces.unk_id()
        self.control_ids = tuple(
            token for token in (pieces.bos_id(), pieces.pad_id()) if token >= 0
        )
        self.start_id = self.control_ids[0] if self.control_ids else self.eos_id

    def encode_all(self, texts: Sequence[str], threads: int = 1) -> list[np.ndarray]:
        encoded = self._pieces.encode(list(texts), num_threads=threads)
        return [np.array(ids, np.int32) for ids in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        return self._pieces.decode(list(ids)) if len(ids) else ""

    def token_bytes(self, token: int) -> bytes:
        """What one piece adds within a text. One such as <0x41> is a byte."""
        if self._pieces.is_byte(token):
            return bytes.fromhex(self._pieces.id_to_piece(token)[3:5])
        return super().token_bytes(token)


def sentinel_name(number: int) -> str:
    """The text of a sentinel: T5's token that stands for the `number`-th span cut from a text."""
    return f"<extra_id_{number}>"


class _ExtendedVocabulary(Vocabulary):
    """A `plain` vocabulary, then `extra_ids` sentinels, then unused ids up to `size`."""

    def __init__(self, plain: Vocabulary, extra_ids: int, size: int) -> None:
        """Adds `extra_ids` sentinels after the ids of `plain`. As in T5, they count downwards.

        Sentinels are T5's `<extra_id_N>` tokens, which stand for the spans cut out of a text.
        `size` is the total of ids, with any unused ones at the end.
        """
        self._plain = plain
        self.size = size
        self.kind = plain.kind
        self.model = plain.model
        self.unknown_id = plain.unknown_id
        self.start_id = plain.start_id
        self.eos_id = plain.eos_id
        self.control_ids = plain.control_ids
        self.sentinels = tuple(reversed(range(plain.size, plain.size + extra_ids)))
        self._sentinel_ids = {
            sentinel_name(number): token for number, token in enumerate(self.sentinels)
        }

    @property
    def plain(self) -> Vocabulary:
        """The wrapped vocabulary, without the `<extra_id_N>` tokens and unused ids added here."""
        return self._plain

    @property
    def usable(self) -> int:
        """How many ids stand for text: the wrapped vocabulary's and the `<extra_id_N>`."""
        return self._plain.size + len(self.sentinels)

    @property
    def record(self) -> dict[str, Any]:
        """The JSON fields that restore this vocabulary: its kind, its sentinels and its size."""
        return super().record | {"extra_ids": len(self.sentinels), "size": self.size}

    def _encode_with_sentinels(self, text: str) -> np.ndarray:
        """Encodes a text in which names such as <extra_id_0> stand for sentinels."""
        ids = []
        for part in re.split(r"(<extra_id_\d+>)", text):
            if part in self._sentinel_ids:
                ids.append(self._sentinel_ids[part])
            else:
                ids += self._plain.encode(part)
        return np.array(ids, np.int32)

    def encode_all(self, texts: Sequence[str], threads: int = 1) -> list[np.ndarray]:
        """The plain vocabulary's ids for each text, but a sentinel for each `<extra_id_N>`."""
        encoded = zip(texts, self._plain.encode_all(texts, threads), strict=True)
        return [
            self._encode_with_sentinels(text) if "<extra_id_" in text else ids
            for text, ids in encoded
        ]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, with sentinels by their names, and without unused ids."""
        used = [token for token in ids if token < self.usable]
        texts = []
        for is_plain, run in itertools.groupby(used, lambda token: token < self._plain.size):
            if is_plain:
                texts.append(self._plain.decode(list(run)))
            else:
                texts += [sentinel_name(self.usable - 1 - token) for token in run]
        return "".join(texts)

    def token_bytes(self, token: int) -> bytes:
        """The wrapped vocabulary's bytes for its own tokens, and a sentinel's name."""
        is_plain = token < self._plain.size
        return self._plain.token_bytes(token) if is_plain else self.decode([token]).encode()

    def loses(self, character: str) -> bool:
        """Whether the wrapped vocabulary does."""
        return self._plain.loses(character)

    def may_change(self, text: str, last_token: int) -> bool:
        """Whether the wrapped vocabulary's text may, after one of its own tokens."""
        return last_token < self._plain.size and self._plain.may_change(text, last_token)


def add_sentinels(plain: Vocabulary, extra_ids: int = 0, size: int = 0) -> Vocabulary:
    """`plain` with `extra_ids` sentinels after its own ids, and then unused ids up to `size`.

    As in T5, <extra_id_0> has the highest id of the sentinels.
    """
    size = max(size, plain.size + extra_ids)
    return plain if size == plain.size else _ExtendedVocabulary(plain, extra_ids, size)
