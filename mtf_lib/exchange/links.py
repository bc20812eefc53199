"""How one of our variables is held in another program's checkpoint."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import summarize_names

# Stands for an expert's number in a link's name, where each expert has a tensor of its own.
EXPERT = "{expert}"
# Values of `Link.inputs`.
VECTOR = 0
ALL_BUT_LAST = -1


@dataclass(frozen=True)
class Link:
    """The tensor that holds one of our variables in their checkpoint, and how it is laid out.

    Their tensor usually merges dimensions that we keep apart. Our [d_model, heads, d_kv] may be
    their [d_model, heads * d_kv], or the transpose of that.

    Attributes:
        name: Their name for the tensor.
        inputs: How many of our leading dimensions merge into the rows of their matrix. The rest
            make its columns. May be `ALL_BUT_LAST`, or `VECTOR` if all merge into one axis.
        transposed: Their matrix has rows and columns the other way round.
        part: (index, count), where their last axis joins `count` of our variables, as GPT-2 joins
            query, key and value.
        by_token: Our rows are the vocabulary, which we round up with filler.
        axes: If given, their tensor has our dimensions unmerged, in this order.
    """

    name: str
    inputs: int = 1
    transposed: bool = False
    part: tuple[int, int] = (0, 1)
    by_token: bool = False
    axes: tuple[int, ...] = ()

    def names(self, shape: tuple[int, ...]) -> Iterator[tuple[str, int | None]]:
        """Their tensors for a variable of `shape`, each with its expert's number, if any."""
        if EXPERT not in self.name:
            yield self.name, None
            return
        for expert in range(shape[0]):
            yield self.name.replace(EXPERT, str(expert)), expert

    def _merged_shape(self, shape: tuple[int, ...], vocab_size: int) -> tuple[int, ...]:
        """Our `shape` merged into that of a vector or of [rows, columns], without filler rows."""
        if self.inputs == VECTOR:
            return (math.prod(shape),)
        rows = vocab_size if self.by_token else math.prod(shape[: self.inputs])
        return rows, math.prod(shape[self.inputs :])

    def their_shape(self, shape: tuple[int, ...], vocab_size: int) -> tuple[int, ...]:
        """The shape that their tensor must have, if our variable has `shape`."""
        if self.axes:
            return tuple(shape[axis] for axis in self.axes)
        merged = self._merged_shape(shape, vocab_size)
        *leading, last = reversed(merged) if self.transposed else merged
        _, num_parts = self.part
        return *leading, last * num_parts

    def to_ours(self, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Converts their tensor to the float32 value of our variable, which has `shape`."""
        if self.axes:
            value = value.transpose(np.argsort(self.axes))
        index, num_parts = self.part
        value = np.split(value, num_parts, axis=-1)[index]
        value = np.asarray(value.T if self.transposed else value, np.float32)
        if self.by_token and len(value) < shape[0]:
            filler_rows = shape[0] - len(value)
            value = np.pad(value, [(0, filler_rows), (0, 0)])
        return np.ascontiguousarray(value).reshape(shape)

    def to_theirs(self, value: np.ndarray, vocab_size: int) -> np.ndarray:
        """Converts our variable's value to their tensor, or to its `part` of that tensor."""
        merged_shape = self._merged_shape(value.shape, vocab_size)
        if self.by_token:
            value = value[:vocab_size]
        value = value.reshape(merged_shape)
        return np.ascontiguousarray(value.T if self.transposed else value)


# By the names of our variables.
Links = dict[str, Link]


def check_links(links: Mapping[str, Link], variables: Mapping[str, object], other: str) -> None:
    """Refuses a model with variables that have no link. `other` names their model."""
    unlinked = [name for name in variables if name not in links]
    if unlinked:
        raise UserError(f"{other} has no place for these variables: {summarize_names(unlinked)}.")
