"""The text of one shard, and how it becomes tokens."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mtf_lib.data import token_ids
from mtf_lib.data.reading import RULES
from mtf_lib.data.records import Document, Pair
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary

if TYPE_CHECKING:
    from mtf_lib.data.examples.text import TextExamples

# Each text costs memory of its own, however short it is.
_TEXT_OVERHEAD = 64


class TextBlock(NamedTuple):
    """A part of a document. `before` is the end of the part before it, where that matters."""

    text: str
    before: str
    is_first: bool
    is_last: bool


@dataclass
class ShardText:
    """Pairs, or the blocks of documents. `weight` stands for the memory that they take."""

    parts: list = field(default_factory=list)
    weight: int = 0
    empty_documents: int = 0

    def add(self, part: Pair | TextBlock) -> None:
        """Appends a pair or a block, and adds the memory that its texts take to `weight`."""
        self.parts.append(part)
        self.weight += sum(len(text) + _TEXT_OVERHEAD for text in _texts(part))


def _texts(part: Pair | TextBlock) -> tuple[str, ...]:
    return (part.inputs, part.targets) if isinstance(part, Pair) else (part.text,)


@dataclass
class ShardTokens:
    """A shard's tokens, the offsets at which its documents end, and counts for the user."""

    tokens: np.ndarray
    ends: np.ndarray
    unknown_tokens: int
    lost_characters: Counter[str]
    merged_seams: int


class TokenizedPairs(NamedTuple):
    """The ids of some pairs, without ends of sequence.

    Attributes:
        merged_seams: How many pairs have a token that spans the end of their input.
        targets_are_tokens: False if the targets are classes.
    """

    inputs: list[np.ndarray]
    targets: list[np.ndarray]
    merged_seams: int = 0
    targets_are_tokens: bool = True


@dataclass(frozen=True)
class Tokenization:
    """How text becomes the tokens of a corpus for some `examples`. A pair is two documents."""

    vocabulary: Vocabulary
    examples: "TextExamples"
    rules: int = RULES

    @property
    def identity(self) -> tuple[object, ...]:
        """What decides the tokens, beside the text and the vocabulary's fingerprint.

        It is part of the key under which tokenized data is cached.
        """
        vocabulary = self.vocabulary
        special = vocabulary.start_id, vocabulary.eos_id, vocabulary.adds_start
        return self.rules, *special, *self.examples.tokenization_identity

    def blocks(self, document: Document) -> Iterator[TextBlock]:
        """A document in parts that can be tokenized one by one."""
        texts = filter(None, document)
        needs_words = isinstance(self.vocabulary, TokenizerVocabulary)
        if self.rules > 1 and (needs_words or self.vocabulary.plain.parts_texts):
            cut = token_ids.cut_between_words(texts)
        else:
            cut = (("", text) for text in texts)
        current = next(cut, None)
        is_first = True
        while current:
            following = next(cut, None)
            before, text = current
            yield TextBlock(text, before, is_first, is_last=following is None)
            current = following
            is_first = False

    def _block_ids(self, block: TextBlock, ids: np.ndarray) -> np.ndarray:
        """A block's own ids, from the `ids` of the block together with the text before it.

        A block is a part of a long document, tokenized after some context so that it is not taken
        for a text's start. A start or end token of the document's own is dropped, from version 2 of
        the reading rules on.
        """
        vocabulary = self.vocabulary
        if block.before:
            (before,) = vocabulary.encode_all([block.before])
            is_apart = token_ids.shared_length(before, ids) == len(before)
            ids = ids[len(before) :] if is_apart else vocabulary.encode_all([block.text])[0]
        if self.rules > 1 and block.is_first:
            ids = token_ids.without_start(ids, vocabulary)
        if self.rules > 1 and block.is_last:
            ids = token_ids.without_end(ids, vocabulary)
        return ids

    def encode(self, text: ShardText, threads: int) -> ShardTokens:
        """The tokens of a shard, with an end of sequence after each document."""
        vocabulary = self.vocabulary
        end = np.array([vocabulary.eos_id], np.int32)
        pieces = []
        merged_seams = 0
        if isinstance(text.parts[0], TextBlock):
            texts = [x.before + x.text if x.before else x.text for x in text.parts]
            encoded = token_ids.encode_texts(texts, vocabulary, threads)
            of_text = list(map(self._block_ids, text.parts, encoded))
            for block, ids in zip(text.parts, of_text, strict=True):
                pieces += [ids, end] if block.is_last else [ids]
        else:
            pairs = self.examples.tokenize_pairs(text.parts, vocabulary, self.rules, threads)
            of_text = pairs.inputs + pairs.targets if pairs.targets_are_tokens else pairs.inputs
            merged_seams = pairs.merged_seams
            for inputs, targets in zip(pairs.inputs, pairs.targets, strict=True):
                pieces += [inputs, end, targets, end]
        lost = token_ids.LostCharacters(vocabulary)
        for part in text.parts:
            for part_text in _texts(part):
                lost.add(part_text)
        piece_ends = np.cumsum([len(piece) for piece in pieces])
        return ShardTokens(
            tokens=np.concatenate(pieces),
            ends=piece_ends[[piece is end for piece in pieces]],
            unknown_tokens=sum(int(np.count_nonzero(x == vocabulary.unknown_id)) for x in of_text),
            lost_characters=lost.counts,
            merged_seams=merged_seams,
        )
