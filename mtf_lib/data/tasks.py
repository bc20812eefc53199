"""Which files one task reads, and how."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated

from mtf_lib.data.images.pictures import Augmentation
from mtf_lib.data.readers.sources import PREFIXES, Source, open_source
from mtf_lib.data.readers.tables import Columns
from mtf_lib.data.readers.whole_records import RecordSource, open_records
from mtf_lib.data.reading import QUOTES, RULES, IdMeanings, Reading
from mtf_lib.data.records import Preprocessor
from mtf_lib.data.span_corruption import SpanCorruption
from mtf_lib.data.tokenizing import is_prepared
from mtf_lib.system import files, text_files
from mtf_lib.system.checks import as_list
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import InstanceOf, OneOf, Positive, Rate, Settings

_BUILT_IN_HOLDOUT = 0.1
# The split of a published data set that each setting reads by default.
SPLITS = {"train": "train", "evaluation": "validation"}


def prepared_folder(patterns: Sequence[str]) -> str | None:
    """The folder of a prepared corpus, if that is what `patterns` name.

    A prepared corpus is data that `mtf prepare` has tokenized ahead of time.
    """
    paths = (files.absolute(pattern) for pattern in patterns if not pattern.startswith(PREFIXES))
    folders = list(filter(is_prepared, paths))
    if folders and len(patterns) > 1:
        raise UserError(f"{folders[0]} is a prepared corpus, so it cannot be joined to other data.")
    return folders[0] if folders else None


@dataclass(frozen=True)
class DataFiles(Settings):
    """Paths, globs or data sets such as `tfds:NAME`, and how to read them.

    Attributes:
        train: What `--data` names.
        evaluation: What `--eval_data` names.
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
    holdout: Rate | None = None
    fields: str | Sequence[str] = ()
    preprocessor: Preprocessor | None = None
    corruption: Annotated[SpanCorruption, InstanceOf("counts")] | None = None
    augmentation: Annotated[Augmentation, InstanceOf(Augmentation)] | None = None
    _: KW_ONLY
    encoding: str | None = None
    sheet: str | None = None
    quotes: Annotated[str, OneOf(*QUOTES)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        for setting in "train", "evaluation":
            self.listed(setting)
        if len(self.listed("fields")) > 2:
            raise UserError(f"{name}.fields names one field or two, not {self.fields!r}.")
        text_files.check_encoding(self.encoding)
        if not isinstance(self.sheet, str | None):
            raise UserError(f"{name}.sheet takes the name of a sheet, not {self.sheet!r}.")
        if self.preprocessor is not None and not callable(self.preprocessor):
            raise UserError(f"{name}.preprocessor takes a function, written @name in gin.")

    def listed(self, setting: str) -> list[str]:
        """The value of a setting that takes a string or several, always as a list."""
        return as_list(f"{type(self).__name__}.{setting}", getattr(self, setting))

    def reading(self, rules: int = RULES, limit: int | None = None) -> Reading:
        """The settings for reading the files: their fields, encoding, sheet and quoting.

        `rules` is the version of the rules by which files become tokens; an older run keeps its
        own. `limit` is the most records to read of each pattern.
        """
        return Reading(self.listed("fields"), self.encoding, self.sheet, self.quotes, rules, limit)

    def source(
        self,
        setting: str = "train",
        rules: int = RULES,
        limit: int | None = None,
        ids: IdMeanings | None = None,
    ) -> Source:
        """The documents or pairs in the files that the setting 'train' or 'evaluation' names.

        `rules` is the version of the rules by which files become tokens; an older run keeps its
        own. `limit` is the most records to read of each pattern. `ids` is for files of tokens.
        """
        reading = replace(self.reading(rules, limit), ids=ids)
        return open_source(self.listed(setting), SPLITS[setting], reading, self.preprocessor)

    def records(self, setting: str, columns: Columns, needed: str) -> RecordSource:
        """The whole records in the files that the setting 'train' or 'evaluation' names.

        `columns` says how to read them. `needed` says what they should hold, for an error.
        """
        patterns = self.listed(setting)
        if not patterns or prepared_folder(patterns):
            raise UserError(f"This objective needs --data, with files of {needed}.")
        return open_records(patterns, SPLITS[setting], columns, self.preprocessor)

    @property
    def held_out_share(self) -> float:
        """The share of `train` that is kept for evaluation."""
        if self.holdout is None:
            return 0 if self.train or self.evaluation else _BUILT_IN_HOLDOUT
        return self.holdout


@dataclass(frozen=True, kw_only=True)
class Task(DataFiles):
    """A part of a mixture. Where it does not say how to read its data, `Data` does.

    Attributes:
        name: Prefixes its metrics.
        weight: Its share of the rows, relative to the others'. With none, tasks count by size.
    """

    name: str
    weight: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.name, str) and self.name):
            raise UserError(f"Task.name must be a string, not {self.name!r}.")
        if not self.train:
            raise UserError(f"The task '{self.name}' needs its data, in Task.train.")
