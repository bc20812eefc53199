"""From the files of one task, by way of a tokenized corpus, to a model's rows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from mtf_lib.data.chat.conversations import marked_conversations
from mtf_lib.data.chat.messages import Conversation
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.features import Example
from mtf_lib.data.marked_rows import MarkedRows, marked_corpus
from mtf_lib.data.pair_rows import PairRows
from mtf_lib.data.readers.sources import HoldsConversations, Source
from mtf_lib.data.reading import IdMeanings
from mtf_lib.data.records import Pair, RawExample
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.splitting import SplitData
from mtf_lib.data.tasks import prepared_folder
from mtf_lib.data.tokenizing import cached_corpus, prepared_corpus
from mtf_lib.data.window_rows import WindowRows
from mtf_lib.system.errors import UserError

if TYPE_CHECKING:
    from mtf_lib.data.examples.text import TextExamples

_LEAST_TOKENS_IN_A_BLOCK = 2**12


class _Opened(NamedTuple):
    """A corpus, and the texts that it was made from. A prepared one has none."""

    corpus: Corpus
    source: Source | None
    holds_conversations: bool = False


def _with_short_documents(source: Source, tokens: int) -> Source:
    """The same data with long documents cut short, so that a preview need not read them whole.

    Each keeps enough blocks of text to give well over `tokens` tokens.
    """
    blocks = 1 + tokens // _LEAST_TOKENS_IN_A_BLOCK

    def examples() -> Iterator[RawExample]:
        for example in source.examples():
            if isinstance(example, Pair | Conversation):
                yield example
            else:
                yield itertools.islice(example, blocks)

    return replace(source, identity=f"{source.identity} first {tokens}", examples=examples)


@dataclass(frozen=True)
class TextData(SplitData[_Opened]):
    """Some `files` of text, read as a model's `examples`."""

    examples: "TextExamples"
    row_format: RowFormat

    @property
    def _id_meanings(self) -> IdMeanings:
        return IdMeanings(self.row_format.vocabulary, self.examples.class_names)

    def _tokenize(self, source: Source) -> _Opened:
        """A source with its corpus of tokens, which comes from the cache if it is there."""
        vocabulary = self.row_format.vocabulary
        try:
            corpus = cached_corpus(source, vocabulary, self.examples, self.row_format.rules)
        except HoldsConversations:
            if not self.examples.continues_prompt:
                raise
            conversations = marked_conversations(source, self.row_format)
            return _Opened(marked_corpus(conversations, self.row_format), source, True)
        corpus.report(source.notes)
        return _Opened(corpus, source)

    def open(self, setting: str) -> _Opened:
        """The corpus of the files that the setting 'train' or 'evaluation' names."""
        rules = self.row_format.rules
        folder = prepared_folder(self.files.listed(setting))
        if folder is None:
            return self._tokenize(self.files.source(setting, rules, ids=self._id_meanings))
        if self.files.preprocessor or not self.examples.reads_prepared:
            raise UserError(
                f"{folder} holds tokens, but a preprocessor or an Encoder needs the files "
                "that it was prepared from."
            )
        joined = self.examples.continues_prompt
        corpus = prepared_corpus(folder, self.row_format.vocabulary, joined, rules)
        corpus.report()
        return _Opened(corpus, None)

    def describe(self, opened: _Opened) -> tuple[str, int, str]:
        """The corpus's name, and how many conversations or pairs it has, or else tokens."""
        corpus = opened.corpus
        if not corpus.pair_count:
            return corpus.name, corpus.size, "tokens"
        unit = "conversations" if opened.holds_conversations else "pairs"
        return corpus.name, corpus.pair_count, unit

    def rows(self, opened: _Opened, span: range, training: bool) -> Rows:
        """The rows for a `span` of the corpus. For `training`, pairs are shuffled, then packed."""
        corpus, source, holds_conversations = opened
        row_format = self.row_format
        if row_format.stride and not training:
            if corpus.pair_count or self.files.corruption or not self.examples.continues_prompt:
                raise UserError("--stride is for a language model on documents.")
            return WindowRows(corpus, row_format.length, span, row_format.stride)
        if holds_conversations:
            return MarkedRows(corpus, 1, row_format.length, span, training)
        if not corpus.pair_count:
            return self.examples.document_rows(corpus, span, self.files.corruption, row_format)
        self.examples.check_reads_pairs(corpus.name)
        return PairRows(corpus, self.examples, row_format, span, training, source)

    def rows_of(self, source: Source, training: bool) -> Rows:
        """Tokenizes and packs all of `source`, texts that are given in the place of the files.

        With `training`, input-target pairs are shuffled before packing.
        """
        return self.all_rows(self._tokenize(source), training)

    def first_examples(self, count: int) -> Iterator[Example]:
        """The first examples to train on, in the order of the data. Little more of it is read."""
        if prepared_folder(self.files.listed("train")):
            opened = self.open("train")
        else:
            source = self.files.source(limit=count, ids=self._id_meanings)
            opened = self._tokenize(_with_short_documents(source, count * self.row_format.length))
        corpus = opened.corpus
        span = range(min(corpus.pair_count, count) or corpus.size)
        in_order = replace(self, row_format=replace(self.row_format, stride=None))
        rows = in_order.rows(opened, span, training=False)
        return itertools.islice(rows.in_order(), count)
