"""What a layer is told about the pass that it is part of, and what it hands back."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.core.subgraph import Hoisted

# While decoding, each has the dimension `batch` first.
State = tuple[mtf.Tensor, ...]


class FixedState(tuple[mtf.Tensor, ...]):
    """A state that no decoding step changes, so that all the beams of a row can share it."""


class GrowingState(tuple[mtf.Tensor, ...]):
    """Of [..., memory_length, d_kv]. A step writes the slot of its token's index, and no other."""


@dataclass(frozen=True)
class Tokens:
    """Where tokens stand.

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
        prefix = None if self.prefix is None else fn(self.prefix)
        return Tokens(fn(self.segment), fn(self.position), index, prefix)


@dataclass(frozen=True)
class EncoderOutput:
    """An encoder's result along `length`, and the segments of its tokens along `memory_length`."""

    value: mtf.Tensor
    segment: mtf.Tensor


class Shared:
    """What the layers of one stack compute only once, in the stack's own variable scope."""

    def __init__(self) -> None:
        self._scope = tf1.get_variable_scope()
        self._made: dict[Hashable, mtf.Tensor] = {}

    def once(self, key: Hashable, make: Callable[[], mtf.Tensor]) -> mtf.Tensor:
        if key not in self._made:
            with tf1.variable_scope(self._scope):
                self._made[key] = Hoisted(make()).outputs[0]
        return self._made[key]


@dataclass(frozen=True)
class Context:
    """One pass over whole rows, or over the next token of each row.

    Attributes:
        tokens: The tokens being computed. They have no `length` dimension in a decoding step.
        memory: The tokens that they may attend to, along `memory_length`.
        random: The source of dropout. None outside training.
        cache_size: If set, layers return the state to decode rows of up to this many tokens.
        causal: Whether a token's result must not depend on later tokens.
        encoded: What a decoder's cross-attention reads.
        grid: The rows and columns in which the tokens stand, if they are one image's values.
    """

    tokens: Tokens
    memory: Tokens
    random: RandomStream | None = None
    cache_size: int | None = None
    causal: bool = True
    encoded: EncoderOutput | None = None
    grid: tuple[mtf.Dimension, mtf.Dimension] | None = None
    shared: Shared = field(default_factory=Shared)

    @classmethod
    def of_rows(
        cls,
        segment: mtf.Tensor,
        position: mtf.Tensor,
        random: RandomStream | None = None,
        cache_size: int | None = None,
        *,
        causal: bool = True,
        prefix: mtf.Tensor | None = None,
        encoded: EncoderOutput | None = None,
    ) -> "Context":
        index = ops.indices(segment.mesh, segment.shape.get_dim_by_name("length"))
        tokens = Tokens(segment, position, index, prefix)
        memory = tokens.mapped(as_memory, as_memory(index))
        return cls(tokens, memory, random, cache_size, causal, encoded)

    @property
    def training(self) -> bool:
        return self.random is not None

    @property
    def bidirectional(self) -> bool:
        """Whether any token sees a later one."""
        return not self.causal or self.memory.prefix is not None

    def visible(self, tokens: Tokens, memory: Tokens) -> mtf.Tensor:
        """Which of `memory` each of `tokens` may attend to."""
        related = mtf.equal(tokens.segment, memory.segment)
        if not self.causal:
            return related
        allowed = mtf.greater_equal(tokens.index, memory.index)
        if memory.prefix is not None:
            allowed = mtf.logical_or(allowed, mtf.not_equal(memory.prefix, 0))
        return mtf.logical_and(related, allowed)

    def dropout(self, x: mtf.Tensor, rate: float, keep: mtf.Tensor | None = None) -> mtf.Tensor:
        """`keep` is a mask to use in the place of a new one."""
        if self.random is None or rate == 0:
            return x
        if keep is None:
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

    @property
    def tensors(self) -> list[mtf.Tensor]:
        return [*self.losses.values(), *self.metrics.values(), *self.updates.values()]

    def holding(self, tensors: Iterable[mtf.Tensor]) -> "Report":
        """The same names for other `tensors`."""
        rest = iter(tensors)
        return Report(
            *({k: next(rest) for k in x} for x in (self.losses, self.metrics, self.updates))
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
