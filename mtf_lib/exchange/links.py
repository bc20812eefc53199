"""How one of our variables is held in another program's checkpoint."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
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
class Part:
    """One variable's place in a tensor that joins the outputs of several, such as query and key.

    Attributes:
        shares: How many outputs each of the variables has, or any numbers in that ratio.
        groups: The joined outputs are this many groups, such as heads, each with a piece of all.
    """

    index: int = 0
    shares: tuple[int, ...] = (1,)
    groups: int = 1

    def joined_size(self, size: int) -> int:
        """The number of all the joined outputs, if this variable has `size` of them."""
        return size * sum(self.shares) // self.shares[self.index]

    def take_from(self, joined: np.ndarray) -> np.ndarray:
        """This variable's outputs, from an array that has all the joined ones as its last axis."""
        by_group = joined.reshape(*joined.shape[:-1], self.groups, -1)
        bounds = np.cumsum([0, *self.shares]) * by_group.shape[-1] // sum(self.shares)
        piece = by_group[..., bounds[self.index] : bounds[self.index + 1]]
        return piece.reshape(*joined.shape[:-1], -1)

    def join(self, pieces: Sequence[np.ndarray]) -> np.ndarray:
        """The joined array, from that of each variable in order. Outputs are the last axis."""
        by_group = [x.reshape(*x.shape[:-1], self.groups, -1) for x in pieces]
        return np.concatenate(by_group, -1).reshape(*pieces[0].shape[:-1], -1)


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
        part: Its place, where their tensor joins the outputs of several of our variables.
        by_token: Our rows are the vocabulary, which we round up with filler.
        axes: If given, their tensor has our dimensions unmerged, in this order.
        offset: Our values are theirs plus this, as for a norm that multiplies by `1 + weight`.
        leading_ones: Their tensor begins with this many more axes of size 1.
    """

    name: str
    inputs: int = 1
    transposed: bool = False
    part: Part = Part()
    by_token: bool = False
    axes: tuple[int, ...] = ()
    offset: float = 0.0
    leading_ones: int = 0

    @property
    def module(self) -> str:
        """Their name for the layer that has the tensor: its own, without `.weight` or `.bias`."""
        return self.name.rpartition(".")[0]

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
            return (vocab_size if self.by_token else math.prod(shape),)
        rows = vocab_size if self.by_token else math.prod(shape[: self.inputs])
        return rows, math.prod(shape[self.inputs :])

    def their_shape(self, shape: tuple[int, ...], vocab_size: int) -> tuple[int, ...]:
        """The shape that another program's tensor must have, to hold our variable of `shape`.

        `vocab_size` is the number of tokens, without the rows that pad our embedding.
        """
        if self.axes:
            return tuple(shape[axis] for axis in self.axes)
        *rows, outputs = self._merged_shape(shape, vocab_size)
        joined = (*rows, self.part.joined_size(outputs))
        return (1,) * self.leading_ones + (joined[::-1] if self.transposed else joined)

    def to_ours(self, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Converts another program's tensor `value` to our float32 variable, which has `shape`."""
        value = value[(0,) * self.leading_ones]
        if self.axes:
            value = value.transpose(np.argsort(self.axes))
        value = np.asarray(self.part.take_from(value.T if self.transposed else value), np.float32)
        if self.by_token and len(value) < shape[0]:
            filler_rows = shape[0] - len(value)
            value = np.pad(value, [(0, filler_rows)] + [(0, 0)] * (value.ndim - 1))
        if self.offset:
            value = value + np.float32(self.offset)
        return np.ascontiguousarray(value).reshape(shape)

    def to_theirs(self, values: Sequence[np.ndarray], vocab_size: int) -> np.ndarray:
        """Another program's tensor, from the `values` of the variable or variables that it holds.

        A matrix with a row for each token loses its padding, the rows from `vocab_size` on.
        """
        if self.axes:
            return np.ascontiguousarray(values[0].transpose(self.axes))
        pieces = []
        for value in values:
            merged_shape = self._merged_shape(value.shape, vocab_size)
            pieces.append((value[:vocab_size] if self.by_token else value).reshape(merged_shape))
        joined = self.part.join(pieces)
        if self.offset:
            joined -= np.float32(self.offset)
        return np.ascontiguousarray(joined.T if self.transposed else joined)[
            (np.newaxis,) * self.leading_ones
        ]


# By the names of our variables.
Links = dict[str, Link]


def check_links(links: Mapping[str, Link], variables: Collection[str], other: str) -> None:
    """Refuses a model with variables that no tensor of another program's model corresponds to.

    `links` maps variables' names to those tensors. `other` names that model in the message.
    """
    unlinked = [name for name in variables if name not in links]
    if unlinked:
        raise UserError(f"{other} has no place for these variables: {summarize_names(unlinked)}.")
