"""Residual connections: where a block puts its norms around a sublayer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from mtf_lib.compat.tensorflow import mtf


class Branch(Protocol):
    """A sublayer of a block, with its context and its decoding state already filled in."""

    def __call__(self, x: mtf.Tensor) -> mtf.Tensor:
        """Applies the sublayer."""

    def dropout(self, x: mtf.Tensor) -> mtf.Tensor:
        """Applies the block's dropout."""


class NamedNorm(Protocol):
    """A block's norm, which has separate weights under each name."""

    def __call__(self, x: mtf.Tensor, name: str = "norm") -> mtf.Tensor: ...


class Residual(Protocol):
    """Joins a sublayer to the stream of features that runs through a stack.

    One whose result is already normalized says so with an attribute `ends_in_norm = True`, and
    its stack then needs no closing norm.
    """

    def __call__(self, x: mtf.Tensor, branches: Sequence[Branch], norm: NamedNorm) -> mtf.Tensor:
        """Combines the residual stream `x` with a sublayer's output, in the shape of `x`.

        Args:
            branches: The sublayer, or several that stand side by side. Call each exactly once.
        """


@dataclass(frozen=True)
class PreNorm:
    """`x + dropout(f(norm(x)))`, as in GPT-2, T5 and Llama."""

    def __call__(self, x: mtf.Tensor, branches: Sequence[Branch], norm: NamedNorm) -> mtf.Tensor:
        """The pre-norm residual connection: adds `dropout(branch(norm(x)))` for each branch."""
        normalized = norm(x)
        for branch in branches:
            x += branch.dropout(branch(normalized))
        return x


@dataclass(frozen=True)
class PostNorm:
    """`norm(x + dropout(f(x)))`, as in the original Transformer and BERT."""

    ends_in_norm: ClassVar[bool] = True

    def __call__(self, x: mtf.Tensor, branches: Sequence[Branch], norm: NamedNorm) -> mtf.Tensor:
        """The post-norm residual connection: `norm(x + the sum of each dropout(branch(x)))`."""
        total = x
        for branch in branches:
            total += branch.dropout(branch(x))
        return norm(total)


@dataclass(frozen=True)
class Sandwich:
    """`x + dropout(post_norm(f(norm(x))))`, as in Gemma 2. Branches are added before post_norm."""

    def __call__(self, x: mtf.Tensor, branches: Sequence[Branch], norm: NamedNorm) -> mtf.Tensor:
        """Adds to `x` the sum of the branches, with one norm before them and another after."""
        normalized = norm(x)
        total = mtf.add_n([branch(normalized) for branch in branches])
        # A sublayer may return its dimensions in any order, and a norm goes by the last.
        total = mtf.broadcast(total, x.shape)
        # The sum needs one dropout, and any branch's will do.
        return x + branches[0].dropout(norm(total, "post_norm"))


@dataclass(frozen=True)
class Parallel:
    """`x + dropout(f(norm_0(x))) + dropout(g(norm_1(x)))` for branches f and g, as in GPT-NeoX."""

    def __call__(self, x: mtf.Tensor, branches: Sequence[Branch], norm: NamedNorm) -> mtf.Tensor:
        """Adds to `x` what each branch, a sublayer with its dropout, makes of its norm of `x`."""
        total = x
        for number, branch in enumerate(branches):
            total += branch.dropout(branch(norm(x, f"norm_{number}")))
        return total


@dataclass(frozen=True)
class NoResidual:
    """`f(x)`, for a sublayer with its own norms and connections, such as a `Cell`."""

    def __call__(self, x: mtf.Tensor, branches: Sequence[Branch], norm: NamedNorm) -> mtf.Tensor:
        """The sum of the branches."""
        return mtf.add_n([branch(x) for branch in branches])
