"""Going through many layers: one after the other, recomputed, or in a loop. All give the same."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from mtf_lib.compat.tensorflow import HAS_ESTIMATOR, mtf
from mtf_lib.core import ops, stacking, stages
from mtf_lib.core.repeat import Iteration, LoopValues, repeat
from mtf_lib.core.stacking import CannotLoop
from mtf_lib.core.step import Step
from mtf_lib.core.subgraph import Call, Subgraph, Tensors
from mtf_lib.core.variables import scope, scoped_name
from mtf_lib.layers.attention.recording import is_recording
from mtf_lib.layers.block import Block
from mtf_lib.layers.context import Context, Report

Layer = Callable[[mtf.Tensor], tuple[mtf.Tensor, Report]]

# Fewer are built about as fast one by one.
_LEAST_CYCLES_TO_SKETCH = 4
# Fewer take little longer to compile one by one, and their steps are then a little faster.
_LEAST_CYCLES_TO_LOOP = 8
_sketching = ContextVar("sketching", default=False)
_may_loop = ContextVar("may loop", default=False)


@contextmanager
def sketching() -> Iterator[None]:
    """A context in which deep stacks of layers are built as loops, whatever their settings.

    That is quick, and suits graphs that are only inspected, as when a layout is planned.
    """
    token = _sketching.set(True)
    try:
        yield
    finally:
        _sketching.reset(token)


@contextmanager
def automatic_loops(are_on: bool) -> Iterator[None]:
    """A context in which deep stacks that have no setting for it loop, or do not."""
    token = _may_loop.set(are_on)
    try:
        yield
    finally:
        _may_loop.reset(token)


def with_automatic_loops(build: Callable[[], Step], is_safe: bool) -> Step:
    """Calls `build` with automatic loops on. If that raises `CannotLoop`, calls it with them off.

    `is_safe` says that no code of the user's would meet the stacked weights. If it would,
    the loops stay off.
    """
    # The estimator runner holds the layers apart, and would stack them again in every step.
    if is_safe and not HAS_ESTIMATOR:
        with suppress(CannotLoop), automatic_loops(True):
            return build()
    return build()


def as_layer(block: Block, context: Context) -> Layer:
    """Wraps a block as a function `x -> (output, report)`, for a pass with no decoding cache."""

    def layer(x: mtf.Tensor) -> tuple[mtf.Tensor, Report]:
        output = block(x, context)
        return output.value, output.report

    return layer


def _apply_and_report_assignments(layer: Layer, x: mtf.Tensor) -> tuple[mtf.Tensor, Report]:
    """Applies a layer, and moves each `mtf.assign` that it makes into its report's `updates`.

    An assignment cannot reach out of a loop's body or a recomputed layer, but a report's tensors
    are returned like any output. Raises if the layer updates a variable outside its own scope.
    """
    first_operation = len(x.graph.operations)
    y, report = layer(x)
    report |= Report(updates=x.graph.take_assignments(first_operation))
    layer_scope = scoped_name("")
    for name in report.updates:
        if not name.startswith(layer_scope):
            raise CannotLoop(
                f"The layer {layer_scope} changes '{name}', which is not its own. That cannot "
                "go with Stack.loop, Stack.recompute, a pipeline or a 'stored.' layout."
            )
    return y, report


def _apply_as_subgraph(
    layer: Layer, x: mtf.Tensor, keep_products: bool
) -> tuple[mtf.Tensor, Report]:
    """Applies a layer with activation checkpointing: the backward pass computes it again.

    The layer is traced as a subgraph, a run of operations that is called like a function. With
    `keep_products`, the results of matrix products are saved, and only the rest is recomputed.
    Returns the output, and the layer's report of losses, metrics and updates.
    """
    report = Report()

    def flat_outputs(x: mtf.Tensor) -> Tensors:
        nonlocal report
        y, report = _apply_and_report_assignments(layer, x)
        return [y, *report.tensors]

    body = Subgraph.trace(flat_outputs, x)
    # Waiting for `x` keeps the compiler from gathering every layer's weights at the start.
    after = x if x.graph.placement.stores_finer else None
    y, *reported = Call(body, [x], keep_products, after).outputs
    return y, report.holding(reported)


def apply_one_by_one(
    x: mtf.Tensor, layers: Mapping[int, Layer], recompute: bool
) -> tuple[mtf.Tensor, Report]:
    """Applies `layers` in order with no graph loop, each in the scope `block_NUMBER` of its key.

    A layer is recomputed in the backward pass if `recompute` is set. If weights are stored split
    and gathered for use (`stores_finer`), all but its matrix products are recomputed anyway, so the
    gathered weights can be freed. Returns the output and the merged reports.
    """
    as_subgraphs = (recompute or x.graph.placement.stores_finer) and not is_recording()
    report = Report()
    for number, layer in layers.items():
        with scope(f"block_{number}"):
            if as_subgraphs:
                x, layer_report = _apply_as_subgraph(layer, x, keep_products=not recompute)
            else:
                x, layer_report = layer(x)
        report |= layer_report
    return x, report


def _unstack_by_layer(stacks: Mapping[str, mtf.Tensor]) -> dict[str, mtf.Tensor]:
    """Splits the losses or metrics of a loop over layers into one entry for each layer.

    Each of `stacks` is [iterations, ...]. A name that spans layers, such as `block_0..47..1/x`,
    becomes `block_0/x`, `block_1/x` and so on.
    """
    entries: dict[str, mtf.Tensor] = {}
    for name, stack in stacks.items():
        if stacking.is_stack(name):
            entries.update(zip(stacking.members(name), stages.unstacked(stack), strict=True))
        else:  # As when layers report under one name outside a loop, the last one's stands.
            entries[name] = ops.last(stack, stack.shape[0])
    return entries


def by_layer(stacks: Report) -> Report:
    """A report whose tensors are [layers, ...], with a loss and a metric for each layer."""
    # Updates stay stacked, as the variables that they are for do.
    return Report(
        _unstack_by_layer(stacks.losses), _unstack_by_layer(stacks.metrics), stacks.updates
    )


def apply_cycle(x: mtf.Tensor, layers: Mapping[str, Layer]) -> tuple[mtf.Tensor, Report]:
    """Applies `layers` in a loop's body. The key of each spans the layers that it stands for."""
    report = Report()
    for span, layer in layers.items():
        with scope(f"block_{span}"):
            x, layer_report = _apply_and_report_assignments(layer, x)
        report |= layer_report
    return x, report


