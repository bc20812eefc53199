"""What a user's sublayer may do, and how its mistakes are reported."""

import numpy as np
import pytest

import mtf_lib
from mtf_lib import Output, UserError, mtf
from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.core.layout import Placement
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.layers.context import Report
from mtf_lib.layers.stack import Block, Stack
from tests.meshes import assert_same, normal, tiny_model


def step_with(sublayer, microbatches=1, **ways):
    model = tiny_model(decoder=Stack(Block([("own", sublayer)]), 2, **ways))
    return training_step(model, Update(microbatches=microbatches), Placement(), 4, 8)


def counting(x, context, state=(), scope="counter"):
    with tf1.variable_scope(scope):
        count = mtf.get_variable(x.mesh, "count", [], tf.int32, trainable=False)
    mtf.assign_add(count, mtf.ones_like(count))
    return Output(x)


def counting_together(x, context, state=()):
    return counting(x, context, scope=x.graph.captured_variable_scope)


@pytest.mark.parametrize(
    ("sublayer", "settings", "message"),
    [
        (lambda x, context: Output(x), {}, r"'own' must take \(x, context, state"),
        (lambda x, *_: x, {}, "'own' must return mtf_lib.Output .* not Tensor"),
        (lambda x, *_: Output(mtf.rename_dimension(x, "d_model", "d")), {}, "'own' must return"),
        (counting, {"microbatches": 2}, "counter/count', which is no float"),
        (counting_together, {"recompute": True}, "changes 'count', which is not its own"),
        (counting_together, {"loop": True}, "changes 'count', which is not its own"),
    ],
)
def test_a_mistake_is_named(sublayer, settings, message):
    with pytest.raises(UserError, match=message):
        step_with(sublayer, **settings)


def test_a_layer_may_count_in_integers():
    assert "decoder/block_1/own/counter/count" in step_with(counting, loop=True).updated


@pytest.mark.slow
def test_upstreams_layers_and_a_reported_loss_are_the_same_in_a_loop():
    def sublayer(x, context, state=()):
        x = mtf.tanh(x)  # Or batch norm would undo the block's scale, and its gradient be noise.
        y, _ = mtf.layers.batch_norm(mtf.dropout(x, True, rate=0.3), True, 0.5, name="norm")
        return Output(y, report=Report({"plain_name": mtf.reduce_mean(mtf.exp(y))}))

    def checked(loop):
        def fn(x, context):
            found = Stack(Block([("own", sublayer)]), 2, loop=loop)(x, context)
            for name, value in found.report.updates.items():
                mtf.assign(x.graph.name_to_variable[name], value)
            return Output(found.value, report=found.report)

        inputs = {"x": ("batch length d_model", normal(2, 4, 6))}
        return mtf_lib.check_splits(fn, inputs, "batch:2")

    assert_same(checked(True), checked(False))


def test_an_assignment_goes_by_names():
    value = normal(4, 2)

    def fn(x):
        mtf.assign(mtf.get_variable(x.mesh, "w", x.shape.dims[::-1]), x)

    with mtf_lib.Runtime("m:2", "stored.b:m") as runtime:
        runtime.run(fn, {"x": (["a", "b"], value)})
        np.testing.assert_array_equal(runtime.variables()["w"], value.T)
