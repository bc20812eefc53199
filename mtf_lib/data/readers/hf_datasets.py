"""A data set of Hugging Face's: `hf:NAME[:CONFIG][@SPLIT][#FIELD[,FIELD]]`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mtf_lib.compat.datasets import import_datasets
from mtf_lib.data.readers.columnar import batch_records, needed_columns
from mtf_lib.data.readers.listing import file_identity
from mtf_lib.data.records import Record
from mtf_lib.system import files
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log

PREFIX = "hf:"
_ROWS_AT_ONCE = 1024
# What `save_to_disk` writes for one split, and for several.
_SAVED = ("state.json", "dataset_dict.json")


def _parts(pattern: str) -> tuple[str, str, str, str]:
    """The name, the configuration, the split and the fields."""
    rest, _, fields = pattern.removeprefix(PREFIX).partition("#")
    rest, _, split = rest.partition("@")
    name, _, config = rest.partition(":")
    return name, config, split, fields


def local_folder(pattern: str) -> str | None:
    """The whole path of the folder that it names, unless it names a data set on the hub."""
    name = _parts(pattern)[0]
    return files.absolute(name) if os.path.isdir(os.path.expanduser(name)) else None


def absolute_dataset(pattern: str) -> str:
    name = _parts(pattern)[0]
    return pattern.replace(PREFIX + name, PREFIX + (local_folder(pattern) or name), 1)


class HubDataset:
    """One split of a data set on the hub or in a folder. `datasets` downloads and caches it."""

    def __init__(self, pattern: str, default_split: str) -> None:
        self._pattern = pattern
        name, config, split, fields = _parts(absolute_dataset(pattern))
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
        self._dataset = self._loaded(name, config or None, is_default=not split)

    def _chosen(self, splits: Any, is_default: bool) -> Any:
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

    def _loaded(self, name: str, config: str | None, is_default: bool) -> Any:
        log.info("Loading %s", self._pattern)
        try:
            if any(os.path.exists(f"{name}/{file}") for file in _SAVED):
                return self._chosen(self._datasets.load_from_disk(name), is_default)
            if not is_default:  # It may be a slice, such as train[:1%].
                return self._datasets.load_dataset(name, config, split=self._split)
            return self._chosen(self._datasets.load_dataset(name, config), is_default)
        except UserError:
            raise
        except Exception as error:  # The library, its parsers and the network have their own.
            is_outage = isinstance(error, OSError) and not files.is_not_found(error)
            cause = " ".join(str(error.__cause__ or error).split())
            raise (JobError if is_outage else UserError)(
                f"Cannot load {self._pattern}: {cause}"
            ) from error

    @property
    def identity(self) -> str:
        cached = (file_identity(entry["filename"]) for entry in self._dataset.cache_files)
        return "\n".join([self._pattern, self._split, str(len(self._dataset)), *cached])

    def records(self, names: Sequence[str] | None) -> Iterator[Record]:
        """With the values of the columns that hold `names`. A class is given by its name."""
        columns = self._dataset.column_names
        needed = self._dataset.select_columns(needed_columns(columns, names))
        classes = {
            column: feature.names
            for column, feature in needed.features.items()
            if isinstance(feature, self._datasets.ClassLabel)
        }
        batches = needed.with_format("arrow").iter(_ROWS_AT_ONCE)
        for record in batch_records(self._pattern, columns, batches):
            labels = {
                # A test split marks its hidden labels with -1.
                column: None if number is None or number < 0 else class_names[number]
                for column, class_names in classes.items()
                for number in [record.values[column]]
            }
            yield replace(record, values={**record.values, **labels})