def _apply_in_loop(
    x: mtf.Tensor, cycle: Sequence[Layer], numbers: range, keep_products: bool
) -> tuple[mtf.Tensor, Report]:
    """Applies the layers with these `numbers` in a graph loop, whose body is compiled once.

    Each iteration runs the layers of `cycle` once, with that iteration's weights. The backward pass
    recomputes the body, apart from its matrix products if `keep_products`. Returns the output, and
    a report with each layer's losses and metrics.
    """
    report = Report()

    def one_cycle(iteration: Iteration, carried: Tensors) -> LoopValues:
        """Applies each layer of `cycle` once, under a scope that names all those it stands for."""
        nonlocal report
        (y,) = carried
        spans = [stacking.span(numbers[offset :: len(cycle)]) for offset in range(len(cycle))]
        with y.graph.looping(iteration):
            y, report = apply_cycle(y, dict(zip(spans, cycle, strict=True)))
        return LoopValues([y], stacked=report.tensors)

    iterations = mtf.Dimension(stacking.LAYERS, len(numbers) // len(cycle))
    results = repeat(x.mesh, iterations, one_cycle, [x], keep_products)
    (y,) = results.carried
    return y, by_layer(report.holding(results.stacked))


def _should_loop(graph: mtf.Graph, cycles: int, requested: bool | None) -> bool:
    """Whether to build `cycles` repeats of a pattern of layers as a graph loop, not unrolled.

    `requested` is `Stack.loop`. Where that is None, a deep stack loops under `automatic_loops`.
    Under `sketching` it loops whatever the setting. No stack loops inside another loop over layers,
    or while attention weights are being recorded.
    """
    is_in_a_loop = graph.layer is not None
    if cycles < 2 or is_in_a_loop or is_recording():
        return False
    if requested is None and _may_loop.get() and cycles >= _LEAST_CYCLES_TO_LOOP:
        return True
    return requested or (_sketching.get() and cycles >= _LEAST_CYCLES_TO_SKETCH)


def apply_layers(
    x: mtf.Tensor, cycle: Sequence[Layer], numbers: range, *, recompute: bool, loop: bool | None
) -> tuple[mtf.Tensor, Report]:
    """Applies the layers of `cycle` over and over, in the scopes `block_NUMBER` for `numbers`.

    With `loop`, whole cycles run in a graph loop, which is compiled once. With `recompute`, the
    backward pass computes each layer again. Without it, looped layers and those whose weights are
    stored split still recompute all but their matrix products. Returns the output, and a report of
    the layers' losses, metrics and variable updates.
    """
    report = Report()
    cycles = len(numbers) // len(cycle)
    if _should_loop(x.graph, cycles, loop):
        in_loop = cycles * len(cycle)
        x, report = _apply_in_loop(x, cycle, numbers[:in_loop], keep_products=not recompute)
        numbers = numbers[in_loop:]

    remaining = {number: cycle[step % len(cycle)] for step, number in enumerate(numbers)}
    x, remaining_report = apply_one_by_one(x, remaining, recompute)
    return x, report | remaining_report
