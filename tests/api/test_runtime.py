import subprocess
import sys

import numpy as np
import pytest

import mtf_lib
from mtf_lib import UserError, mtf
from mtf_lib.compat.tensorflow import tf, tf1
from tests.commands import ROOT
from tests.meshes import normal

X = {"x": ("rows columns", normal(4, 6))}


def test_results_come_back_in_the_shape_that_was_returned():
    def fn(x, scale):
        return x * scale, {"sums": mtf.reduce_sum(x, reduced_dim=x.shape[0]), "nothing": None}

    scaled, rest = mtf_lib.run(fn, X | {"scale": 2.0}, "a:2,b:2", "rows:a,columns:b")
    np.testing.assert_allclose(scaled, X["x"][1] * 2)
    np.testing.assert_allclose(rest["sums"], X["x"][1].sum(0), atol=1e-6)
    assert rest["nothing"] is None


def test_a_program_with_upstreams_optimizer_follows_the_formula():
    def product(x):
        start = tf1.constant_initializer(np.arange(6.0))
        w = mtf.get_variable(x.mesh, "w", [x.shape[1]], initializer=start)
        return mtf.einsum([x, w], [x.shape[0]])

    def train(x):
        loss, variables = mtf.reduce_mean(mtf.square(product(x))), x.graph.trainable_variables
        rate = 0.1 / (1 + tf.cast(tf1.train.get_or_create_global_step(), tf.float32))
        gradients = mtf.gradients([loss], [v.outputs[0] for v in variables])
        return loss, mtf.optimize.SgdOptimizer(rate).apply_grads(gradients, variables)

    x, w = X["x"][1], np.arange(6.0)
    with mtf_lib.Runtime("a:2", "rows:a,stored.columns:a") as runtime:
        for step in range(3):
            assert runtime.run(train, X)[0] == pytest.approx(np.mean((x @ w) ** 2), 1e-5)
            w -= 0.1 / (1 + step) * 2 * x.T @ (x @ w) / 4
            np.testing.assert_allclose(runtime.run(product, X), x @ w, atol=1e-4)
        np.testing.assert_allclose(runtime.variables()["w"], w, atol=1e-5)


def test_each_call_and_each_round_of_a_loop_draws_anew():
    def fn(mesh):
        def body(count, _, last):
            return [count + 1, last, mtf.random_uniform(mesh, "n:8")]

        start = [mtf.constant(mesh, 0.0), *[mtf.zeros(mesh, "n:8")] * 2]
        return mtf.while_loop(lambda count, *_: mtf.less(count, 2), body, start)[1:]

    with mtf_lib.Runtime("") as runtime:
        assert len(np.unique([runtime.run(fn), runtime.run(fn)])) == 32


def test_the_helper_catches_a_layer_that_looks_at_its_slice():
    def centred_on_each_device(x):
        return mtf.cwise(lambda part: part - tf.reduce_mean(part), [x])

    with pytest.raises(AssertionError, match="differs under layout 'rows:a' on mesh 'a:2'"):
        mtf_lib.check_splits(centred_on_each_device, X, "a:2", "rows:a")


def test_the_helper_catches_a_wrong_gradient():
    def wrong(x):
        return mtf.cwise(tf.identity, [x], grad_function=lambda _, dy: [mtf.cwise(tf.cumsum, [dy])])

    with pytest.raises(AssertionError, match="'d/x' differs"):
        mtf_lib.check_splits(wrong, X, "a:2", "rows:a")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mtf_lib.run(mtf.exp, {"x": normal(2, 2)}), "'x' has 2 dimensions"),
        (lambda: mtf_lib.run(mtf.exp, {"x": ("a", [2**40])}), "int32 cannot hold"),
        (lambda: mtf_lib.run(mtf.exp, X, "a:2", "row:a"), "Did you mean 'rows'"),
        (lambda: mtf_lib.run(mtf.exp, X, "a:4", "columns:a"), "'columns' has size 6"),
        (lambda: mtf_lib.run(lambda x, y: x + y, X | {"y": ("rows", [1.0])}), "sizes 4 and 1"),
        (lambda: mtf_lib.run(lambda x: 3, X), "must return tensors"),
        (lambda: mtf_lib.check_splits(lambda x: x, X, "batch:2"), "nothing to check"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


@pytest.mark.slow
def test_a_larger_mesh_may_follow_a_smaller_one(monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    program = """if True:
        import mtf_lib
        for where in (), ("a:4", "n:a"), ():
            print(mtf_lib.run(mtf_lib.mtf.reduce_sum, {"x": ("batch n", [[1, 2, 3, 4]])}, *where))
    """
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT)
    assert printed.split() == ["10"] * 3
