"""Going through many layers: one after the other, recomputed, or in a loop. All give the same."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops, stacking
from mtf_lib.core.repeat import Iteration, LoopValues, repeat
from mtf_lib.core.subgraph import Call, Subgraph, Tensors
from mtf_lib.core.variables import scope, scoped_name
from mtf_lib.layers.attention.recording import is_recording
from mtf_lib.layers.context import Report
from mtf_lib.system.errors import UserError

Layer = Callable[[mtf.Tensor], tuple[mtf.Tensor, Report]]

# Fewer are built about as fast one by one.
_LEAST_TURNS_TO_SKETCH = 4
_sketching = ContextVar("sketching", default=False)


@contextmanager
def sketching() -> Iterator[None]:
    """Deep stacks loop whatever their settings, so that their graphs are quick to build."""
    token = _sketching.set(True)
    try:
        yield
    finally:
        _sketching.reset(token)


def _with_assignments(layer: Layer, x: mtf.Tensor) -> tuple[mtf.Tensor, Report]:
    """An `mtf.assign` cannot reach out of a subgraph, but a report can."""
    first = len(x.graph.operations)
    y, report = layer(x)
    report |= Report(updates=x.graph.take_assignments(first))
    for name in report.updates:
        if not name.startswith(scoped_name("")):
            raise UserError(
                f"The layer {scoped_name('')} changes '{name}', which is not its own. That cannot "
                "go with Stack.loop, Stack.recompute or a 'stored.' layout."
            )
    return y, report


def _recomputed(layer: Layer, x: mtf.Tensor, keep_products: bool) -> tuple[mtf.Tensor, Report]:
    report = Report()

    def flat(x: mtf.Tensor) -> Tensors:
        nonlocal report
        y, report = _with_assignments(layer, x)
        return [y, *report.tensors]

    body = Subgraph.trace(flat, x)
    # Waiting for `x` keeps the compiler from gathering every layer's weights at the start.
    after = x if x.graph.placement.stores_finer else None
    y, *rest = Call(body, [x], keep_products, after).outputs
    return y, report.holding(rest)


def _by_layer(stacks: Mapping[str, mtf.Tensor]) -> dict[str, mtf.Tensor]:
    found: dict[str, mtf.Tensor] = {}
    for name, x in stacks.items():
        if stacking.is_stack(name):
            found |= dict(zip(stacking.members(name), mtf.unstack(x, x.shape[0]), strict=True))
        else:  # As when layers report under one name outside a loop, the last one's stands.
            found[name] = ops.last(x, x.shape[0])
    return found


def _looped(
    x: mtf.Tensor, cycle: Sequence[Layer], turns: int, keep_products: bool
) -> tuple[mtf.Tensor, Report]:
    report = Report()

    def one_cycle(turn: Iteration, carried: Tensors) -> LoopValues:
        nonlocal report
        (y,) = carried
        with y.graph.looping(turn):
            for place, layer in enumerate(cycle):
                with scope(f"block_{stacking.span(range(place, turns * len(cycle), len(cycle)))}"):
                    y, more = _with_assignments(layer, y)
                report |= more
        return LoopValues([y], stacked=report.tensors)

    found = repeat(x.mesh, mtf.Dimension(stacking.LAYERS, turns), one_cycle, [x], keep_products)
    stacks = report.holding(found.stacked)
    (y,) = found.carried
    return y, Report(_by_layer(stacks.losses), _by_layer(stacks.metrics), stacks.updates)


def through_layers(
    x: mtf.Tensor, cycle: Sequence[Layer], count: int, recompute: bool, loop: bool
) -> tuple[mtf.Tensor, Report]:
    """Applies `count` layers, taken from `cycle` in turn, in the scopes `block_0`, `block_1`, ...

    Without `recompute`, a loop keeps the results of its products and computes only what is cheap
    again. So does a layer whose weights are stored split, so that it can let go of them meanwhile.
    """
    turns, done, report = count // len(cycle), 0, Report()
    loop = loop or (_sketching.get() and turns >= _LEAST_TURNS_TO_SKETCH)
    in_subgraphs = (recompute or x.graph.placement.stores_finer) and not is_recording()
    if loop and not is_recording() and turns > 1 and x.graph.layer is None:
        (x, report), done = _looped(x, cycle, turns, not recompute), turns * len(cycle)
    for number in range(done, count):
        layer = cycle[number % len(cycle)]
        with scope(f"block_{number}"):
            if in_subgraphs:
                x, more = _recomputed(layer, x, keep_products=not recompute)
            else:
                x, more = layer(x)
        report |= more
    return x, report
