"""From the files of one task, by way of a tokenized corpus, to a model's rows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from mtf_lib.data.corpus import Corpus
from mtf_lib.data.features import Example
from mtf_lib.data.pair_rows import PairRows
from mtf_lib.data.readers.sources import Source
from mtf_lib.data.records import Pair, RawExample
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.tasks import DataFiles, prepared_folder
from mtf_lib.data.tokenizing import cached_corpus, prepared_corpus
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

if TYPE_CHECKING:
    from mtf_lib.data.examples.text import TextExamples

_LEAST_TOKENS_IN_A_BLOCK = 2**12


class _Opened(NamedTuple):
    """A corpus, and the texts that it was made from. A prepared one has none."""

    corpus: Corpus
    source: Source | None

    @property
    def everything(self) -> range:
        """The numbers of all its pairs, or in a corpus of documents, of all its tokens."""
        return range(self.corpus.pair_count or self.corpus.size)


def _with_short_documents(source: Source, tokens: int) -> Source:
    """The same data with long documents cut short, so that a preview need not read them whole.

    Each keeps enough blocks of text to give well over `tokens` tokens.
    """
    blocks = 1 + tokens // _LEAST_TOKENS_IN_A_BLOCK

    def examples() -> Iterator[RawExample]:
        for example in source.examples():
            yield example if isinstance(example, Pair) else itertools.islice(example, blocks)

    return replace(source, identity=f"{source.identity} first {tokens}", examples=examples)


@dataclass(frozen=True)
class TextData:
    """Some `files` of text, read as a model's `examples`."""

    files: DataFiles
    examples: "TextExamples"
    row_format: RowFormat

    def _tokenize(self, source: Source) -> _Opened:
        """A source with its corpus of tokens, which comes from the cache if it is there."""
        vocabulary = self.row_format.vocabulary
        corpus = cached_corpus(source, vocabulary, self.examples, self.row_format.rules)
        corpus.report(source.notes)
        return _Opened(corpus, source)

    def _open(self, setting: str) -> _Opened:
        """The corpus of the files that the setting 'train' or 'evaluation' names."""
        rules = self.row_format.rules
        folder = prepared_folder(self.files.listed(setting))
        if folder is None:
            return self._tokenize(self.files.source(setting, rules))
        if self.files.preprocessor or not self.examples.reads_prepared:
            raise UserError(
                f"{folder} holds tokens, but a preprocessor or an Encoder needs the files "
                "that it was prepared from."
            )
        joined = self.examples.continues_prompt
        corpus = prepared_corpus(folder, self.row_format.vocabulary, joined, rules)
        corpus.report()
        return _Opened(corpus, None)

    def _rows(self, opened: _Opened, span: range, mixed: bool = False) -> Rows:
        """The rows for a `span` of the corpus. With `mixed`, pairs are shuffled before packing.

        `opened` is the tokenized corpus with its source texts. `span` numbers its pairs, or in a
        corpus of documents its tokens.
        """
        corpus, source = opened
        if not corpus.pair_count:
            return self.examples.document_rows(corpus, span, self.files.corruption, self.row_format)
        self.examples.check_reads_pairs(corpus.name)
        return PairRows(corpus, self.examples, self.row_format, span, mixed, source)

    def _split(self, opened: _Opened) -> tuple[range, range]:
        """The ranges of a corpus to train on and to hold out for evaluation, which is its end.

        They number its pairs, or in a corpus of documents its tokens.
        """
        size = len(opened.everything)
        share = self.files.held_out_share
        cut = int(size * (1 - share))
        if share and not 0 < cut < size:
            unit = "pairs" if opened.corpus.pair_count else "tokens"
            raise UserError(f"{opened.corpus.name} has {size} {unit}, too few to hold out {share}.")
        return range(cut), range(cut, size)

    def training_rows(self) -> tuple[Rows, Rows | None]:
        """The rows to train on, and those to evaluate on, if any."""
        opened = self._open("train")
        kept, held_out = self._split(opened)
        rows = self._rows(opened, kept, mixed=True)
        if self.files.evaluation:
            if self.files.holdout:
                log.warning("With evaluation data, the holdout is used for nothing. Set it to 0.")
            return rows, self.held_out_rows()
        return rows, self._rows(opened, held_out) if held_out else None

    def held_out_rows(self) -> Rows | None:
        """The rows to evaluate on, if any."""
        if self.files.evaluation:
            opened = self._open("evaluation")
            return self._rows(opened, opened.everything)
        if not self.files.held_out_share:
            return None
        opened = self._open("train")
        _, held_out = self._split(opened)
        return self._rows(opened, held_out)

    def rows_of(self, source: Source, training: bool) -> Rows:
        """Tokenizes and packs all of `source`, texts that are given in the place of the files.

        With `training`, input-target pairs are shuffled before packing.
        """
        opened = self._tokenize(source)
        return self._rows(opened, opened.everything, mixed=training)

    def first_examples(self, count: int) -> Iterator[Example]:
        """The first examples to train on, in the order of the data. Little more of it is read."""
        if prepared_folder(self.files.listed("train")):
            opened = self._open("train")
        else:
            source = self.files.source(limit=count)
            opened = self._tokenize(_with_short_documents(source, count * self.row_format.length))
        corpus = opened.corpus
        rows = self._rows(opened, range(min(corpus.pair_count, count) or corpus.size))
        return itertools.islice(rows.in_order(), count)
