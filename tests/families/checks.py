"""Comparing a model on a split mesh with a formula, at weights that are all random."""

import numpy as np
import pytest

from mtf_lib.api.runtime import named_arrays, step_inputs
from mtf_lib.compat.tensorflow import mtf
from tests.meshes import Letters, build, held_variables, make_runner, normal, start

MESH = "batch:2,model:2"


class Alphabet(Letters):
    """With room for Seq2Edits to point to ten tokens."""

    size = 16

    def decode(self, ids):
        return "".join(" .abcdefghijklmn"[i] for i in ids)


class Endless(Alphabet):
    """No output ends before its limit."""

    end_ids = (99,)


def shake(runner, variables):
    """Moves every weight, so that no bias is 0 and no scale is 1. Returns them in float64."""
    moved = {
        name: np.asarray(x + 0.1 * normal(*x.shape, seed=n), np.float32)
        for n, (name, x) in enumerate(sorted(held_variables(runner).items()))
    }
    runner.restore(list(variables.values()), lambda name, index: moved[name][index])
    return {name: np.float64(x) for name, x in moved.items()}


def check_against(formula, total, inputs, layout, mesh=MESH):
    """The scalar `total(**inputs)` and its slopes must be those of `formula(weights)`."""

    def with_slopes(**tensors):
        value = total(**tensors)
        weights = value.graph.trainable_variables
        slopes = mtf.gradients([value], [weight.value for weight in weights])
        return {"total": value} | {f"d/{w.name}": x for w, x in zip(weights, slopes, strict=True)}

    runner = make_runner(mesh, layout)
    step = build(with_slopes, inputs, runner.placement)
    runner.placement.check_names(step.graph.dimension_names)
    start(runner, step, 0, None)
    weights = shake(runner, step.variables)
    found = runner.run(step, step_inputs(named_arrays(inputs)))
    assert found["total"] == pytest.approx(formula(weights), rel=1e-4)
    for name, weight in weights.items():
        nudge = 1e-7 * normal(*weight.shape, seed=1)
        up, down = (formula(weights | {name: weight + h}) for h in (nudge, -nudge))
        terms = found[f"d/{name}"] * nudge
        rounding = 1e-3 * float(np.abs(terms).sum()) + 1e-11
        assert terms.sum() == pytest.approx((up - down) / 2, abs=rounding), name
