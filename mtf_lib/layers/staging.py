"""A stack's blocks as a pipeline, in as many microbatches as leave the results unchanged.

The blocks are traced twice. The trace of the whole batch shows how its rows depend on each other.
That of a microbatch is what the stages run. It stops at each sum over rows that a loss or a metric
needs, and the first trace goes on from the totals. So those come out as they do with no pipeline.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import row_mixing, stacking
from mtf_lib.core.dimensions import in_order
from mtf_lib.core.layout import is_private
from mtf_lib.core.microbatches import Microbatch
from mtf_lib.core.pipeline import Pipeline, Timetable, cut_into_microbatches, through_stages
from mtf_lib.core.stages import LayerFunction
from mtf_lib.core.subgraph import Subgraph, Tensors, parameter
from mtf_lib.core.variables import scoped_name
from mtf_lib.layers import repetition
from mtf_lib.layers.block import Block
from mtf_lib.layers.context import Context, Report, SharedTensors
from mtf_lib.system.errors import UserError

# With this many microbatches for each stage, GPipe's stages are idle for under a fifth of the time.
MICROBATCHES_PER_STAGE = 4


@dataclass(frozen=True)
class _Trace:
    """One cycle of blocks as a function of (microbatch's number, x, the context's rows).

    Attributes:
        function: Gives the output, and then the tensors of `report`.
        reductions: Its operations that combine all the rows, in the order in which they were made.
    """

    function: LayerFunction
    report: Report
    reductions: Sequence[mtf.Operation]


@dataclass(frozen=True, kw_only=True)
class StagedBlocks:
    """The blocks that the stages share.

    Attributes:
        cycle: The blocks that repeat.
        numbers: The numbers of their layers.
        other_layers: How many layers of the stack lie outside.
        most_microbatches: None allows `MICROBATCHES_PER_STAGE` for each stage.
    """

    cycle: Sequence[Block]
    numbers: range
    other_layers: int
    stages: int
    rounds: int
    most_microbatches: int | None
    recompute: bool

    def _trace(self, x: mtf.Tensor, context: Context, count: int) -> _Trace:
        """Traces the cycle for one of `count` microbatches of `x`."""
        graph = x.graph
        outer = graph.microbatch
        rows = _row_tensors(context) if count > 1 else []
        spans = [
            stacking.staged_span(self.numbers[offset :: len(self.cycle)], self.stages, self.rounds)
            for offset in range(len(self.cycle))
        ]
        report = Report()
        reductions = []

        def one_cycle(number: mtf.Tensor, x: mtf.Tensor, *parts: mtf.Tensor) -> Tensors:
            nonlocal report
            part_of = dict(zip(rows, parts, strict=True))
            own = replace(context.mapped(lambda y: part_of.get(y, y)), shared=SharedTensors())
            first_operation = len(graph.operations)
            if count > 1:
                graph.microbatch = Microbatch(number, count, graph.placement.ways("batch"), outer)
            layers = [repetition.as_layer(block, own) for block in self.cycle]
            y, report = repetition.apply_cycle(x, dict(zip(spans, layers, strict=True)))
            graph.microbatch = outer
            reductions.extend(row_mixing.reductions_over_rows(graph.operations[first_operation:]))
            return [in_order(y, x.shape), *report.tensors]

        def like_a_part(y: mtf.Tensor) -> mtf.Tensor:
            return parameter(y, y.shape.resize_dimension("batch", y.shape[0].size // count))

        layers = mtf.Dimension(stacking.STAGED_LAYERS, len(self.numbers) // len(self.cycle))
        number = mtf.constant(x.mesh, 0, dtype=tf.int32)
        like = [number, *map(like_a_part, [x, *rows])]
        return _Trace(LayerFunction.trace(x.mesh, layers, one_cycle, *like), report, reductions)

    def _microbatch_count(self, x: mtf.Tensor, whole: _Trace) -> tuple[int, str]:
        """The most microbatches that change no result, and what stands in the way of more."""
        rows = x.shape[0].size // x.graph.placement.ways("batch")
        most = self.most_microbatches or MICROBATCHES_PER_STAGE * self.stages
        counts = [count for count in range(1, min(most, rows) + 1) if rows % count == 0] or [1]
        body = whole.function.body
        if not row_mixing.is_separable(body, whole.reductions):
            exact = 1
            obstacle = "a layer uses statistics of the whole batch"
        else:
            together = row_mixing.rows_in_a_group(body.operations)
            exact = max((count for count in counts if rows // count % together == 0), default=1)
            obstacle = f"experts route {together} rows as one group (MixtureOfExperts.group_size)"
        return exact, obstacle if exact < counts[-1] else ""

    def __call__(self, x: mtf.Tensor, context: Context) -> tuple[mtf.Tensor, Report]:
        """Applies the blocks to [batch, ..., d_model]. Returns the output and their report."""
        graph = x.graph
        with ExitStack() as rehearsal:
            for random in filter(None, (graph.random, context.random)):
                rehearsal.enter_context(random.rehearsing())
            whole = self._trace(x, context, count=1)
        _check_stages_split_nothing_else(whole.function.body)
        count, obstacle = self._microbatch_count(x, whole)
        timetable = Timetable(self.stages, self.rounds, count)
        name = scoped_name("").rstrip("/")
        pipeline = Pipeline(name, timetable, len(self.numbers), self.other_layers, obstacle)
        graph.pipelines.append(pipeline)

        part = self._trace(x, context, count)
        cut = [cut_into_microbatches(y, count) for y in [x, *_row_tensors(context)]]
        if count == 1:
            y, stacks = through_stages(timetable, part.function, cut[0], [], not self.recompute)
        else:
            to_sums, from_sums = _cut_at_sums(part, whole)
            y, sums = through_stages(timetable, to_sums, cut[0], cut[1:], not self.recompute)
            stacks = from_sums.for_each_layer(*sums) if whole.report.tensors else []
        return y, repetition.by_layer(whole.report.holding(stacks))


def _row_tensors(context: Context) -> list[mtf.Tensor]:
    """The tensors of a context that have something for each row."""
    found: dict[mtf.Tensor, None] = {}

    def note(x: mtf.Tensor) -> mtf.Tensor:
        if x.shape.dimension_names[:1] == ["batch"]:
            found[x] = None
        return x

    context.mapped(note)
    return list(found)


def _cut_at_sums(part: _Trace, whole: _Trace) -> tuple[LayerFunction, LayerFunction]:
    """A microbatch's function up to its sums over rows, and the report's from their totals."""
    pairs = zip(whole.reductions, part.reductions, strict=True)
    term_of = {total.outputs[0]: term.outputs[0] for total, term in pairs}
    body = whole.function.body
    layer, _microbatch, _x, *weights = body.parameters
    # What needs no weight and no activation has been computed outside already.
    inner_sums = [op.outputs[0] for op in body.operations if op.outputs[0] in term_of]
    used = set(Subgraph(inner_sums, body.outputs[1:], body.every_operation).used)
    sums = [total for total in inner_sums if total in used]
    stack_of = dict(zip(weights, whole.function.stacks, strict=True))
    weights = [weight for weight in weights if weight in used]
    rest = Subgraph([layer, *sums, *weights], body.outputs[1:], body.every_operation)
    from_sums = replace(whole.function, body=rest, stacks=[stack_of[x] for x in weights])

    y, *_ = part.function.body.outputs
    first = replace(part.function.body, outputs=[y, *(term_of[total] for total in sums)])
    return replace(part.function, body=first), from_sums


def _check_stages_split_nothing_else(body: Subgraph) -> None:
    """Refuses a layout that splits a dimension within the layers over an axis of the stages."""
    placement = body.outputs[0].graph.placement
    names = {name for x in body.used for name in x.shape.dimension_names if not is_private(name)}
    for name in sorted(names):
        for axis in set(placement.axes(name)) & set(placement.axes("layers")):
            raise UserError(
                f"Layout '{placement.layout}' splits both 'layers' and '{name}' over mesh axis "
                f"'{axis}', but each layer needs all of '{name}'."
            )
