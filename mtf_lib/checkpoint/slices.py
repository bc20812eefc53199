"""Slices of variables, in TensorFlow's checkpoint format."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mtf_lib.compat.tensorflow import tf

# A part of an array: a range along each of its dimensions.
Index = tuple[slice, ...]

# TensorFlow reads a stored slice whole to get any part of it, so large ones are stored in pieces.
_PIECE_BYTES = 16 * 2**20
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Slice:
    """The part of the variable `name`, of `shape`, that begins at `start`."""

    name: str
    shape: tuple[int, ...]
    start: tuple[int, ...]
    value: np.ndarray

    def pieces(self) -> Iterator["Slice"]:
        """Cuts the slice along its leading dimensions, into slices of at most `_PIECE_BYTES`."""
        if self.value.nbytes <= _PIECE_BYTES:
            yield self
            return
        axis = next(axis for axis, size in enumerate(self.value.shape) if size > 1)
        count = min(self.value.shape[axis], math.ceil(self.value.nbytes / _PIECE_BYTES))
        start = list(self.start)
        for part in np.array_split(self.value, count, axis):
            yield from Slice(self.name, self.shape, tuple(start), part).pieces()
            start[axis] += part.shape[axis]


def small_parts(shape: Sequence[int]) -> Iterator[Index]:
    """Tuples of slices that cover a float32 variable of `shape`, in parts of at most 16 MiB.

    With them a caller can read a large variable from a checkpoint a part at a time.
    """
    ranges_by_dimension: list[list[slice]] = []
    # The last dimensions stay whole, for as long as a part has room for them.
    room = _PIECE_BYTES // _FLOAT32_BYTES
    for size in reversed(shape):
        length = min(size, max(room, 1))
        ranges = [slice(start, min(start + length, size)) for start in range(0, size, length)]
        ranges_by_dimension.insert(0, ranges)
        room //= size
    return itertools.product(*ranges_by_dimension)


def _slice_spec(shape: Sequence[int], start: Sequence[int], sizes: Sequence[int]) -> str:
    """TensorFlow's notation for a part of a variable, which is empty for the whole.

    Rows 2 to 4 of an 8 x 6 matrix are "8 6 2,3:0,6": its shape, and then each start and size.
    """
    if tuple(sizes) == tuple(shape):
        return ""
    extents = ":".join(f"{first},{size}" for first, size in zip(start, sizes, strict=True))
    return f"{' '.join(map(str, shape))} {extents}"


def write_slices(prefix: str, slices: Sequence[Slice]) -> None:
    """Saves slices as a TensorFlow checkpoint, in files whose names begin with `prefix`."""
    pieces = [piece for part in slices for piece in part.pieces()]
    with tf.device("CPU"):
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=[piece.name for piece in pieces],
            shape_and_slices=[
                _slice_spec(piece.shape, piece.start, piece.value.shape) for piece in pieces
            ],
            # Unlike `tf.constant`, this makes no copy of an array that is aligned.
            tensors=[tf.raw_ops.Identity(input=np.asarray(piece.value)) for piece in pieces],
        )


def merge_parts(parts: Sequence[str], prefix: str) -> None:
    """Joins the hosts' files into one checkpoint, by renaming them and writing one index.

    `parts` are the path prefixes of the partial checkpoints, and `prefix` is that of the result.
    """
    with tf.device("CPU"):
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
        )


def read_slice(
    prefix: str, name: str, shape: Sequence[int], dtype: str, index: Index
) -> np.ndarray:
    """Reads the part `index` of the variable `name`, however it was sliced when it was saved.

    `prefix` is the checkpoint's path, and `shape` is that of the whole variable.
    """
    ranges = [range(size)[part] for size, part in zip(shape, index, strict=True)]
    start = [positions.start for positions in ranges]
    sizes = [len(positions) for positions in ranges]
    spec = _slice_spec(shape, start, sizes)
    with tf.device("CPU"):
        (value,) = tf.raw_ops.RestoreV2(
            prefix=prefix, tensor_names=[name], shape_and_slices=[spec], dtypes=[tf.as_dtype(dtype)]
        )
    return np.asarray(value)


def whole_arrays(slices: Iterable[Slice]) -> dict[str, np.ndarray]:
    """Puts slices together into whole variables, by name."""
    whole: dict[str, np.ndarray] = {}
    for part in slices:
        if part.name not in whole:
            whole[part.name] = np.zeros(part.shape, part.value.dtype)
        extents = zip(part.start, part.value.shape, strict=True)
        index = tuple(slice(start, start + size) for start, size in extents)
        whole[part.name][index] = part.value
    return whole
