"""What would give a wrong result in silence is refused or named."""

import logging
import shutil
import subprocess
import sys

import numpy as np
import pytest

import mtf_lib
from mtf_lib import mtf, parts
from mtf_lib.compat.tensorflow import tf
from mtf_lib.core.layout import Placement
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import GenerationShape, TokenRules
from mtf_lib.decoding.steps import decoding_step
from mtf_lib.jobs.training.step import training_step
from mtf_lib.system.progress import log
from tests import commands
from tests.meshes import normal, tiny_model

X = {"x": ("batch length d_model", normal(2, 4, 6))}


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    monkeypatch.setattr(
        log, "handle", lambda x: x.levelno > logging.INFO and lines.append(x.getMessage())
    )
    return lines


@pytest.mark.parametrize("name", ["_group", "_queue", "_places", "_tokens", "_layers", "stored._x"])
def test_a_private_dimension_is_refused(name):
    with pytest.raises(mtf_lib.UserError, match="private"):
        Placement.parse("x:2", f"{name}:x")


def test_a_private_dimension_is_never_suggested():
    with pytest.raises(mtf_lib.UserError, match="'group'") as error:
        Placement.parse("x:2", "group:x").check_names(["_group"])
    assert "_group" not in str(error.value)


def test_a_saved_layout_loses_its_private_rule(tmp_path, trained_run):
    run = shutil.copytree(trained_run, tmp_path / "run")
    title, _, bindings = (run / "config.gin").read_text().split("\n", 2)
    (run / "config.gin").write_text(f"{title}\n{bindings}Run.layout = 'batch:batch,_group:x'\n")
    result = commands.mtf("inspect", f"--model_dir={run}")
    assert result.status == 0 and "splits a private dimension" in result.err


def looping(finish):
    def sublayer(x, context, state=()):
        scaled = x * mtf_lib.weight(x.mesh, "scale", [x.shape[-1]], mtf_lib.Normal(1))
        start = [mtf.constant(x.mesh, 0, dtype=tf.int32), mtf.zeros_like(x)]
        _, total = mtf.while_loop(
            lambda turn, _: mtf.less(turn, 3), lambda turn, y: [turn + 1, y + scaled], start
        )
        return mtf_lib.Output(finish(total) * x)

    return sublayer


@pytest.mark.parametrize("ways", [{}, {"recompute": True}, {"loop": True}])
def test_a_gradient_that_a_while_loop_would_drop_is_an_error(ways):
    stack = parts.Stack(parts.Block([("own", looping(mtf.tanh))]), 2, **ways)
    with pytest.raises(mtf_lib.UserError, match=r"No gradient passes through mtf\.while_loop"):
        training_step(tiny_model(decoder=stack), parts.Update(), Placement(), 2, 8)


def test_check_splits_names_that_loop_and_a_weight_with_no_gradient(warnings):
    with pytest.raises(mtf_lib.UserError, match=r"while_loop.*scale"):
        mtf_lib.check_splits(looping(mtf.tanh), X, "a:2", "d_model:a")
    mtf_lib.check_splits(looping(mtf.stop_gradient), X, "a:2", "d_model:a")
    assert "No gradient reaches scale" in warnings[0]


def test_training_names_a_weight_with_no_gradient_unless_it_is_frozen(tmp_path, warnings):
    model = tiny_model(vocab_size=258, feed_forward=looping(mtf.stop_gradient), layers=1)
    with mtf_lib.Trainer(model, tmp_path, update=parts.Update(frozen="embedding")) as trainer:
        trainer.train({"text": ["abc"]}, steps=0)
    (warning,) = [line for line in warnings if "gradient" in line]
    assert "No gradient reaches decoder/block_0/feed_forward/scale," in warning


@pytest.mark.parametrize("test", [bool, lambda x: not x, lambda x: x and 1, lambda x: any([x])])
def test_python_cannot_test_a_boolean_tensor(test):
    with pytest.raises(TypeError, match=r"mtf\.where"):
        mtf_lib.run(lambda x: x if test(mtf.less(x, 0)) else -x, X, "")


def test_upstream_may_still_ask_whether_it_was_given_one():
    scope = {"__name__": "mesh_tensorflow.layers"}
    exec("def masked(x, mask): return x * 2 if mask else x", scope)
    found = mtf_lib.run(lambda x: scope["masked"](x, mtf.less(x, 0)), X, "")
    np.testing.assert_allclose(found, X["x"][1] * 2)


def test_check_splits_sees_a_wrong_gradient_however_small():
    def faint(x):
        # The gradient wrongly takes each device's slice for the whole dimension.
        def gradient(_, dy):
            return [mtf.cwise(lambda part: part / part.shape[-1], [dy])]

        return mtf.cwise(tf.identity, [x], grad_function=gradient) * 1e-9

    with pytest.raises(AssertionError, match="'d/x' differs"):
        mtf_lib.check_splits(faint, X, "a:2", "d_model:a")


def test_check_splits_passes_a_gradient_that_is_only_rounding():
    """A key's bias moves all of a query's logits alike, so its gradient is 0 in theory."""
    layer = parts.SelfAttention(2, 4, use_bias=True)
    found = mtf_lib.check_splits(layer, X, "a:2", "d_model:a")
    assert 0 < abs(found["d/key_bias"]).max() < 1e-5 * abs(found["d/query_bias"]).max()


@pytest.mark.slow
def test_a_predictor_leaves_the_programs_gin_alone(trained_run):
    """In a process of its own, since the program's `Data` has a name that we use too."""
    program = f"""
import gin, mtf_lib
@gin.configurable
def Data(size=0): return size
gin.parse_config("width = 7\\nData.size = %width")
gin.finalize()
before = gin.config_str()
with gin.config_scope("mine"):
    predict = mtf_lib.Predictor({str(trained_run)!r}, input_length=4, max_new_tokens=2)
    predict("longer than four")
assert (Data(), gin.config_str(), gin.config_is_locked()) == (7, before, True)
assert gin.query_parameter("Data.size")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_optimizer_without_its_method_is_told_so():
    class Mine:
        def update(self, weight): ...

    with pytest.raises(mtf_lib.UserError, match=r"method change\(weight, .*Mine") as error:
        parts.Update(Mine())
    assert "gin" not in str(error.value)


@pytest.mark.parametrize(
    ("sublayer", "message"),
    [
        (lambda x, *_: mtf_lib.Output(mtf.cumsum(x, x.shape.get_dim_by_name("length"))), "`state`"),
        (lambda x, context, state: mtf_lib.Output(x, (x,)), "must keep its shapes"),
    ],
)
def test_a_sublayer_that_cannot_decode_is_named(sublayer, message):
    model = tiny_model(feed_forward=sublayer, layers=1)
    shape, rules = GenerationShape(1, 4, 2), TokenRules(50, 0, (1,), ())
    with pytest.raises(mtf_lib.UserError, match=f"'feed_forward' cannot decode.*{message}"):
        decoding_step(model, Placement(), shape, Sampling(), rules)
