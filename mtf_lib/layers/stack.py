"""A stack of blocks: the body of an encoder or a decoder."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers import repetition
from mtf_lib.layers.attention.recording import is_recording
from mtf_lib.layers.block import Block, Cache, StackOutput
from mtf_lib.layers.context import Context, Report, SharedTensors, Sublayer
from mtf_lib.layers.staging import StagedBlocks
from mtf_lib.system.checks import check_count, check_part
from mtf_lib.system.errors import UserError
from mtf_lib.system.own_settings import is_ours
from mtf_lib.system.settings import Constraint, Count, KnownAs, Settings, Whole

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


@dataclass(frozen=True)
class Stack(Settings):
    """Dropout, then `num_layers` blocks with weights of their own, then a norm and dropout.

    Attributes:
        block: One for every layer, or a list that the layers go through in turn. The first gives
            the stack's own norm and dropout.
        recompute: Keep only each block's input, and compute the rest again for its gradient.
        loop: Compile the blocks once, and not once for each layer. By default a deep stack does,
            where that is known to be safe. Decoding does not loop.
        first_blocks: Come before those of `block`, count towards `num_layers`, and never loop.
        final_norm: Whether it closes with the norm and dropout. By default it does, unless the
            last block ends in a norm.
        stage_microbatches: In a pipeline, the most microbatches. None is four for each stage.
        stage_rounds: In a pipeline, how often a microbatch passes through the stages. 1 is GPipe's
            schedule, and more the circular one.
    """

    block: Annotated[Blocks, _AreBlocks(least=1), KnownAs("Stack.block")]
    num_layers: Annotated[int, Whole(most=MAX_LAYERS), KnownAs("Stack.num_layers")]
    _: KW_ONLY
    recompute: bool = False
    loop: bool | None = None
    first_blocks: Annotated[Blocks, _AreBlocks(least=0)] = ()
    final_norm: bool | None = None
    stage_microbatches: Count | None = None
    stage_rounds: Count = 1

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
    def cycles(self) -> int:
        """How many whole times the blocks of `block` repeat."""
        return (self.num_layers - len(self._leading)) // len(self._cycle)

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

    def with_cycles(self, count: int) -> "Stack":
        """The same stack, with that many whole repeats of its blocks."""
        return replace(self, num_layers=self.num_layers + (count - self.cycles) * len(self._cycle))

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

        Decoding takes them one by one, and returns their new cache. Any other pass may loop over
        them, recompute them or share them among stages, and returns an empty cache.
        """
        if context.cache_size is not None:
            return _decode(self.layers[:count], x, context, cache)
        leading = [repetition.as_layer(block, context) for block in self._leading]
        x, report = repetition.apply_one_by_one(x, dict(enumerate(leading)), self.recompute)
        numbers = range(len(leading), count)
        if staged := self._staged_blocks(x.graph, numbers):
            x, staged_report = staged(x, context)
            report |= staged_report
            numbers = numbers[len(staged.numbers) :]
        cycle = [repetition.as_layer(block, context) for block in self._cycle]
        # A user's layer may count its calls, or keep tensors from one to the next.
        loop = self.loop if is_ours(self) else bool(self.loop)
        x, last_report = repetition.apply_layers(
            x, cycle, numbers, recompute=self.recompute, loop=loop
        )
        return StackOutput(x, (), report | last_report)

    def _staged_blocks(self, graph: mtf.Graph, numbers: range) -> StagedBlocks | None:
        """The first of the layers `numbers` that the layout's stages can share evenly, if any."""
        stages = graph.placement.ways("layers")
        # A subclass that applies only some layers, or the same ones again, has none to share out.
        is_rearranged = numbers.stop != self.num_layers
        if stages == 1 or is_rearranged or graph.layer is not None or is_recording():
            return None
        least = len(self._cycle) * stages * self.stage_rounds
        if len(numbers) < least:
            raise UserError(
                f"A pipeline of {stages} stages needs at least {least} layers: "
                f"{len(self._cycle)} (Stack.block) on each, in each of {self.stage_rounds} rounds "
                f"(Stack.stage_rounds). This stack has {len(numbers)} that repeat."
            )
        staged = numbers[: len(numbers) // least * least]
        return StagedBlocks(
            cycle=self._cycle,
            numbers=staged,
            other_layers=numbers.stop - len(staged),
            stages=stages,
            rounds=self.stage_rounds,
            most_microbatches=self.stage_microbatches,
            recompute=self.recompute,
        )


def _decode(blocks: Sequence[Block], x: mtf.Tensor, context: Context, cache: Cache) -> StackOutput:
    """Applies blocks one by one, handing each its part of `cache` and collecting the new one."""
    new_cache: Cache = ()
    report = Report()
    for number, block in enumerate(blocks):
        with scope(f"block_{number}"), x.graph.routine(block):
            output = block(x, context, cache[len(new_cache) :])
        x = output.value
        new_cache += output.cache
        report |= output.report
    return StackOutput(x, new_cache, report)
