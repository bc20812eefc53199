"""A stack of blocks: the body of an encoder or a decoder."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers import repetition
from mtf_lib.layers.block import Block, Cache, StackOutput
from mtf_lib.layers.context import Context, Report, SharedTensors, Sublayer
from mtf_lib.system.checks import check_count, check_part
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Constraint, KnownAs, Settings, Whole

MAX_LAYERS = 4096

Blocks = Block | Sequence[Block]


def _as_list(blocks: Blocks) -> list[Block]:
    return list(blocks) if isinstance(blocks, Sequence) else [blocks]


@dataclass(frozen=True)
class _AreBlocks(Constraint):
    """One block, or a list of at least `least` of them."""

    least: int

    def check(self, setting: str, value: Blocks) -> None:
        """Refuses a value of `setting` with too few blocks, or with anything that is no `Block`."""
        blocks = _as_list(value)
        check_count(f"The length of {setting}", len(blocks), self.least)
        for block in blocks:
            check_part(setting, block, Block)


def _as_layer(block: Block, context: Context) -> repetition.Layer:
    """Wraps a block as a function `x -> (output, report)`, for a pass with no decoding cache."""

    def layer(x: mtf.Tensor) -> tuple[mtf.Tensor, Report]:
        output = block(x, context)
        return output.value, output.report

    return layer


@dataclass(frozen=True)
class Stack(Settings):
    """Dropout, then `num_layers` blocks with weights of their own, then a norm and dropout.

    Attributes:
        block: One for every layer, or a list that the layers go through in turn. The first gives
            the stack's own norm and dropout.
        recompute: Keep only each block's input, and compute the rest again for its gradient.
        loop: Compile the blocks once, and not once for each layer. Decoding does not loop.
        first_blocks: Come before those of `block`, count towards `num_layers`, and never loop.
        final_norm: Whether it closes with the norm and dropout. By default it does, unless the
            last block ends in a norm.
    """

    block: Annotated[Blocks, _AreBlocks(least=1), KnownAs("Stack.block")]
    num_layers: Annotated[int, Whole(most=MAX_LAYERS), KnownAs("Stack.num_layers")]
    _: KW_ONLY
    recompute: bool = False
    loop: bool = False
    first_blocks: Annotated[Blocks, _AreBlocks(least=0)] = ()
    final_norm: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._leading) > self.num_layers:
            raise UserError(
                f"Stack.first_blocks has {len(self._leading)} blocks, which count towards "
                f"Stack.num_layers, but that is only {self.num_layers}."
            )

    @property
    def _leading(self) -> list[Block]:
        """The blocks that come once, at the start."""
        return _as_list(self.first_blocks)

    @property
    def _cycle(self) -> list[Block]:
        """The blocks that repeat."""
        return _as_list(self.block)

    @property
    def layers(self) -> list[Block]:
        """The block of each layer, in order."""
        endless = itertools.chain(self._leading, itertools.cycle(self._cycle))
        return list(itertools.islice(endless, self.num_layers))

    @property
    def sublayers(self) -> list[Sublayer]:
        """The sublayers of `first_blocks` and of `block`, not repeated for each layer."""
        blocks = self._leading + self._cycle
        return [sublayer for block in blocks for sublayer in block.flat_sublayers]

    @property
    def has_final_norm(self) -> bool:
        """Whether the stack applies a final norm and dropout.

        Unless `final_norm` says otherwise, it does if its last block does not end in a norm.
        """
        if self.final_norm is not None:
            return self.final_norm
        return not getattr(self.layers[-1].residual, "ends_in_norm", False)

    @property
    def depends_on_padding(self) -> bool:
        """Whether, outside training, a row's result depends on how far it is padded."""
        return any(getattr(sublayer, "depends_on_padding", False) for sublayer in self.sublayers)

    def __call__(self, x: mtf.Tensor, context: Context, cache: Cache = ()) -> StackOutput:
        """Applies dropout, all the blocks, and any final norm and dropout to [..., d_model].

        `cache` is the sublayers' states, such as keys and values, from the previous decoding step.
        Returns the output, the new cache, and a report of losses, metrics and variable updates.
        """
        main_block = self._cycle[0]
        context = replace(context, shared=SharedTensors())
        x = context.dropout(x, main_block.dropout_rate)
        output = self._apply_blocks(x, context, cache)
        if not self.has_final_norm:
            return output
        with scope("final_norm"):
            y = context.dropout(main_block.norm(output.value), main_block.dropout_rate)
        return replace(output, value=y)

    def _apply_blocks(self, x: mtf.Tensor, context: Context, cache: Cache) -> StackOutput:
        """Applies all `num_layers` blocks. A subclass overrides this to arrange them otherwise."""
        return self._apply_layers(x, context, cache, self.num_layers)

    def _apply_layers(
        self, x: mtf.Tensor, context: Context, cache: Cache, count: int
    ) -> StackOutput:
        """Applies the first `count` blocks to `x`.

        Decoding takes them one by one, and returns their new cache. Any other pass may loop or
        recompute them, and returns an empty cache.
        """
        if context.cache_size is not None:
            return _decode(self.layers[:count], x, context, cache)
        x, report = repetition.apply_layers(
            x,
            leading=[_as_layer(block, context) for block in self._leading],
            cycle=[_as_layer(block, context) for block in self._cycle],
            count=count,
            recompute=self.recompute,
            loop=self.loop,
        )
        return StackOutput(x, (), report)


def _decode(blocks: Sequence[Block], x: mtf.Tensor, context: Context, cache: Cache) -> StackOutput:
    """Applies blocks one by one, handing each its part of `cache` and collecting the new one."""
    new_cache: Cache = ()
    report = Report()
    for number, block in enumerate(blocks):
        with scope(f"block_{number}"):
            output = block(x, context, cache[len(new_cache) :])
        x = output.value
        new_cache += output.cache
        report |= output.report
    return StackOutput(x, new_cache, report)
