"""Reading a TFDS data set's examples in any order, from its own files."""

import hashlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import tf
from mtf_lib.data.readers.tfds import Dataset
from mtf_lib.system import files
from mtf_lib.system.cache import cached
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import progress_bar

# A TFRecord is its length and a checksum of that, the content, and another checksum.
_HEAD, _TAIL = struct.Struct("<Q4x"), 4


def _extents(path: str, count: int) -> Iterator[tuple[int, int]]:
    with files.opened(path) as file:
        end = 0
        for _ in range(count):
            file.seek(end)
            (size,) = _HEAD.unpack(file.read(_HEAD.size))
            yield end + _HEAD.size, size
            end += _HEAD.size + size + _TAIL


class RecordIndex:
    """Where each example of a split stands. TensorFlow can only read such files in order."""

    def __init__(self, dataset: Dataset) -> None:
        self._shards = dataset.shards()
        key = hashlib.sha256(f"1 {dataset.identity}".encode()).hexdigest()[:32]
        self._places = np.load(cached("records", key, self._write) / "places.npy", "r")

    def _write(self, folder: Path) -> None:
        places = []
        shards = progress_bar("Indexing", iterable=self._shards, unit=" files", leave=False)
        for number, (path, span) in enumerate(shards):
            try:
                extents = list(_extents(path, span.stop))[span.start :]
            except files.STORAGE_ERRORS as error:
                raise files.input_error(path, error) from error
            except struct.error as error:
                raise UserError(f"{path} is damaged: it has been cut short.") from error
            places.append(np.array([(number, *x) for x in extents], np.int64).reshape(-1, 3))
        np.save(folder / "places.npy", np.concatenate(places))

    def __len__(self) -> int:
        return len(self._places)

    def features(self, number: int) -> Any:
        shard, offset, size = self._places[number].tolist()
        path = self._shards[shard][0]
        content = files.retrying(f"read {path}", lambda: files.read_range(path, offset, size))
        if len(content) < size:
            raise UserError(f"{path} has been cut short.")
        return tf.train.Example.FromString(content).features.feature
