"""What a layer is told about the pass that it is part of, and what it hands back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from mtf_lib.core import ops
from mtf_lib.core.compat import mtf, tf
from mtf_lib.core.random import RandomStream

State = tuple[mtf.Tensor, ...]


@dataclass(frozen=True)
class Tokens:
    """Where tokens stand.

    Attributes:
        segment: Which example of its row a token belongs to: 1, 2, ..., and 0 for padding.
        position: Its place in that example, from 0.
        index: Its place in the row.
    """

    segment: mtf.Tensor
    position: mtf.Tensor
    index: mtf.Tensor


@dataclass(frozen=True)
class Context:
    """One pass over whole rows, or over the next token of each row.

    Attributes:
        tokens: The tokens being computed. They have no `length` dimension in a decoding step.
        memory: The tokens that they may attend to, along `memory_length`.
        random: The source of dropout. None outside training.
        cache_size: If set, layers return the state to decode rows of up to this many tokens.
        causal: Whether a token's result must not depend on later tokens.
    """

    tokens: Tokens
    memory: Tokens
    random: RandomStream | None = None
    cache_size: int | None = None
    causal: bool = True

    @classmethod
    def of_rows(
        cls,
        segment: mtf.Tensor,
        position: mtf.Tensor,
        random: RandomStream | None = None,
        cache_size: int | None = None,
    ) -> "Context":
        index = ops.indices(segment.mesh, segment.shape.get_dim_by_name("length"))
        memory = Tokens(*map(as_memory, (segment, position, index)))
        return cls(Tokens(segment, position, index), memory, random, cache_size)

    @property
    def training(self) -> bool:
        return self.random is not None

    def dropout(self, x: mtf.Tensor, rate: float) -> mtf.Tensor:
        if self.random is None or rate == 0:
            return x
        keep = self.random.bernoulli("dropout", x.shape.dims, 1 - rate)
        # In bfloat16 the factor itself would be rounded, and bias the result.
        return mtf.cast(ops.select(keep, mtf.cast(x, tf.float32) / (1 - rate), 0), x.dtype)


def as_memory(x: mtf.Tensor) -> mtf.Tensor:
    return mtf.rename_dimension(x, "length", "memory_length")


@dataclass(frozen=True)
class Report:
    """What a layer has for the trainer, by names that hold its scope.

    Attributes:
        losses: Scalars that are added to the objective, and logged.
        metrics: Scalars or vectors that are only logged.
        updates: New values for variables that no gradient trains.
    """

    losses: Mapping[str, mtf.Tensor] = field(default_factory=dict)
    metrics: Mapping[str, mtf.Tensor] = field(default_factory=dict)
    updates: Mapping[str, mtf.Tensor] = field(default_factory=dict)

    def __or__(self, other: "Report") -> "Report":
        return Report(
            {**self.losses, **other.losses},
            {**self.metrics, **other.metrics},
            {**self.updates, **other.updates},
        )


@dataclass(frozen=True)
class Output:
    """A sublayer's result, and the state that it wants back in the next decoding step."""

    value: mtf.Tensor
    state: State = ()
    report: Report = Report()


class Sublayer(Protocol):
    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Maps `x`, whose last dimension is `d_model`, to a tensor of the same shape."""
