"""What a layer is told about the pass that it is part of, and what it hands back."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.core.subgraph import Hoisted
from mtf_lib.layers.attention.mask import Mask
from mtf_lib.layers.tokens import Tokens, as_memory
from mtf_lib.system.errors import UserError

if TYPE_CHECKING:
    from mtf_lib.layers.attention.paged import PagedCache

# What a sublayer keeps from one decoding step to the next. Each has the dimension `batch` first.
State = tuple[mtf.Tensor, ...]


class CannotPage(UserError):
    """A model needs more than attention's pages to go on from its earlier tokens."""


class FixedState(tuple[mtf.Tensor, ...]):
    """A state that no decoding step changes, so that all the beams of a row can share it."""


class GrowingState(tuple[mtf.Tensor, ...]):
    """A state of [..., memory_length, size], in which a step writes only its own token's slot."""


@dataclass(frozen=True)
class EncoderOutput:
    """What a decoder's cross-attention reads.

    Attributes:
        value: The encoder's result, [batch, length, d_model].
        segment: The example that each of its tokens belongs to, [batch, memory_length].
    """

    value: mtf.Tensor
    segment: mtf.Tensor


class SharedTensors:
    """Tensors that the layers of one stack compute only once, in the stack's variable scope."""

    def __init__(self) -> None:
        """Notes the current variable scope, in which the shared tensors will all be made."""
        self._scope = tf1.get_variable_scope()
        self._tensors: dict[Hashable, mtf.Tensor] = {}

    def compute_once(self, key: Hashable, compute: Callable[[], mtf.Tensor]) -> mtf.Tensor:
        """The tensor kept under `key`. The first layer to ask for it has it computed."""
        if key not in self._tensors:
            with tf1.variable_scope(self._scope):
                # That layer may be in a loop or be recomputed, where no other could reach it.
                self._tensors[key] = Hoisted(compute()).outputs[0]
        return self._tensors[key]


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
        paged: If set, the tokens are of many texts, and attention keeps its cache in this.
    """

    tokens: Tokens
    memory: Tokens
    random: RandomStream | None = None
    cache_size: int | None = None
    causal: bool = True
    encoded: EncoderOutput | None = None
    grid: tuple[mtf.Dimension, mtf.Dimension] | None = None
    shared: SharedTensors = field(default_factory=SharedTensors)
    paged: "PagedCache | None" = None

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
        """Builds the context of a forward pass over whole sequences, as opposed to one token.

        `segment`, `position` and `prefix` are [batch, length]: each token's packed example (0 for
        padding), its place in that example, and whether the whole example sees it despite
        causality. `random` is given only in training, `cache_size` only if decoding will follow,
        and `encoded` is what cross-attention reads.
        """
        index = ops.indices(segment.mesh, segment.shape.get_dim_by_name("length"))
        tokens = Tokens(segment, position, index, prefix)
        memory = tokens.mapped(as_memory, as_memory(index))
        return cls(tokens, memory, random, cache_size, causal, encoded)

    def mapped(self, fn: Callable[[mtf.Tensor], mtf.Tensor]) -> "Context":
        """A copy with `fn` applied to each tensor of its tokens, its memory and what is encoded."""
        encoded = self.encoded and EncoderOutput(fn(self.encoded.value), fn(self.encoded.segment))
        return replace(
            self,
            tokens=self.tokens.mapped(fn, fn(self.tokens.index)),
            memory=self.memory.mapped(fn, fn(self.memory.index)),
            encoded=encoded,
        )

    @property
    def training(self) -> bool:
        """Whether this is a pass of training, which alone has random numbers for dropout."""
        return self.random is not None

    @property
    def bidirectional(self) -> bool:
        """Whether any token sees a later one."""
        return not self.causal or self.memory.prefix is not None

    def refuse_pages(self, layer: object) -> None:
        """For a layer that cannot decode many texts side by side. They then take turns."""
        if self.paged:
            raise CannotPage(f"Its {type(layer).__name__} cannot keep its state in pages.")

    def visible(self, tokens: Tokens, memory: Tokens) -> mtf.Tensor:
        """The boolean attention mask between the queries `tokens` and the keys `memory`."""
        return Mask(tokens, memory, self.causal).visible()

    def dropout(self, x: mtf.Tensor, rate: float, keep: mtf.Tensor | None = None) -> mtf.Tensor:
        """In training, zeroes the share `rate` of `x` and scales the rest up to keep the mean.

        Args:
            keep: Which elements survive. By default that is drawn here.
        """
        if self.random is None or rate == 0:
            return x
        if keep is None:
            keep = self.random.bernoulli("dropout", x.shape.dims, 1 - rate)
        # In bfloat16 the factor itself would be rounded, and bias the result.
        scaled = mtf.cast(x, tf.float32) / (1 - rate)
        return mtf.cast(ops.select(keep, scaled, 0), x.dtype)


@dataclass(frozen=True)
class Report:
    """What a layer has for the trainer, by names that hold its scope. `a | b` merges two.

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
        """The losses, metrics and updates as one flat list."""
        return [*self.losses.values(), *self.metrics.values(), *self.updates.values()]

    def holding(self, tensors: Iterable[mtf.Tensor]) -> "Report":
        """A copy of this report whose losses, metrics and updates take `tensors` as values.

        `tensors` come in the order of `self.tensors`. This rebuilds a report that left a loop or a
        recomputed layer as a flat list.
        """
        remaining = iter(tensors)
        losses = {name: next(remaining) for name in self.losses}
        metrics = {name: next(remaining) for name in self.metrics}
        updates = {name: next(remaining) for name in self.updates}
        return Report(losses, metrics, updates)


@dataclass(frozen=True)
class Output:
    """A sublayer's result, and the state that it wants back in the next decoding step."""

    value: mtf.Tensor
    state: State = ()
    report: Report = Report()


class Sublayer(Protocol):
    """A layer that a `Block` can hold, such as attention or a feed-forward network."""

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Maps `x`, whose last dimension is `d_model`, to a tensor of the same shape."""
