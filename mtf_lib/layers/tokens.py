"""Where tokens stand in rows that may pack several examples."""

from collections.abc import Callable
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf


@dataclass(frozen=True)
class Tokens:
    """Integer tensors that place each token in its row and in its example.

    Attributes:
        segment: Which example of its row a token belongs to: 1, 2, ..., and 0 for padding.
        position: Its place in that example, from 0.
        index: Its place in the row.
        prefix: 1 if all the tokens of its example see it, even in a causal model.
    """

    segment: mtf.Tensor
    position: mtf.Tensor
    index: mtf.Tensor
    prefix: mtf.Tensor | None = None

    def mapped(self, fn: Callable[[mtf.Tensor], mtf.Tensor], index: mtf.Tensor) -> "Tokens":
        """A copy with `fn` applied to `segment`, `position` and any `prefix`, and a new `index`.

        `fn` is a rearrangement, such as cutting `length` into blocks. The index is given separately
        because it usually has no batch dimension.
        """
        prefix = None if self.prefix is None else fn(self.prefix)
        return Tokens(fn(self.segment), fn(self.position), index, prefix)


def as_memory(x: mtf.Tensor) -> mtf.Tensor:
    """Renames `length` to `memory_length`, so that queries and keys can meet in one tensor."""
    return mtf.rename_dimension(x, "length", "memory_length")
