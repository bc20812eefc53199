"""A data set of Hugging Face's: `hf:NAME[:CONFIG][@SPLIT][#FIELD[,FIELD]]`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mtf_lib.compat.datasets import import_datasets
from mtf_lib.data.readers.columnar import batch_records, needed_columns
from mtf_lib.data.readers.listing import file_identities
from mtf_lib.data.records import Record
from mtf_lib.system import files
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log

PREFIX = "hf:"
_ROWS_AT_ONCE = 1024
# What `save_to_disk` writes for one split, and for several.
_SAVED_FILES = ("state.json", "dataset_dict.json")


class _Pattern(NamedTuple):
    """The parts of `hf:NAME:CONFIG@SPLIT#FIELDS`. One that is left out is empty."""

    name: str
    config: str
    split: str
    fields: str


def _parse_pattern(pattern: str) -> _Pattern:
    """Splits `NAME:CONFIG@SPLIT#FIELDS`, after the prefix. A part that is left out is empty."""
    rest, _, fields = pattern.removeprefix(PREFIX).partition("#")
    rest, _, split = rest.partition("@")
    name, _, config = rest.partition(":")
    return _Pattern(name, config, split, fields)


def local_folder(pattern: str) -> str | None:
    """The absolute path of the folder that `pattern` names, or None for a data set on the hub."""
    name = _parse_pattern(pattern).name
    return files.absolute(name) if os.path.isdir(os.path.expanduser(name)) else None


def absolute_dataset(pattern: str) -> str:
    """`pattern` in a form that names the same data set from any folder."""
    name = _parse_pattern(pattern).name
    return pattern.replace(PREFIX + name, PREFIX + (local_folder(pattern) or name), 1)


class HubDataset:
    """One split of a data set on the hub or in a folder. `datasets` downloads and caches it."""

    def __init__(self, pattern: str, default_split: str) -> None:
        """Loads the split that `pattern` names, or else `default_split`, through `datasets`."""
        self._pattern = pattern
        name, config, split, fields = _parse_pattern(absolute_dataset(pattern))
        self.fields = fields.split(",") if fields else []
        if len(self.fields) > 2:
            raise UserError(f"{pattern} names {len(self.fields)} fields, and a pair has 2.")
        try:
            self._datasets = import_datasets()
        except ImportError:
            raise UserError(
                f"{pattern} needs the library `datasets`. In a clone of mtf_lib, run: "
                "pip install '.[datasets]'"
            ) from None
        self._split = split or default_split
        self._dataset = self._load(name, config or None, is_default=not split)

    def _choose_split(self, splits: Any, is_default: bool) -> Any:
        """Our split out of what `datasets` has loaded, which is one split or a dict of them.

        Where the user has named no split, "test" stands in for a missing "validation".
        """
        if not isinstance(splits, dict):
            return splits
        if is_default and self._split == "validation" and self._split not in splits:
            self._split = "test"
        if self._split not in splits:
            raise UserError(
                f"{self._pattern} has no split '{self._split}'. Choose from {list(splits)}, as in "
                "hf:NAME@SPLIT."
            )
        return splits[self._split]

    def _load(self, name: str, config: str | None, is_default: bool) -> Any:
        """Loads our split from a saved folder, a folder of data files, or the hub.

        `is_default` says that the user named no split, so that another may stand in for it.
        """
        log.info("Loading %s", self._pattern)
        try:
            if any(os.path.exists(f"{name}/{file}") for file in _SAVED_FILES):
                return self._choose_split(self._datasets.load_from_disk(name), is_default)
            if not is_default:  # It may be a slice, such as train[:1%].
                return self._datasets.load_dataset(name, config, split=self._split)
            return self._choose_split(self._datasets.load_dataset(name, config), is_default)
        except UserError:
            raise
        except Exception as error:  # The library, its parsers and the network have their own.
            is_outage = isinstance(error, OSError) and not files.is_not_found(error)
            cause = " ".join(str(error.__cause__ or error).split())
            error_class = JobError if is_outage else UserError
            raise error_class(f"Cannot load {self._pattern}: {cause}") from error

    @property
    def identity(self) -> str:
        """A text that changes whenever the split's rows may have."""
        cached = file_identities(entry["filename"] for entry in self._dataset.cache_files)
        return "\n".join([self._pattern, self._split, str(len(self._dataset)), *cached])

    def records(self, names: Sequence[str] | None) -> Iterator[Record]:
        """A record for each row, with the columns that hold `names`. A class is given by name."""
        columns = self._dataset.column_names
        needed = self._dataset.select_columns(needed_columns(columns, names))
        classes = {
            column: feature.names
            for column, feature in needed.features.items()
            if isinstance(feature, self._datasets.ClassLabel)
        }
        batches = needed.with_format("arrow").iter(_ROWS_AT_ONCE)
        for record in batch_records(self._pattern, columns, batches):
            labels = {}
            for column, class_names in classes.items():
                number = record.values[column]
                is_hidden = number is None or number < 0  # A test split marks its labels with -1.
                labels[column] = None if is_hidden else class_names[number]
            yield replace(record, values={**record.values, **labels})
