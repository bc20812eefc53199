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
        """Yields (name, expert) for each tensor that holds our variable in another checkpoint.

        Usually there is one, and `expert` is None. Where the other program keeps each expert apart,
        there is one for each index along the first dimension of the variable's `shape`.
        """
        if EXPERT not in self.name:
            yield self.name, None
            return
        for expert in range(shape[0]):
            yield self.name.replace(EXPERT, str(expert)), expert

    def _merged_shape(self, shape: tuple[int, ...], vocab_size: int) -> tuple[int, ...]:
        """Our variable's `shape`, merged into the vector or matrix that another program stores.

        A matrix with a row for each token gets `vocab_size` rows, without those that pad ours.
        """
        if self.inputs == VECTOR:
            return (math.prod(shape),)
        rows = vocab_size if self.by_token else math.prod(shape[: self.inputs])
        return rows, math.prod(shape[self.inputs :])

    def their_shape(self, shape: tuple[int, ...], vocab_size: int) -> tuple[int, ...]:
        """The shape that another program's tensor must have, to hold our variable of `shape`.

        `vocab_size` is the number of tokens, without the rows that pad our embedding.
        """
        if self.axes:
            return tuple(shape[axis] for axis in self.axes)
        merged = self._merged_shape(shape, vocab_size)
        *leading, last = reversed(merged) if self.transposed else merged
        _, num_parts = self.part
        return *leading, last * num_parts

    def to_ours(self, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Converts another program's tensor `value` to our float32 variable, which has `shape`."""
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
        """Converts our variable's `value` to another program's tensor, or to its part of one.

        A matrix with a row for each token loses its padding, the rows from `vocab_size` on.
        """
        merged_shape = self._merged_shape(value.shape, vocab_size)
        if self.by_token:
            value = value[:vocab_size]
        value = value.reshape(merged_shape)
        return np.ascontiguousarray(value.T if self.transposed else value)


# By the names of our variables.
Links = dict[str, Link]


def check_links(links: Mapping[str, Link], variables: Mapping[str, object], other: str) -> None:
    """Refuses a model with variables that no tensor of another program's model corresponds to.

    `links` maps variables' names to those tensors. `other` names that model in the message.
    """
    unlinked = [name for name in variables if name not in links]
    if unlinked:
        raise UserError(f"{other} has no place for these variables: {summarize_names(unlinked)}.")
