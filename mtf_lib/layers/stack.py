"""Residual blocks, and stacks of them."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers import repetition
from mtf_lib.layers.context import Context, FixedState, Output, Report, Shared, State, Sublayer
from mtf_lib.layers.norms import Norm, RMSNorm
from mtf_lib.system.checks import (
    check_callable,
    check_count,
    check_number,
    check_part,
    check_switches,
)
from mtf_lib.system.errors import UserError

MAX_LAYERS = 4096

# Each sublayer's decoding state, in the order in which they run.
Cache = tuple[State, ...]


@dataclass(frozen=True)
class StackOutput:
    value: mtf.Tensor
    cache: Cache
    report: Report


def check_output(name: str, output: object, x: mtf.Tensor) -> None:
    if not isinstance(output, Output) or not set(output.value.shape) <= set(x.shape):
        found = output.value.shape if isinstance(output, Output) else type(output).__name__
        raise UserError(f"Sublayer '{name}' must return mtf_lib.Output of {x.shape}, not {found}.")


def _applied(
    name: str, sublayer: Sublayer, x: mtf.Tensor, context: Context, state: State
) -> Output:
    """Calls a sublayer. One that was written for training alone is named when it must decode."""
    if context.cache_size is None:
        return sublayer(x, context, state)
    advice = (
        "While decoding, x has no `length` after the pass over the prompts, and a sublayer keeps "
        "what it needs of earlier tokens in its `state`. See docs/python.md."
    )
    try:
        output = sublayer(x, context, state)
    except UserError:
        raise
    except (ValueError, LookupError, AssertionError) as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UserError(f"Sublayer '{name}' cannot decode {x.shape} ({cause}). {advice}") from error
    if state and isinstance(output, Output):
        before, after = ([part.shape for part in parts] for parts in (state, output.state))
        if before != after and not isinstance(state, FixedState):
            raise UserError(
                f"Sublayer '{name}' cannot decode: its state must keep its shapes, but went from "
                f"{before} to {after}."
            )
    return output


def _branches(entry: Sublayer | Sequence[Sublayer]) -> Sequence[Sublayer]:
    return entry if isinstance(entry, list | tuple) and entry else [entry]  # type: ignore[list-item]


def check_sublayer(setting: str, sublayer: Sublayer) -> None:
    check_callable(setting, sublayer, "x", "context", "state")


@dataclass(frozen=True)
class Block:
    """Applies `x + dropout(sublayer(norm(x)))` for each sublayer in turn.

    Attributes:
        sublayers: Pairs of a name, which prefixes the variables in checkpoints, and a sublayer.
            A list of sublayers in its place are branches, which share the norm and are added.
    """

    sublayers: Sequence[tuple[str, Sublayer | Sequence[Sublayer]]]
    norm: Norm = RMSNorm()
    _: KW_ONLY
    dropout_rate: float = 0.0

    def __post_init__(self) -> None:
        check_number("Block.dropout_rate", self.dropout_rate, below=1)
        check_callable("Block.norm", self.norm, "x")
        for pair in self.sublayers:
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2
            if not (is_pair and str(pair[0]).isidentifier()):
                raise UserError(
                    "Block.sublayers holds pairs such as ('attention', @SelfAttention()), "
                    f"not {pair!r}."
                )
            for sublayer in _branches(pair[1]):
                check_sublayer(f"In Block.sublayers, '{pair[0]}'", sublayer)
        names = [name for name, _ in self.sublayers]
        if len(set(names)) < len(names):
            raise UserError(f"Block.sublayers needs a different name for each, not {names}.")

    def __call__(self, x: mtf.Tensor, context: Context, cache: Cache = ()) -> StackOutput:
        states, report = list[State](), Report()
        for name, entry in self.sublayers:
            with scope(name):
                with scope("norm"):
                    normalized = self.norm(x)
                for number, sublayer in enumerate(_branches(entry)):
                    with nullcontext() if sublayer is entry else scope(f"branch_{number}"):
                        state = cache[len(states)] if cache else ()
                        output = _applied(name, sublayer, normalized, context, state)
                        check_output(name, output, x)
                        x += context.dropout(output.value, self.dropout_rate)
                    states.append(output.state)
                    report |= output.report
        return StackOutput(x, tuple(states), report)


@dataclass(frozen=True)
class Stack:
    """`num_layers` blocks, each with its own weights, closed by a norm and dropout.

    Attributes:
        block: One for every layer, or a list that the layers go through in turn. The first gives
            the closing norm and dropout.
        recompute: Keep only each block's input, and compute the rest again for its gradient.
        loop: Compile the blocks once, and not once for each layer. Decoding does not loop.
    """

    block: Block | Sequence[Block]
    num_layers: int
    _: KW_ONLY
    recompute: bool = False
    loop: bool = False

    def __post_init__(self) -> None:
        check_switches(self)
        check_count("The length of Stack.block", len(self._blocks))
        for block in self._blocks:
            check_part("Stack.block", block, Block)
        check_count("Stack.num_layers", self.num_layers, most=MAX_LAYERS)

    @property
    def _blocks(self) -> Sequence[Block]:
        return self.block if isinstance(self.block, Sequence) else [self.block]

    @property
    def layers(self) -> list[Block]:
        return list(itertools.islice(itertools.cycle(self._blocks), self.num_layers))

    @property
    def sublayers(self) -> list[Sublayer]:
        """Those of each different block."""
        entries = (entry for block in self._blocks for _, entry in block.sublayers)
        return [sublayer for entry in entries for sublayer in _branches(entry)]

    @property
    def depends_on_padding(self) -> bool:
        return any(getattr(sublayer, "depends_on_padding", False) for sublayer in self.sublayers)

    def __call__(self, x: mtf.Tensor, context: Context, cache: Cache = ()) -> StackOutput:
        first, context = self._blocks[0], replace(context, shared=Shared())
        found = self._through_blocks(context.dropout(x, first.dropout_rate), context, cache)
        with scope("final_norm"):
            return replace(
                found, value=context.dropout(first.norm(found.value), first.dropout_rate)
            )

    def _through_blocks(self, x: mtf.Tensor, context: Context, cache: Cache) -> StackOutput:
        if context.cache_size is None:
            return self._rows(x, context, self.num_layers)
        states, report = Cache(), Report()
        for layer, block in enumerate(self.layers):
            with scope(f"block_{layer}"):
                found = block(x, context, cache[len(states) :])
            x, states, report = found.value, states + found.cache, report | found.report
        return StackOutput(x, states, report)

    def _rows(self, x: mtf.Tensor, context: Context, count: int) -> StackOutput:
        def as_layer(block: Block) -> repetition.Layer:
            def layer(x: mtf.Tensor) -> tuple[mtf.Tensor, Report]:
                found = block(x, context)
                return found.value, found.report

            return layer

        cycle = list(map(as_layer, self._blocks))
        x, report = repetition.through_layers(x, cycle, count, self.recompute, self.loop)
        return StackOutput(x, (), report)
