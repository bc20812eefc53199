"""Reading a TFDS data set's examples in any order, from its own files."""

import hashlib
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import tf
from mtf_lib.data.readers.example_files import record_extents
from mtf_lib.data.readers.tfds import Dataset
from mtf_lib.system import files
from mtf_lib.system.cache import cached
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import progress_bar


class RecordIndex:
    """Reads a split's examples by number, where TensorFlow can only read its files in order.

    It keeps an index in the cache, with a row of (shard, offset, size) for each example.
    """

    def __init__(self, dataset: Dataset) -> None:
        """Opens the index of where each example lies, and first writes it if it is not cached."""
        self._shards = dataset.shards()
        key = hashlib.sha256(f"1 {dataset.identity}".encode()).hexdigest()[:32]
        self._locations = np.load(cached("records", key, self._write_index) / "places.npy", "r")

    def _write_index(self, folder: Path) -> None:
        """Scans the split's files, and saves the index in `folder`."""
        locations = []
        shards = progress_bar("Indexing", iterable=self._shards, unit=" files", leave=False)
        for number, (path, span) in enumerate(shards):
            extents = list(itertools.islice(record_extents(path), span.start, span.stop))
            if len(extents) < len(span):
                raise UserError(f"{path} is damaged: it has been cut short.")
            rows = [(number, offset, size) for offset, size in extents]
            locations.append(np.array(rows, np.int64).reshape(-1, 3))
        np.save(folder / "places.npy", np.concatenate(locations))

    def __len__(self) -> int:
        return len(self._locations)

    def features(self, number: int) -> Any:
        """The features of one example by name, as a `tf.train.Example` holds them."""
        shard, offset, size = self._locations[number].tolist()
        path, _ = self._shards[shard]
        content = files.retrying(f"read {path}", lambda: files.read_range(path, offset, size))
        if len(content) < size:
            raise UserError(f"{path} has been cut short.")
        return tf.train.Example.FromString(content).features.feature
