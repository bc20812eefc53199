import numpy as np

from mtf_lib.api.runtime import step_inputs
from mtf_lib.compat.tensorflow import mtf
from tests.meshes import build, compute, make_runner, normal

X = normal(8, 8)
PLACEMENT = ("x:2,y:2,z:2", "a:y+x,b:z,c:y+x")


def collectives(x, counts):
    """A computation that needs every kind of collective when `x` is split."""
    a, b = x.shape
    moved = mtf.reshape(mtf.anonymize(x), [a, mtf.Dimension("whole", 8)])
    return {
        "sum": mtf.reduce_sum(x, reduced_dim=a),
        "max": mtf.reduce_max(x, reduced_dim=a),
        "count": mtf.reduce_sum(counts),
        "exchanged": mtf.reshape(moved, mtf.convert_to_shape("whole:8,c:8")),
        "scattered": mtf.reshape(mtf.reduce_sum(moved, reduced_dim=a), [mtf.Dimension("c", 8)]),
        "shifted": mtf.shift(x, 3, a, wrap=False),
        "rolled": mtf.shift(x, -1, b, wrap=True),
    }


INPUTS = {"x": ("a b", X), "counts": ("a", np.arange(8) + 2**25 + 1)}


def test_each_collective_gives_what_numpy_does():
    actual = compute(collectives, INPUTS, *PLACEMENT)
    for name in "sum", "scattered":
        np.testing.assert_allclose(actual[name], X.sum(0), atol=1e-6)
    assert actual["count"] == INPUTS["counts"][1].sum()
    np.testing.assert_array_equal(actual["max"], X.max(0))
    np.testing.assert_array_equal(actual["exchanged"], X)
    np.testing.assert_array_equal(actual["shifted"], np.pad(X[:-3], [(3, 0), (0, 0)]))
    np.testing.assert_array_equal(actual["rolled"], np.roll(X, -1, 1))


def test_a_call_sees_the_weights_that_were_restored_since_the_last():
    runner = make_runner()
    step = build(
        lambda x: x + mtf.get_variable(x.mesh, "w", []), {"x": ("", 0.0)}, runner.placement
    )
    for value in np.float32([1, 2]):
        runner.restore(list(step.variables.values()), lambda *_, value=value: np.asarray(value))
        assert list(runner.call(step, step_inputs({"x": ("", np.float32(0))})).values()) == [value]
    runner.close()
