"""Examples that are arrays: from NumPy, from `.npz` files or TFRecords, or from `tf.data`."""

import bisect
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import tf
from mtf_lib.data.features import REAL, Example, Feature, HostBatch
from mtf_lib.data.npz_files import NpzReader, in_chunks
from mtf_lib.data.readers.array_records import record_arrays
from mtf_lib.data.readers.listing import paths_of
from mtf_lib.data.readers.token_records import holds_token_records
from mtf_lib.data.reading import Notes
from mtf_lib.data.rows import Rows, array_batch
from mtf_lib.system.errors import UserError, suggest

Features = Sequence[Feature]


def as_dtype(value: Any, dtype: str, what: str) -> np.ndarray:
    """`value` as an array of `dtype`. Floats may be rounded; other conversions must be exact.

    `what` names the value in error messages.
    """
    try:
        array = np.asarray(value)
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype, copy=False)
    except (ValueError, TypeError) as error:
        raise UserError(f"{what} is not an array of numbers: {error}.") from error
    exact = converted is array or dtype == "float32" or np.array_equal(converted, array)
    if array.dtype.kind in "USc" or not exact:
        raise UserError(f"{what} holds values of {array.dtype} that {dtype} cannot hold.")
    return converted


def _check_names(given: Any, features: Features, name: str) -> None:
    """Refuses data, called `name`, that is no dict with an entry for each of `features`."""
    if not isinstance(given, Mapping):
        wanted = [feature.name for feature in features]
        raise UserError(f"{name} must give a dict of {wanted}, not {type(given).__name__}.")
    for feature in features:
        if feature.name not in given:
            raise UserError(
                f"{name} lacks '{feature.name}', and has {list(given)}."
                f"{suggest(feature.name, map(str, given))}"
            )


def _check_range(values: np.ndarray, allowed: range, subject: str) -> None:
    for extreme in (values.min(), values.max()) if values.size else ():
        if not allowed.start <= extreme < allowed.stop:
            raise UserError(
                f"{subject} holds {extreme}, but with its settings the model takes only "
                f"{allowed.start} to {allowed.stop - 1}."
            )


def checked_values(value: Any, feature: Feature, what: str) -> np.ndarray:
    """An array in the type of `feature`. One that is mapped from disk keeps its own, if it fits."""
    is_on_disk = isinstance(value, np.memmap) and value.ndim and value.size
    for part in in_chunks(value) if is_on_disk else [value]:
        converted = as_dtype(part, feature.dtype, what)
        if feature.allowed is not None:
            _check_range(converted, feature.allowed, what)
    return value if is_on_disk else converted


def _checked(given: Mapping[str, Any], features: Features, name: str) -> HostBatch:
    """The arrays of some examples, once their values and shapes are checked against `features`."""
    _check_names(given, features, name)
    arrays = {x.name: checked_values(given[x.name], x, f"'{x.name}' of {name}") for x in features}
    for x in features:
        if arrays[x.name].shape[1:] != x.shape or not arrays[x.name].ndim:
            dims = "".join(f", {dim}={size}" for dim, size in x.dims)
            raise UserError(
                f"'{x.name}' of {name} has the shape {list(arrays[x.name].shape)}, but the model "
                f"takes [examples{dims}]."
            )
    counts = {key: len(x) for key, x in arrays.items()}
    if len(set(counts.values())) > 1:
        raise UserError(f"The arrays of {name} differ in their numbers of examples: {counts}.")
    return arrays


def _padded(arrays: HostBatch, batch_size: int) -> HostBatch:
    """Examples filled up with zeros to a whole batch, with the mask of the real ones."""
    count = len(next(iter(arrays.values())))
    return {
        name: np.pad(x, [(0, batch_size - count)] + [(0, 0)] * (x.ndim - 1))
        for name, x in {**arrays, REAL: np.ones(count, bool)}.items()
    }


class ArrayRows(Rows):
    """Examples of arrays, one to a row. The arrays are in memory, or mapped from disk."""

    def __init__(self, parts: Sequence[Mapping[str, Any]], features: Features, name: str) -> None:
        """Checks each part's arrays against `features`, and takes a fingerprint of their content.

        The parts' examples follow each other. `name` is what messages call the data.
        """
        self._parts = [_checked(part, features, name) for part in parts]
        self._features = features
        self._name = name
        sizes = (len(part[features[0].name]) for part in self._parts)
        self._starts = list(itertools.accumulate(sizes, initial=0))
        if not len(self):
            raise UserError(f"{name} is empty: it holds no example.")
        digest = hashlib.sha256(repr(features).encode())
        for x, part in itertools.product(features, self._parts):
            for chunk in in_chunks(part[x.name]):
                digest.update(np.ascontiguousarray(chunk, x.dtype).data)
        self.fingerprint = digest.hexdigest()[:32]

    def __len__(self) -> int:
        return self._starts[-1]

    def examples(self, row: int, draw: Sequence[int] = ()) -> list[Example]:
        """The one example of a row: its entry of each array.

        `draw` would seed random changes to the examples, and these rows make none.
        """
        number = bisect.bisect(self._starts, row) - 1
        return [{name: x[row - self._starts[number]] for name, x in self._parts[number].items()}]

    def _between(self, start: int, stop: int) -> "ArrayRows":
        """Some consecutive rows."""
        parts = [
            {name: x[max(start - first, 0) : max(stop - first, 0)] for name, x in part.items()}
            for first, part in zip(self._starts, self._parts, strict=False)
        ]
        return ArrayRows(parts, self._features, self._name)

    def _batch(self, batch_size: int, rows: Mapping[int, Iterable[Example]]) -> HostBatch:
        """A batch that holds `rows[i]` in place i. Other places are zeros, and not marked REAL.

        REAL names the batch's boolean array that tells examples from padding.
        """
        return array_batch(self._features, batch_size, rows)

    def holding_out(self, share: float) -> tuple["ArrayRows", "ArrayRows"]:
        """The rows to train on, and the last `share` of them to evaluate on."""
        cut = int(len(self) * (1 - share))
        if not 0 < cut < len(self):
            raise UserError(f"{self._name} has {len(self)} examples, too few to hold out {share}.")
        return self._between(0, cut), self._between(cut, len(self))


