"""A stack's blocks as a pipeline, in as many microbatches as leave the results unchanged.

The blocks are traced for the whole batch and for a microbatch. The first trace shows how the rows
depend on each other. The second is what the stages run. It stops at each sum over rows that a loss
or a metric needs, and the first goes on from the totals. So those come out as with no pipeline.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from mtf_lib.compat import mesh_fields
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import row_mixing, stacking
from mtf_lib.core.custom_gradient import CustomGradient
from mtf_lib.core.dimensions import in_order
from mtf_lib.core.layout import is_private
from mtf_lib.core.microbatches import Microbatch
from mtf_lib.core.pipeline import Pipeline, Timetable, cut_into_microbatches, through_stages
from mtf_lib.core.stages import LayerFunction
from mtf_lib.core.subgraph import Subgraph, Tensors, inputs_of, parameter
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
        operations: All that were made, in order, even those that have been moved out of it.
    """

    function: LayerFunction
    report: Report
    operations: Sequence[mtf.Operation]

    @functools.cached_property
    def reductions(self) -> list[mtf.Operation]:
        """Its operations that combine all the rows."""
        return row_mixing.reductions_over_rows(self.operations)

    def reads_rows_beside(self, known: Tensors) -> bool:
        """Whether it takes a tensor with rows from around it, other than those `known`."""
        inner = {x for op in self.operations for x in op.outputs}
        inner.update(self.function.body.parameters, known)
        read = (x for op in self.operations for x in inputs_of(op))
        return any(row_mixing.has_rows(x) and x not in inner for x in read)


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
        operations = []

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
            operations.extend(graph.operations[first_operation:])
            return [in_order(y, x.shape), *report.tensors]

        def like_a_part(y: mtf.Tensor) -> mtf.Tensor:
            return parameter(y, y.shape.resize_dimension("batch", y.shape[0].size // count))

        layers = mtf.Dimension(stacking.STAGED_LAYERS, len(self.numbers) // len(self.cycle))
        number = mtf.constant(x.mesh, 0, dtype=tf.int32)
        like = [number, *map(like_a_part, [x, *rows])]
        return _Trace(LayerFunction.trace(x.mesh, layers, one_cycle, *like), report, operations)

    def _obstacle(self, x: mtf.Tensor, context: Context, whole: _Trace) -> str:
        """Why the blocks must see the whole batch at once, or '' if they need not."""
        body = whole.function.body
        if not row_mixing.is_separable(body, whole.reductions):
            return "a layer uses statistics of the whole batch"
        if whole.reads_rows_beside(_row_tensors(context)):
            return "a layer reads rows that are neither its input nor in its context"
        _layer, _microbatch, inner_x, *_ = body.parameters
        has_own_gradient = any(isinstance(op, CustomGradient) for op in x.graph.nested)
        if has_own_gradient and row_mixing.gradient_mixes_rows(body, inner_x):
            return "a layer's gradient uses statistics of the whole batch"
        return ""

    def _microbatch_count(self, x: mtf.Tensor, context: Context, whole: _Trace) -> tuple[int, str]:
        """The most microbatches that change no result, and what stands in the way of more."""
        rows = x.shape[0].size // x.graph.placement.ways("batch")
        most = self.most_microbatches or MICROBATCHES_PER_STAGE * self.stages
        counts = [count for count in range(2, min(most, rows) + 1) if rows % count == 0]
        if not counts:
            return 1, ""
        if obstacle := self._obstacle(x, context, whole):
            return 1, obstacle
        together = row_mixing.rows_in_a_group(whole.function.body.operations)
        exact = max((count for count in counts if rows // count % together == 0), default=1)
        if exact < counts[-1]:
            obstacle = f"experts route {together} rows as one group (MixtureOfExperts.group_size)"
        return exact, obstacle

    def __call__(self, x: mtf.Tensor, context: Context) -> tuple[mtf.Tensor, Report]:
        """Applies the blocks to [batch, ..., d_model]. Returns the output and their report."""
        graph = x.graph
        with _rehearsing(graph, context):
            whole = self._trace(x, context, count=1)
            _check_stages_split_nothing_else(whole.function.body)
            count, obstacle = self._microbatch_count(x, context, whole)
        with _rehearsing(graph, context):
            part = self._trace(x, context, count)
        if count > 1 and _depends_on_batch_size(part, whole):
            count, obstacle = 1, "a layer computes with the size of the batch"
        part = self._trace(x, context, count)
        timetable = Timetable(self.stages, self.rounds, count)
        name = scoped_name("").rstrip("/")
        pipeline = Pipeline(name, timetable, len(self.numbers), self.other_layers, obstacle)
        graph.pipelines.append(pipeline)

        cut = [cut_into_microbatches(y, count) for y in [x, *_row_tensors(context)]]
        if count == 1:
            y, stacks = through_stages(timetable, part.function, cut[0], [], not self.recompute)
        else:
            to_sums, from_sums = _cut_at_sums(part, whole)
            y, sums = through_stages(timetable, to_sums, cut[0], cut[1:], not self.recompute)
            stacks = from_sums.for_each_layer(*sums) if whole.report.tensors else []
        return y, repetition.by_layer(whole.report.holding(stacks))


@contextmanager
def _rehearsing(graph: mtf.Graph, context: Context) -> Iterator[None]:
    """A context for a trace that is only studied, and that leaves no mark on names and draws."""
    names = mesh_fields.names_in_use(graph)
    names_before = dict(names)
    nested_before = len(graph.nested)
    with ExitStack() as streams:
        for random in filter(None, (graph.random, context.random)):
            streams.enter_context(random.rehearsing())
        yield
    del graph.nested[nested_before:]
    # A gradient's random draws are keyed on its operation's name.
    names.clear()
    names.update(names_before)


def _depends_on_batch_size(part: _Trace, whole: _Trace) -> bool:
    """Whether a microbatch's trace differs in what it computes for a row, up to the sums."""

    def constants(trace: _Trace) -> list[str]:
        y, *_ = trace.function.body.outputs
        sums = [op.outputs[0] for op in trace.reductions]
        return row_mixing.constants_of(Subgraph([], [y, *sums], trace.operations))

    return len(part.reductions) != len(whole.reductions) or constants(part) != constants(whole)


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
