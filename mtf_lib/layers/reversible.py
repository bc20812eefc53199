"""A stack whose memory in training does not grow with its depth."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.reversible import ReversibleStreams
from mtf_lib.core.subgraph import Tensors
from mtf_lib.core.variables import scope
from mtf_lib.layers.attention.recording import is_recording
from mtf_lib.layers.block import Block, Cache, StackOutput
from mtf_lib.layers.context import Context, Report
from mtf_lib.layers.residual import Branch, NamedNorm, PreNorm
from mtf_lib.layers.stack import Stack
from mtf_lib.system.errors import UserError


def _term_only(x: mtf.Tensor, branches: Sequence[Branch], norm: NamedNorm) -> mtf.Tensor:
    """What a pre-norm residual connection would add to `x`."""
    normalized = norm(x)
    terms = [branch.dropout(branch(normalized)) for branch in branches]
    return mtf.broadcast(mtf.add_n(terms), x.shape)


def _add_sublayer(
    streams: ReversibleStreams, block: Block, dtype: tf.DType, context: Context, cache: Cache
) -> tuple[Cache, Report]:
    """Adds what a block of one sublayer makes of the newer stream to the older."""
    outputs: list[StackOutput] = []

    def term(x: mtf.Tensor) -> Tensors:
        first_operation = len(x.graph.operations)
        output = block(mtf.cast(x, dtype), context, cache)
        # An assignment cannot reach out of a subgraph, but a report's tensors can.
        report = output.report | Report(updates=x.graph.take_assignments(first_operation))
        outputs.append(replace(output, report=report))
        return [mtf.to_float(output.value), *report.tensors]

    reported = streams.add(term)
    (output,) = outputs
    return output.cache, output.report.holding(reported)


@dataclass(frozen=True, kw_only=True)
class ReversibleStack(Stack):
    """Keeps two streams of features. Each sublayer in turn reads one, and adds to the other.

    Both start as the input, and the result is their mean. The backward pass subtracts each term
    again, and so stores no layer's input. The streams are float32, so that this is nearly exact.
    """

    recompute: bool = field(default=True, init=False)
    loop: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(not isinstance(block.residual, PreNorm) for block in self._leading + self._cycle):
            raise UserError("A ReversibleStack needs Block.residual = @PreNorm().")

    def _apply_blocks(self, x: mtf.Tensor, context: Context, cache: Cache) -> StackOutput:
        """Applies each sublayer of each block, with the next part of `cache`."""
        wide = mtf.to_float(x)
        # Not only in `context.training`, since DPO and GRPO take gradients with no noise.
        for_gradients = not (context.cache_size or context.paged or is_recording())
        streams = ReversibleStreams(wide, wide, for_gradients)
        new_cache: Cache = ()
        report = Report()
        for number, block in enumerate(self.layers):
            for entry in block.sublayers:
                alone = replace(block, sublayers=[entry], residual=_term_only)
                with scope(f"block_{number}"):
                    states, reported = _add_sublayer(
                        streams, alone, x.dtype, context, cache[len(new_cache) :]
                    )
                new_cache += states
                report |= reported
        mean = mtf.cast((streams.older + streams.newer) / 2, x.dtype)
        return StackOutput(mean, new_cache if context.cache_size else (), report)
