"""Comparing a model on a split mesh with a formula, at weights that are all random."""

import functools
import inspect

import numpy as np
import pytest

from mtf_lib.api.runtime import named_arrays, step_inputs
from mtf_lib.compat.tensorflow import mtf, tf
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


class Draws:
    """In the place of a RandomStream: numbers that a formula can read too, by name and in order."""

    def __init__(self):
        self.mesh = None
        self.drawn = {}

    def on(self, x):
        self.mesh, self.drawn = x.mesh, {}
        return self

    def _tensor(self, name, dims, kind):
        random = np.random.default_rng(sum(map(len, self.drawn.values())))
        values = np.float32(getattr(random, kind)(size=[dim.size for dim in dims]))
        self.drawn.setdefault(name, []).append(np.float64(values))
        return mtf.import_tf_tensor(self.mesh, tf.constant(values), dims)

    def uniform(self, name, dims):
        return self._tensor(name, dims, "uniform")

    def normal(self, name, dims):
        return self._tensor(name, dims, "normal")

    def gumbel(self, name, dims):
        return self._tensor(name, dims, "gumbel")

    def bernoulli(self, name, dims, probability):
        return mtf.less(self.uniform(name, dims), probability)


def shake(runner, variables):
    """Moves every weight, so that no bias is 0 and no scale is 1. Returns them in float64."""
    moved = {
        name: np.asarray(x + 0.1 * normal(*x.shape, seed=n), np.float32)
        for n, (name, x) in enumerate(sorted(held_variables(runner).items()))
    }
    runner.restore(list(variables.values()), lambda name, index: moved[name][index])
    return {name: np.float64(x) for name, x in moved.items()}


def check_against(formula, total, inputs, layout, mesh=MESH):
    """The scalar `total(**inputs)` and its slopes must be those of `formula(weights)`.

    A formula with a gradient of its own also takes `fixed`: the weights before their nudge.
    """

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
    if "fixed" in inspect.signature(formula).parameters:
        formula = functools.partial(formula, fixed=weights)
    assert found["total"] == pytest.approx(formula(weights), rel=1e-4)
    for name, weight in weights.items():
        if not step.variables[name].trainable:
            continue
        nudge = 1e-7 * normal(*weight.shape, seed=1)
        up, down = (formula(weights | {name: weight + h}) for h in (nudge, -nudge))
        terms = found[f"d/{name}"] * nudge
        rounding = 1e-3 * float(np.abs(terms).sum()) + 1e-11
        assert terms.sum() == pytest.approx((up - down) / 2, abs=rounding), name


def at_random_weights(fn, inputs, mesh="", layout=""):
    """What `fn(**inputs)` gives, and those weights."""
    runner = make_runner(mesh, layout)
    step = build(fn, inputs, runner.placement)
    start(runner, step, 0, None)
    weights = shake(runner, step.variables)
    return runner.run(step, step_inputs(named_arrays(inputs))), weights
