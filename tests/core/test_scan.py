import re

import numpy as np
import pytest

from mtf_lib import Normal, Output, UserError, scan, weight
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import Placement
from mtf_lib.core.work import work_of
from tests.gradients import assert_close, expected_with_slopes, with_slopes
from tests.meshes import build, check_splits, compute, normal, on_rows

UNITS = mtf.Dimension("units", 2)
# Packed with padding on the right, padded on the left, with a gap, and empty.
SEGMENT = np.array([[1, 1, 2, 2, 3, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 2, 0, 0], [0] * 6])
X = normal(4, 6, 2)
ROWS = {"x": ("batch length units", X)}


def cell_formula(x, first, gate, w, segment, reverse):
    y, last = np.zeros_like(x), np.zeros_like(x[:, 0])
    for row in range(len(x)):
        h, example = first, 0
        for t in range(x.shape[1])[:: -1 if reverse else 1]:
            if segment[row, t] not in (0, example):
                h, example = first, segment[row, t]
            y[row, t] = np.tanh(h @ w + x[row, t] * gate)
            if segment[row, t]:
                h = y[row, t]
        last[row] = h
    return {"y": y, "last": last}


@pytest.mark.parametrize(("packed", "reverse"), [(True, False), (True, True), (False, True)])
def test_values_and_gradients_follow_the_formula(packed, reverse):
    def fn(x, first, gate, segment):
        def step(h, x):
            before = mtf.rename_dimension(h, "units", "before")
            w = weight(h.mesh, "w", [before.shape[-1], UNITS], Normal(1))
            h = mtf.tanh(mtf.einsum([before, w], h.shape) + x * gate)
            return h, h

        segment = segment if packed else None
        last, y = scan(step, first, x, "length", segment=segment, reverse=reverse)
        return with_slopes({"y": y, "last": last}, x=x, first=first, gate=gate)

    arrays = {"first": normal(2, seed=1), "gate": normal(2, seed=2)}
    inputs = ROWS | {name: ("units", x) for name, x in arrays.items()}
    inputs["segment"] = "batch length", SEGMENT
    found = compute(fn, inputs, "a:2,b:2,c:2", "batch:a,length:b,units:c")
    segment = SEGMENT if packed else np.ones_like(SEGMENT)
    expected = expected_with_slopes(
        lambda **given: cell_formula(**given, segment=segment, reverse=reverse),
        x=X,
        w=found["w"],
        **arrays,
    )
    assert_close(found, expected)


def test_nests_orders_of_dimensions_and_scans_within_scans():
    def fn(x, first):
        def step(state, entries):
            _, running = scan(lambda s, v: (s + v, s + v), mtf.zeros(x.mesh, []), entries[0], UNITS)
            new = {"total": running + state["total"], "count": state["count"] + 1, "none": None}
            return new, [new["total"], {"even": mtf.equal(state["count"] % 2, 0)}]

        state = {"total": first, "count": mtf.constant(x.mesh, 0, dtype=tf.int32), "none": None}
        last, (total, flags) = scan(step, state, (x,), x.shape[0])
        assert last["none"] is None
        assert total.shape.dimension_names[0] == "length"
        assert last["total"].shape == first.shape
        results = {"total": mtf.transpose(total, x.shape), "last": last["total"]}
        return with_slopes(results, x=x, first=first) | {"count": last["count"]} | flags

    def formula(x, first):
        total = x.cumsum(2).cumsum(0) + first.T
        return {"total": total, "last": total[-1].T}

    x, first = normal(3, 4, 2), normal(2, 4, seed=1)
    inputs = {"x": ("length batch units", x), "first": ("units batch", first)}
    found = compute(fn, inputs, "a:2,b:2", "batch:a,units:b")
    assert_close(found, expected_with_slopes(formula, x=x, first=first))
    assert found["count"].tolist() == [3] * 4
    assert found["even"].tolist() == [[True] * 4, [False] * 4, [True] * 4]