def npz_rows(patterns: Sequence[str], features: Features) -> ArrayRows:
    """The examples of all the `.npz` files and TFRecords that `patterns` name, joined."""
    if not patterns:
        raise UserError("A model of arrays needs its data, as .npz files. Name some with --data.")
    parts = []
    reader = NpzReader()
    for path in (path for pattern in patterns for path in paths_of(pattern, Notes())):
        if holds_token_records(path):
            parts.append(_checked(record_arrays(path, features), features, path))
            continue
        with reader.opened(path) as archive:
            parts.append(_checked(archive, features, path))
    return ArrayRows(parts, features, ", ".join(patterns))


class DatasetRows(Rows):
    """A `tf.data.Dataset` of examples or of batches. It is read in its own order, and repeated."""

    def __init__(self, dataset: tf.data.Dataset, features: Features, name: str) -> None:
        """Takes the arrays of `features` from a data set, and unbatches it if it holds batches.

        `name` is what messages call the data. Its content is not read, so the fingerprint covers
        only the features and the count.
        """
        _check_names(dataset.element_spec, features, name)
        first = features[0]
        if dataset.element_spec[first.name].shape.rank == len(first.shape) + 1:
            dataset = dataset.unbatch()
        self._dataset = dataset.map(lambda x: {f.name: x[f.name] for f in features})
        self._features = features
        self._name = name
        self._count = int(dataset.cardinality())
        # The position and the batch size at which reading stopped, and the batches from there.
        self._stream: tuple[int, int, Iterator[HostBatch]] | None = None
        self.fingerprint = hashlib.sha256(repr((features, self._count)).encode()).hexdigest()[:32]

    def __len__(self) -> int:
        """The number of examples. If TensorFlow does not know it, they are counted once."""
        if self._count == tf.data.INFINITE_CARDINALITY:
            raise UserError(f"{self._name} never ends, so it can only be trained on.")
        if self._count < 0:
            self._count = int(self._dataset.reduce(np.int64(0), lambda count, _: count + 1))
        return self._count

    def __bool__(self) -> bool:
        """Always true. Python would otherwise ask `__len__`, which may read it all or fail."""
        return True

    def epochs(self, rows: int) -> float | None:
        """How many passes over the data that many rows are. None while its size is unknown."""
        return rows / self._count if self._count > 0 else None

    def examples(self, row: int, draw: Sequence[int] = ()) -> list[Example]:
        """Always raises, since a `tf.data.Dataset` cannot be read by row number."""
        raise TypeError("A tf.data.Dataset can only be read in order.")

    def _batches(self, dataset: tf.data.Dataset, batch_size: int) -> Iterator[HostBatch]:
        """The examples of `dataset` in checked batches, the last of which is padded."""
        empty = True
        for batch in dataset.batch(batch_size).as_numpy_iterator():
            empty = False
            yield _padded(_checked(batch, self._features, self._name), batch_size)
        if empty:
            raise UserError(f"{self._name} is empty: it holds no example.")

    def shuffled(
        self, batch_size: int, places: Sequence[int], seed: int, position: int
    ) -> Iterator[HostBatch]:
        """Endless batches in the data set's own order, after its first `position` examples.

        Skipping means reading, so the iterator is kept for a call that goes on where this one
        stopped. It ignores `seed`, and `places`, the rows of a batch that this host feeds.
        """
        if self._stream is None or self._stream[:2] != (position, batch_size):
            rest = self._dataset.repeat().skip(position)
            self._stream = position, batch_size, self._batches(rest, batch_size)
        _, _, batches = self._stream
        for after, batch in zip(itertools.count(position + batch_size, batch_size), batches):
            self._stream = after, batch_size, batches
            yield batch

    def once(self, batch_size: int, places: Sequence[int]) -> Iterator[HostBatch]:
        """One pass over the data set in batches, the last of which is padded.

        It reads whole batches, and so ignores `places`, the rows of a batch that this host feeds.
        """
        return self._batches(self._dataset, batch_size)
