"""Checking that a layout does not change what a layer computes."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mtf_lib.api.comparison import Nudge, assert_same
from mtf_lib.api.runtime import Inputs, OneCall, named_arrays
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops, stacking, stages
from mtf_lib.core.layout import DEFAULT_LAYOUT, Placement
from mtf_lib.layers.context import Context, Output
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, summarize_names


def _context(tensors: dict[str, mtf.Tensor]) -> Context:
    """The `Context` (positions, example boundaries, dropout stream) to call a tested layer with.

    It removes `segment` and `position` from `tensors`. Without those, each row is one example.
    """
    x = next(iter(tensors.values()))
    if x.shape.dimension_names[:2] != ["batch", "length"]:
        raise UserError(f"A sublayer's first input is [batch, length, ...], not {x.shape}.")
    rows = x.shape.dims[:2]
    segment = tensors.pop("segment", None) or mtf.ones(x.mesh, rows, tf.int32)
    position = tensors.pop("position", None) or mtf.broadcast(ops.indices(x.mesh, rows[1]), rows)
    return Context.of_rows(segment, position, x.graph.random)


def _results(fn: Callable[..., Any], tensors: dict[str, mtf.Tensor]) -> dict[str, mtf.Tensor]:
    """Calls a function or a sublayer with the arguments that it takes, and names its results."""
    wanted = inspect.signature(fn).parameters
    if "mesh" not in wanted:
        del tensors["mesh"]
    result = fn(context=_context(tensors), **tensors) if "context" in wanted else fn(**tensors)
    if isinstance(result, Output):
        return {"y": result.value, **result.report.losses}
    if isinstance(result, tuple | list):
        return {f"y{place}": x for place, x in enumerate(result)}
    return dict(result) if isinstance(result, Mapping) else {"y": result}


def with_gradients(fn: Callable[..., Any]) -> Callable[..., dict[str, mtf.Tensor]]:
    """Wraps `fn` so that it also returns "d/NAME", a gradient for each float input and weight.

    What is differentiated is the sum of the results times seeded random numbers, so that gradients
    can be compared between layouts.
    """

    def probed(mesh: mtf.Mesh, **tensors: mtf.Tensor) -> dict[str, mtf.Tensor]:
        """The results of `fn` by name, and as "d/NAME" the gradients of their random projection."""
        graph = mesh.graph
        results = _results(fn, {**tensors, "mesh": mesh})
        terms = [
            mtf.reduce_sum(mtf.to_float(y) * graph.random.normal("projection", y.shape.dims))
            for y in results.values()
            if y.dtype.is_floating
        ]
        sources = {name: x for name, x in tensors.items() if x.dtype.is_floating}
        sources |= {weight.name: weight.value for weight in graph.trainable_variables}
        gradients = mtf.gradients([mtf.add_n(terms)], list(sources.values())) if terms else []
        for name, dx in zip(sources, gradients, strict=False):
            if dx is not None:
                parts = stages.unstacked(dx) if stacking.is_stack(name) else [dx]
                results |= {f"d/{k}": x for k, x in zip(stacking.members(name), parts, strict=True)}
        return results

    return probed


class _Check(OneCall):
    """The devices for one side of a comparison."""

    def results(
        self, fn: Callable[..., Any], inputs: Inputs, nudge: Nudge | None = None
    ) -> dict[str, np.ndarray]:
        """Runs `fn` once, and gives its results and the variables by name, for comparison.

        `nudge` perturbs the inputs and freshly initialized weights, to measure rounding noise.
        """
        arrays = named_arrays(inputs)
        step, _ = self._step(fn, arrays)
        if nudge:
            arrays = {key: (names, nudge(x)) for key, (names, x) in arrays.items()}
            self._calls = self._updates = 0
        if nudge and step.variables:
            variables = list(step.variables.values())
            self._runner.initialize(variables, self._seed)
            first = {name: nudge(x) for name, x in self.variables().items()}
            self._runner.restore(variables, lambda name, index: first[name][index])
        return self.run(fn, arrays) | self.variables()


def check_splits(
    fn: Callable[..., Any],
    inputs: Inputs,
    mesh: str,
    layout: str = DEFAULT_LAYOUT,
    *,
    tolerance: float = 1e-4,
    runner: str | None = None,
) -> dict[str, np.ndarray]:
    """Raises AssertionError if `fn` gives other values or gradients when split than when whole.

    `fn` and `inputs` are those of `mtf_lib.run`. A parameter `context` is given that of training,
    so `fn` may be a sublayer. `tolerance` is relative to each tensor's largest entry.

    Returns what one device gives: the result as "y" or by its own
    names, each variable, and the gradients as "d/NAME".
    """
    placement = Placement.parse(mesh, layout)
    probed = with_gradients(fn)

    def splitting(mesh: mtf.Mesh, **tensors: mtf.Tensor) -> dict[str, mtf.Tensor]:
        """`fn`'s results and gradients. Refuses a layout that would split none of its tensors."""
        results = probed(mesh, **tensors)
        weights = (x for w in mesh.graph.trainable_variables for x in stacking.members(w.name))
        cut_off = [name for name in weights if f"d/{name}" not in results]
        if cut_off:
            log.warning(
                "No gradient reaches %s, so training would not change it.", summarize_names(cut_off)
            )
        if not any(map(placement.axes, mesh.graph.dimension_names)):
            placement.check_names(mesh.graph.dimension_names)
            raise UserError(f"Layout '{layout}' splits nothing here, so there is nothing to check.")
        return results

    with _Check(mesh, layout, runner=runner) as devices:
        split = devices.results(splitting, inputs)
    with _Check("", "", runner=runner) as device:
        whole = device.results(probed, inputs)
        rerun = functools.partial(device.results, probed, inputs)
        assert_same(split, whole, tolerance, f" under layout '{layout}' on mesh '{mesh}'", rerun)
    return whole
