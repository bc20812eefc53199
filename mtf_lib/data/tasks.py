"""One task: its data, and how that becomes a model's rows."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from mtf_lib.data.arrangement import Arrangement, Example
from mtf_lib.data.arrays import ArrayRows, npz_rows
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.images.pictures import Augmentation
from mtf_lib.data.images.rows import ImageRows
from mtf_lib.data.images.sources import open_images
from mtf_lib.data.pair_rows import PairRows
from mtf_lib.data.readers.sources import PREFIXES, Source, open_source
from mtf_lib.data.reading import QUOTES, RULES, Reading
from mtf_lib.data.records import Pair, Preprocessor, RawExample
from mtf_lib.data.rows import DocumentRows, Rows, document_pieces
from mtf_lib.data.span_corruption import CorruptedRows, SpanCorruption
from mtf_lib.data.tokenizing import cached_corpus, is_prepared, prepared_corpus
from mtf_lib.models.form import Form, Kind
from mtf_lib.system import files, text_files
from mtf_lib.system.checks import as_list, check_choice, check_number, check_part
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_BUILT_IN_HOLDOUT = 0.1
_LEAST_TOKENS_IN_A_BLOCK = 2**12
_READ_PAIRS = (Kind.SEPARATE, Kind.LABELLED)
_SPLITS = {"train": "train", "evaluation": "validation"}


def prepared_folder(patterns: Sequence[str]) -> str | None:
    paths = (files.absolute(pattern) for pattern in patterns if not pattern.startswith(PREFIXES))
    folders = list(filter(is_prepared, paths))
    if folders and len(patterns) > 1:
        raise UserError(f"{folders[0]} is a prepared corpus, so it cannot be joined to other data.")
    return folders[0] if folders else None


def _shortened(source: Source, tokens: int) -> Source:
    """With each long document cut, well after it has given that many tokens."""
    blocks = 1 + tokens // _LEAST_TOKENS_IN_A_BLOCK

    def examples() -> Iterator[RawExample]:
        for example in source.examples():
            yield example if isinstance(example, Pair) else itertools.islice(example, blocks)

    return replace(source, identity=f"{source.identity} first {tokens}", examples=examples)


def _tokenized(source: Source, arrangement: Arrangement) -> Corpus:
    corpus = cached_corpus(source, arrangement.vocabulary, arrangement.form, arrangement.rules)
    corpus.report(source.notes)
    return corpus


@dataclass(frozen=True)
class DataFiles:
    """Paths, globs or data sets such as `tfds:NAME`, and how to read them.

    Attributes:
        holdout: With no `evaluation`, evaluate on this share of `train`, from its end, and do
            not train on it. The default is none, or a tenth of the built-in text.
        fields: The name of a document's field or column, or those of a pair's two.
        preprocessor: Called with each record, as a dict. It returns one with `text`, or with
            `inputs` and `targets`; or a list of those; or None to leave the record out.
        corruption: Turns documents into pairs. Pairs stay as they are.
        augmentation: Changes images at random, in training.
        encoding: That of text files, if it is not UTF-8.
        sheet: Which sheet of a workbook to read.
        quotes: Whether those in a table enclose cells ('csv'), or are 'text'.
    """

    train: str | Sequence[str] = ()
    evaluation: str | Sequence[str] = ()
    holdout: float | None = None
    fields: str | Sequence[str] = ()
    preprocessor: Preprocessor | None = None
    corruption: SpanCorruption | None = None
    augmentation: Augmentation | None = None
    _: KW_ONLY
    encoding: str | None = None
    sheet: str | None = None
    quotes: str | None = None

    def __post_init__(self) -> None:
        name = type(self).__name__
        for setting in "train", "evaluation":
            self.listed(setting)
        if len(self.listed("fields")) > 2:
            raise UserError(f"{name}.fields names one field or two, not {self.fields!r}.")
        check_number(f"{name}.holdout", self.holdout or 0, below=1)
        check_part(f"{name}.corruption", self.corruption or SpanCorruption(), "counts")
        check_part(f"{name}.augmentation", self.augmentation or Augmentation(), "moved")
        text_files.check_encoding(self.encoding)
        check_choice(f"{name}.quotes", self.quotes or QUOTES[0], QUOTES)
        if not isinstance(self.sheet, str | None):
            raise UserError(f"{name}.sheet takes the name of a sheet, not {self.sheet!r}.")
        if self.preprocessor is not None and not callable(self.preprocessor):
            raise UserError(f"{name}.preprocessor takes a function, written @name in gin.")

    def listed(self, setting: str) -> list[str]:
        return as_list(f"{type(self).__name__}.{setting}", getattr(self, setting))

    def reading(self, rules: int = RULES, limit: int | None = None) -> Reading:
        return Reading(self.listed("fields"), self.encoding, self.sheet, self.quotes, rules, limit)

    def source(
        self, setting: str = "train", rules: int = RULES, limit: int | None = None
    ) -> Source:
        reading = self.reading(rules, limit)
        return open_source(self.listed(setting), _SPLITS[setting], reading, self.preprocessor)

    @property
    def _held_share(self) -> float:
        if self.holdout is None:
            return 0 if self.train or self.evaluation else _BUILT_IN_HOLDOUT
        return self.holdout

    def _open(self, setting: str, arrangement: Arrangement) -> tuple[Corpus, Source | None]:
        folder = prepared_folder(self.listed(setting))
        if folder is None:
            source = self.source(setting, arrangement.rules)
            return _tokenized(source, arrangement), source
        if self.preprocessor or arrangement.form.kind is Kind.LABELLED:
            raise UserError(
                f"{folder} holds tokens, but a preprocessor or an Encoder needs the files "
                "that it was prepared from."
            )
        corpus = prepared_corpus(
            folder, arrangement.vocabulary, arrangement.form, arrangement.rules
        )
        corpus.report()
        return corpus, None

    def _rows(
        self,
        corpus: Corpus,
        source: Source | None,
        arrangement: Arrangement,
        span: range,
        mixed: bool = False,
    ) -> Rows:
        kind = arrangement.form.kind
        if corpus.pair_count:
            if kind is Kind.DENOISED:
                raise UserError(f"{corpus.name} holds pairs, but a Denoiser reads documents.")
            return PairRows(corpus, arrangement, span, mixed, source)
        if self.corruption and kind not in (Kind.LABELLED, Kind.DENOISED):
            log.info(
                "%s holds documents, so the model learns to fill in spans that are cut out of "
                "them (Data.corruption)",
                corpus.name,
            )
            return CorruptedRows(corpus, arrangement, self.corruption, span)
        if kind in _READ_PAIRS:
            advice = ", or set Data.corruption = @SpanCorruption()" * (kind is Kind.SEPARATE)
            raise UserError(
                f"{corpus.name} holds documents, but this model reads pairs. Give a table of "
                "two columns, records with 'inputs' and 'targets' or with two --fields, or "
                f"aligned:SOURCE,TARGET{advice}."
            )
        return DocumentRows(corpus, arrangement.length, span)

    def rows_of(self, source: Source, arrangement: Arrangement, training: bool) -> Rows:
        corpus = _tokenized(source, arrangement)
        everything = range(corpus.pair_count or corpus.size)
        return self._rows(corpus, source, arrangement, everything, mixed=training)

    def first_of(self, arrangement: Arrangement, count: int) -> Iterator[Example]:
        """The first examples to train on, in the order of the data. Little more of it is read."""
        source = None
        if prepared_folder(self.listed("train")):
            corpus, _ = self._open("train", arrangement)
        else:
            source = _shortened(self.source(limit=count), count * arrangement.length)
            corpus = _tokenized(source, arrangement)
        if corpus.pair_count or self.corruption or arrangement.form.kind in _READ_PAIRS:
            span = range(min(corpus.pair_count, count) or corpus.size)
            rows = self._rows(corpus, source, arrangement, span)
            if not isinstance(rows, DocumentRows):
                examples = (x for row in range(len(rows)) for x in rows.examples(row))
                return itertools.islice(examples, count)
        return itertools.islice(document_pieces(corpus, arrangement.length), count)

    def _split(self, corpus: Corpus) -> tuple[range, range]:
        """The pairs or tokens to train on, and those held out."""
        size = corpus.pair_count or corpus.size
        cut = int(size * (1 - self._held_share))
        if self._held_share and not 0 < cut < size:
            unit = "pairs" if corpus.pair_count else "tokens"
            raise UserError(
                f"{corpus.name} has {size} {unit}, too few to hold out {self._held_share}."
            )
        return range(cut), range(cut, size)

    def array_rows(self, setting: str, form: Form) -> ArrayRows | ImageRows:
        patterns = self.listed(setting)
        if not form.is_of_images:
            return npz_rows(patterns, form.features)
        sets = open_images(patterns, _SPLITS[setting])
        return ImageRows(sets, form, ", ".join(patterns), self.augmentation)

    def rows(self, arrangement: Arrangement) -> tuple[Rows, Rows | None]:
        """The rows to train on, and those to evaluate on, if any."""
        if arrangement.form.kind is Kind.ARRAYS:
            arrays = self.array_rows("train", arrangement.form)
            if self.holdout and not self.evaluation:
                return arrays.holding_out(self.holdout)
            return arrays, self.held_out_rows(arrangement)
        corpus, source = self._open("train", arrangement)
        kept, held = self._split(corpus)
        rows = self._rows(corpus, source, arrangement, kept, mixed=True)
        if self.evaluation:
            if self.holdout:
                log.warning("With evaluation data, the holdout is used for nothing. Set it to 0.")
            return rows, self.held_out_rows(arrangement)
        return rows, self._rows(corpus, source, arrangement, held) if held else None

    def held_out_rows(self, arrangement: Arrangement) -> Rows | None:
        if arrangement.form.kind is Kind.ARRAYS:
            if self.evaluation:
                return self.array_rows("evaluation", arrangement.form)
            return self.rows(arrangement)[1] if self.holdout else None
        if self.evaluation:
            corpus, source = self._open("evaluation", arrangement)
            return self._rows(corpus, source, arrangement, range(corpus.pair_count or corpus.size))
        if not self._held_share:
            return None
        corpus, source = self._open("train", arrangement)
        return self._rows(corpus, source, arrangement, self._split(corpus)[1])


@dataclass(frozen=True, kw_only=True)
class Task(DataFiles):
    """A part of a mixture. Where it does not say how to read its data, `Data` does.

    Attributes:
        name: Prefixes its metrics.
        weight: Its share of the rows, relative to the others'. With none, tasks count by size.
    """

    name: str
    weight: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.name, str) and self.name):
            raise UserError(f"Task.name must be a string, not {self.name!r}.")
        if not self.train:
            raise UserError(f"The task '{self.name}' needs its data, in Task.train.")
        if self.weight is not None:
            check_number("Task.weight", self.weight, positive=True)