def test_with_no_inputs_or_no_state():
    def fn(x):
        _, powers = scan(lambda s, _: (s * 2, s), x, None, mtf.Dimension("time", 3))
        _, stopped = scan(lambda _, v: (None, mtf.stop_gradient(v)), None, x, UNITS)
        return with_slopes({"powers": powers, "stopped": stopped}, x=x)

    x = normal(4, 2)
    found = compute(fn, {"x": ("batch units", x)})
    expected = expected_with_slopes(lambda x: {"powers": x[:, None] * [[1], [2], [4]]}, x=x)
    assert_close(found, expected | {"stopped": x})


def test_draws_differ_from_step_to_step_and_the_gradient_sees_the_same():
    def layer(x, context):
        def step(state, v):
            noise = mtf.random_uniform(v.mesh, v.shape)
            return state, [context.dropout(v, 0.5), mtf.dropout(v, True, rate=0.5), v * noise]

        _, draws = scan(step, (), x, "length")
        return mtf.stack(draws, "draws")

    def fn(x, segment, position):
        y = on_rows(lambda x, context: Output(layer(x, context)))(x, segment, position)
        return {"y": y, "slope": mtf.gradients([mtf.reduce_sum(y)], [x])[0]}

    rows = "batch length", np.ones((2, 4), int)
    inputs = {"x": ("batch length units", np.ones((2, 4, 32))), "segment": rows, "position": rows}
    split = "a:2,b:2,c:2", "batch:a,length:b,units:c"
    found = check_splits(fn, inputs, split, gradients=False)
    assert len(np.unique(found["y"].reshape(-1, 32), axis=0)) == 3 * 2 * 4
    np.testing.assert_allclose(found["slope"], found["y"].sum(0), rtol=1e-6)


def test_gradients_of_narrow_floats_are_added_up_in_float32():
    """In bfloat16, 256 + 1 is 256."""

    def fn(x):
        narrow = mtf.cast(x, tf.bfloat16)

        def step(*_):
            return None, narrow + weight(x.mesh, "w", [], Normal(1), tf.bfloat16)

        _, y = scan(step, None, mtf.zeros(x.mesh, [("time", 512)]), "time")
        sources = [x, x.graph.trainable_variables[0].value]
        return x * mtf.stack(mtf.gradients([mtf.reduce_sum(y)], sources), "sources")

    assert compute(fn, {"x": ("", 1.0)})["y"].tolist() == [512, 512]


def test_the_planner_counts_every_step():
    def fn(x):
        def step(h, v):
            w = weight(v.mesh, "w", [UNITS, mtf.Dimension("out", 8)], Normal(1))
            return h, mtf.einsum([v, w], reduced_dims=[UNITS])

        return scan(step, None, x, "length")[1]

    assert work_of(build(fn, ROWS, Placement.parse("batch:2"))).model_flops == 2 * X.size * 8


def assigning(h, x):
    mtf.assign(mtf.get_variable(h.mesh, "seen", h.shape, trainable=False), h)
    return h, x


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dim": "time"}, "has no dimension 'time'"),
        ({"dim": 1}, "must be an mtf.Dimension or its name, not 1"),
        ({"dim": mtf.Dimension("length", 5)}, "'length' should have the size 5"),
        ({"inputs": None}, "needs the size of 'length'"),
        ({"state": 0.0}, "first state of scan must be an mtf tensor"),
        ({"segment": SEGMENT}, "must be a tensor of integers"),
        ({"reverse": "yes"}, "must be True or False"),
        ({"step": lambda h: h}, "must take (state, x)"),
        ({"step": lambda h, x: h}, "must return a pair (state, y)"),
        ({"step": lambda h, x: ((h, h), x)}, "same structure, not (tensor, tensor)"),
        ({"step": lambda h, x: (h + x, x)}, "returned Shape[batch=4, units=2] in float32"),
        ({"step": lambda h, x: (mtf.to_int32(h), x)}, "returned Shape[batch=4] in int32"),
        ({"step": lambda h, x: (h, mtf.rename_dimension(x, "units", "length"))}, "Rename it"),
        ({"step": assigning}, "assigns to 'seen'"),
    ],
)
def test_a_mistake_is_named(changes, message):
    def fn(x):
        usual = {"step": lambda h, x: (h, x), "state": mtf.zeros(x.mesh, []), "dim": "length"}
        return scan(**usual | {"inputs": x} | changes)[1]

    with pytest.raises(UserError, match=re.escape(message)):
        build(fn, ROWS, Placement())
