"""Slices of variables, in TensorFlow's checkpoint format."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mtf_lib.compat.tensorflow import tf

Index = tuple[slice, ...]

# TensorFlow reads a stored slice whole to get any part of it, so large ones are stored in pieces.
_PIECE_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Slice:
    """The part of the variable `name`, of `shape`, that begins at `start`."""

    name: str
    shape: tuple[int, ...]
    start: tuple[int, ...]
    value: np.ndarray

    def pieces(self) -> Iterator["Slice"]:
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
    """Indices that cover a float32 variable, in parts of about the size that it is stored in."""
    sizes, room = list[int](), _PIECE_BYTES // 4
    for size in reversed(shape):
        sizes.insert(0, min(size, max(room, 1)))
        room //= size
    cuts = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, sizes, strict=True)
    )
    return itertools.product(*cuts)


def _spec(shape: Sequence[int], start: Sequence[int], sizes: Sequence[int]) -> str:
    if tuple(sizes) == tuple(shape):
        return ""
    extents = ":".join(f"{first},{size}" for first, size in zip(start, sizes, strict=True))
    return f"{' '.join(map(str, shape))} {extents}"


def write_slices(prefix: str, slices: Sequence[Slice]) -> None:
    pieces = [piece for part in slices for piece in part.pieces()]
    with tf.device("CPU"):
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=[piece.name for piece in pieces],
            shape_and_slices=[_spec(p.shape, p.start, p.value.shape) for p in pieces],
            tensors=[tf.constant(piece.value) for piece in pieces],
        )


def merge_parts(parts: Sequence[str], prefix: str) -> None:
    """Joins the hosts' files into one checkpoint, by renaming them and writing one index."""
    with tf.device("CPU"):
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
        )


def read_slice(
    prefix: str, name: str, shape: Sequence[int], dtype: str, index: Index
) -> np.ndarray:
    """Any part of a variable, however it was sliced when it was saved."""
    ranges = [range(size)[part] for size, part in zip(shape, index, strict=True)]
    spec = _spec(shape, [r.start for r in ranges], [len(r) for r in ranges])
    with tf.device("CPU"):
        (value,) = tf.raw_ops.RestoreV2(
            prefix=prefix, tensor_names=[name], shape_and_slices=[spec], dtypes=[tf.as_dtype(dtype)]
        )
    return np.asarray(value)


def whole_arrays(slices: Iterable[Slice]) -> dict[str, np.ndarray]:
    whole: dict[str, np.ndarray] = {}
    for part in slices:
        if part.name not in whole:
            whole[part.name] = np.zeros(part.shape, part.value.dtype)
        index = tuple(slice(a, a + n) for a, n in zip(part.start, part.value.shape, strict=True))
        whole[part.name][index] = part.value
    return whole
