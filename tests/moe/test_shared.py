from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import Placement
from mtf_lib.core.step import building
from mtf_lib.layers.context import Context, Output, Report
from mtf_lib.moe.routers.switch import Switch
from tests.moe.layers import moe


def test_the_shared_sublayer_keeps_its_state_and_its_report():
    def shared(x, context, state=()):
        return Output(x, (*state, x), Report({"own_loss": mtf.reduce_sum(x)}))

    with building(Placement()) as graph:
        x = graph.input("x", mtf.convert_to_shape("batch:2,length:4,d_model:8").dims, tf.float32)
        ones = mtf.ones(graph.mesh, x.shape.dims[:2], tf.int32)
        output = moe(Switch(), shared=shared)(x, Context.of_rows(ones, ones), (ones,))
    assert output.state == (ones, x) and "own_loss" in output.report.losses
