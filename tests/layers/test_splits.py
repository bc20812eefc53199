"""Every layer, split against unsplit, in values and gradients."""

import numpy as np
import pytest

from mtf_lib.core.compat import mtf
from mtf_lib.core.layout import DEFAULT_LAYOUT
from mtf_lib.layers.attention import SelfAttention
from mtf_lib.layers.context import Output
from mtf_lib.layers.embedding import Embedding
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.norms import LayerNorm, RMSNorm
from mtf_lib.layers.rotary import Rotary
from mtf_lib.layers.stack import Block, Stack
from tests.meshes import ROWS, check_splits, compute, normal, on_rows

INPUTS = {"x": ("batch length d_model", normal(4, 8, 16)), **ROWS}
THREE_AXES = ("batch:2,model:2,width:2", f"{DEFAULT_LAYOUT},d_model:width")
STACK = Stack(Block([("a", SelfAttention(2, 4)), ("b", FeedForward(8))], dropout_rate=0.2), 1)
LAYERS = {
    "multi-head": SelfAttention(4, 4, dropout_rate=0.2),
    "multi-query": SelfAttention(4, 4, num_kv_heads=1, scale_logits=True),
    "grouped rotary": SelfAttention(6, 4, num_kv_heads=2, rotary=Rotary(100)),
    "relu": FeedForward(32, dropout_rate=0.2),
    "gated gelu": FeedForward(32, "gelu", gated=True),
    "rms norm": lambda x, context: Output(RMSNorm()(x)),
    "layer norm": lambda x, context: Output(LayerNorm()(x)),
    "stack": lambda x, context: Output(STACK(x, context).value),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_split_layer_equals_the_whole(name):
    whole = check_splits(on_rows(LAYERS[name]), INPUTS, THREE_AXES)
    assert all(np.abs(x).max() > 0 for key, x in whole.items() if key.startswith("d/"))


def test_weights_may_be_stored_finer_than_they_are_used():
    layout = f"{DEFAULT_LAYOUT},stored.d_model:batch"
    check_splits(on_rows(LAYERS["relu"]), INPUTS, ("batch:2,model:2", layout))


def test_embedding_on_a_split_vocabulary():
    table = Embedding("table", mtf.Dimension("vocab", 12), mtf.Dimension("d_model", 4), 1.0)
    ids = np.arange(32).reshape(4, 8) * 5 % 12

    def fn(ids):
        return {"rows": table.look_up(ids), "y": table.logits(table.look_up(ids))}

    whole = check_splits(fn, {"ids": ("batch length", ids)}, THREE_AXES)
    np.testing.assert_array_equal(whole["rows"], whole["table"][ids])


def test_dropout_keeps_the_mean_and_only_in_training():
    def dropout(x, context):
        return Output(context.dropout(x, 0.25))

    inputs = INPUTS | {"x": ("batch length d_model", np.ones((4, 8, 256)))}
    dropped = compute(on_rows(dropout), inputs)["y"]
    np.testing.assert_allclose(np.unique(dropped), [0, 4 / 3], rtol=1e-6)
    assert abs(dropped.mean() - 1) < 0.03
    assert (compute(on_rows(dropout, training=False), inputs)["y"] == 1).all()
