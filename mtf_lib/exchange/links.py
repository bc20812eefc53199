"""How one of our variables is held in another program's checkpoint."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import summary

# In a name, where each expert has a tensor of its own.
EXPERT = "{expert}"


@dataclass(frozen=True)
class Link:
    """Their tensor has our values in our order, but may have merged dimensions.

    Attributes:
        inputs: How many of our leading dimensions make the rows of their matrix. 0 for a vector,
            and -1 for all but the last.
        transposed: Their matrix has those as its columns.
        part: Which of how many equal parts of their last axis it is.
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

    def _matrix(self, shape: tuple[int, ...], tokens: int) -> tuple[int, ...]:
        if not self.inputs:
            return (math.prod(shape),)
        rows = tokens if self.by_token else math.prod(shape[: self.inputs])
        return rows, math.prod(shape[self.inputs :])

    def their_shape(self, shape: tuple[int, ...], tokens: int) -> tuple[int, ...]:
        if self.axes:
            return tuple(shape[axis] for axis in self.axes)
        *leading, last = self._matrix(shape, tokens)[:: -1 if self.transposed else 1]
        return *leading, last * self.part[1]

    def to_ours(self, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        value = value.transpose(np.argsort(self.axes)) if self.axes else value
        value = np.split(value, self.part[1], -1)[self.part[0]]
        value = np.asarray(value.T if self.transposed else value, np.float32)
        if self.by_token and len(value) < shape[0]:
            value = np.pad(value, [(0, shape[0] - len(value)), (0, 0)])
        return np.ascontiguousarray(value).reshape(shape)

    def to_theirs(self, value: np.ndarray, tokens: int) -> np.ndarray:
        """Our part of their tensor."""
        value = (value[:tokens] if self.by_token else value).reshape(
            self._matrix(value.shape, tokens)
        )
        return np.ascontiguousarray(value.T if self.transposed else value)


# By the names of our variables.
Links = dict[str, Link]


def check_links(links: Mapping[str, Link], ours: Mapping[str, object], other: str) -> None:
    if unlinked := [name for name in ours if name not in links]:
        raise UserError(f"{other} has no place for these variables: {summary(unlinked)}.")
