"""The text of one shard, and how it becomes tokens."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mtf_lib.data import token_ids
from mtf_lib.data.labels import Labels
from mtf_lib.data.reading import RULES
from mtf_lib.data.records import Document, Pair
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from mtf_lib.models.form import UNSCORED, Form, Kind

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


# Ids, and whether they end a document.
_Run = tuple[np.ndarray, bool]


@dataclass(frozen=True)
class Tokenization:
    """How a model of some `form` gets the ids of its examples.

    A pair is two documents. For an encoder, the second is its classes, counted from UNSCORED.
    """

    vocabulary: Vocabulary
    form: Form
    rules: int = RULES

    @property
    def identity(self) -> tuple[object, ...]:
        """What decides the tokens, beside the text and the vocabulary's fingerprint."""
        vocabulary, form = self.vocabulary, self.form
        special = vocabulary.start_id, vocabulary.eos_id, vocabulary.adds_start
        return self.rules, *special, form.kind.name, form.labels, form.label_each

    def blocks(self, document: Document) -> Iterator[TextBlock]:
        texts = filter(None, document)
        if self.rules > 1 and isinstance(self.vocabulary, TokenizerVocabulary):
            cut = token_ids.cut_between_words(texts)
        else:
            cut = (("", text) for text in texts)
        current, is_first = next(cut, None), True
        while current:
            following = next(cut, None)
            before, text = current
            yield TextBlock(text, before, is_first, is_last=following is None)
            current, is_first = following, False

    def _block_ids(self, block: TextBlock, ids: np.ndarray) -> np.ndarray:
        """From the `ids` of a block with the text before it, to its own."""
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

    def _of_blocks(self, blocks: Sequence[TextBlock], threads: int) -> list[_Run]:
        encoded = self.vocabulary.encode_all([x.before + x.text for x in blocks], threads)
        return [
            (self._block_ids(x, ids), x.is_last) for x, ids in zip(blocks, encoded, strict=True)
        ]

    def _of_pairs(self, pairs: Sequence[Pair], threads: int) -> tuple[list[np.ndarray], int]:
        """Each input and then its target, and how many pairs have a token across their seam."""
        vocabulary, kind = self.vocabulary, self.form.kind
        # Bytes and ids are the same joined and apart.
        joins = self.rules > 1 and kind is Kind.CONTINUED and bool(vocabulary.model)
        inputs = vocabulary.encode_all([pair.inputs for pair in pairs], threads)
        texts = [pair.inputs + pair.targets if joins else pair.targets for pair in pairs]
        documents, merged = [], 0
        for given, wanted in zip(inputs, vocabulary.encode_all(texts, threads), strict=True):
            if joins:
                seam = token_ids.shared_length(given, wanted)
                merged += seam < len(given)
                given, wanted = wanted[:seam], wanted[seam:]
            if self.rules > 1:
                given = token_ids.input_ids(given, kind, vocabulary)
                wanted = token_ids.without_end(wanted, vocabulary)
            documents += [given, wanted]
        return documents, merged

    def _of_labelled(self, pairs: Sequence[Pair]) -> list[np.ndarray]:
        labels, documents = Labels(self.form, self.vocabulary), []
        for ids, classes in map(labels.aligned, pairs):
            documents += [ids, classes - UNSCORED]
        return documents

    def encode(self, text: ShardText, threads: int) -> ShardTokens:
        vocabulary, merged = self.vocabulary, 0
        if isinstance(text.parts[0], TextBlock):
            runs = self._of_blocks(text.parts, threads)
            of_text = [ids for ids, _ in runs]
        elif self.form.kind is Kind.LABELLED:
            documents = self._of_labelled(text.parts)
            runs, of_text = [(ids, True) for ids in documents], documents[0::2]
        else:
            of_text, merged = self._of_pairs(text.parts, threads)
            runs = [(ids, True) for ids in of_text]
        lost = token_ids.LostCharacters(vocabulary)
        for part in text.parts:
            for piece in _texts(part):
                lost.add(piece)
        end = np.array([vocabulary.eos_id], np.int32)
        arrays = [x for ids, closes in runs for x in ((ids, end) if closes else (ids,))]
        return ShardTokens(
            tokens=np.concatenate(arrays),
            ends=np.cumsum(list(map(len, arrays)))[[x is end for x in arrays]],
            unknown_tokens=sum(int(np.count_nonzero(x == vocabulary.unknown_id)) for x in of_text),
            lost_characters=lost.counts,
            merged_seams=merged,
        )
