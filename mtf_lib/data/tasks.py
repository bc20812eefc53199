"""One task: its data, and how that becomes a model's rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.data.arrangement import Arrangement
from mtf_lib.data.arrays import ArrayRows, npz_rows
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.examples import Preprocessor
from mtf_lib.data.images.pictures import Augmentation
from mtf_lib.data.images.rows import ImageRows
from mtf_lib.data.images.sources import open_images
from mtf_lib.data.pair_rows import PairRows
from mtf_lib.data.readers.sources import Source, open_source
from mtf_lib.data.rows import DocumentRows, Rows
from mtf_lib.data.span_corruption import CorruptedRows, SpanCorruption
from mtf_lib.data.tokenizing import cached_corpus, is_prepared
from mtf_lib.models.form import Form, Kind
from mtf_lib.system import files
from mtf_lib.system.checks import as_list, check_number, check_part
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_BUILT_IN_HOLDOUT = 0.1
_SPLITS = {"train": "train", "evaluation": "validation"}


def prepared_folder(patterns: Sequence[str]) -> str | None:
    folders = [path for path in map(files.absolute, patterns) if is_prepared(path)]
    if folders and len(patterns) > 1:
        raise UserError(f"{folders[0]} is a prepared corpus, so it cannot be joined to other data.")
    return folders[0] if folders else None


@dataclass(frozen=True)
class Inputs:
    """Paths, globs or `tfds:NAME`, and how to read them.

    Attributes:
        holdout: With no `evaluation`, evaluate on this share of `train`, from its end, and do
            not train on it. The default is none, or a tenth of the built-in text.
        fields: The name of a document's field or column, or those of a pair's two.
        preprocessor: Called with each record, as a dict. It returns one with `text`, or with
            `inputs` and `targets`; or a list of those; or None to leave the record out.
        corruption: Turns documents into pairs. Pairs stay as they are.
        augmentation: Changes images at random, in training.
    """

    train: str | Sequence[str] = ()
    evaluation: str | Sequence[str] = ()
    holdout: float | None = None
    fields: str | Sequence[str] = ()
    preprocessor: Preprocessor | None = None
    corruption: SpanCorruption | None = None
    augmentation: Augmentation | None = None

    def __post_init__(self) -> None:
        name = type(self).__name__
        for setting in "train", "evaluation":
            self.listed(setting)
        if len(self.listed("fields")) > 2:
            raise UserError(f"{name}.fields names one field or two, not {self.fields!r}.")
        check_number(f"{name}.holdout", self.holdout or 0, below=1)
        check_part(f"{name}.corruption", self.corruption or SpanCorruption(), "counts")
        check_part(f"{name}.augmentation", self.augmentation or Augmentation(), "moved")
        if self.preprocessor is not None and not callable(self.preprocessor):
            raise UserError(f"{name}.preprocessor takes a function, written @name in gin.")

    def listed(self, setting: str) -> list[str]:
        return as_list(f"{type(self).__name__}.{setting}", getattr(self, setting))

    def source(self, setting: str = "train") -> Source:
        fields = self.listed("fields")
        return open_source(self.listed(setting), _SPLITS[setting], fields, self.preprocessor)

    @property
    def _held_share(self) -> float:
        if self.holdout is None:
            return 0 if self.train or self.evaluation else _BUILT_IN_HOLDOUT
        return self.holdout

    def _open(self, setting: str, arrangement: Arrangement) -> tuple[Corpus, Source | None]:
        folder, source = prepared_folder(self.listed(setting)), None
        if folder is None:
            source = self.source(setting)
            corpus = cached_corpus(source, arrangement.vocabulary, arrangement.form)
        elif self.preprocessor or arrangement.form.kind is Kind.LABELLED:
            raise UserError(
                f"{folder} holds tokens, but a preprocessor or an Encoder needs the files "
                "that it was prepared from."
            )
        else:
            corpus = Corpus(folder, arrangement.vocabulary, folder)
        corpus.report()
        return corpus, source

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
            log.info("%s is read as pairs, by span corruption (Data.corruption)", corpus.name)
            return CorruptedRows(corpus, arrangement, self.corruption, span)
        if kind in (Kind.SEPARATE, Kind.LABELLED):
            advice = ", or set Data.corruption = @SpanCorruption()" * (kind is Kind.SEPARATE)
            raise UserError(
                f"{corpus.name} holds documents, but this model reads pairs. Give a .tsv or .csv "
                f"file, or JSON Lines with 'inputs' and 'targets' or with two --fields{advice}."
            )
        return DocumentRows(corpus, arrangement.length, span)

    def rows_of(self, source: Source, arrangement: Arrangement, training: bool) -> Rows:
        corpus = cached_corpus(source, arrangement.vocabulary, arrangement.form)
        corpus.report()
        everything = range(corpus.pair_count or corpus.size)
        return self._rows(corpus, source, arrangement, everything, mixed=training)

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
class Task(Inputs):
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
