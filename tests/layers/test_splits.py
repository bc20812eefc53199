"""Every layer, split against unsplit, in values and gradients."""

from dataclasses import replace

import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.layout import DEFAULT_LAYOUT
from mtf_lib.layers.attention.compressed import CompressedAttention
from mtf_lib.layers.attention.full import CrossAttention, SelfAttention
from mtf_lib.layers.attention.local import LocalAttention
from mtf_lib.layers.attention.relative import RelativePositions
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.context import EncoderOutput, Output
from mtf_lib.layers.embedding import Embedding
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.norms import LayerNorm, RMSNorm
from mtf_lib.layers.stack import Block, Stack
from tests.meshes import ROWS, check_splits, compute, normal, on_rows

INPUTS = {"x": ("batch length d_model", normal(4, 8, 16)), **ROWS}
THREE_AXES = ("batch:2,model:2,width:2", f"{DEFAULT_LAYOUT},d_model:width")
STACK = Stack(Block([("a", SelfAttention(2, 4)), ("b", FeedForward(8))], dropout_rate=0.2), 1)


def cross_attention(x, context):
    encoded = EncoderOutput(mtf.square(x), context.memory.segment)
    return CrossAttention(4, 4, dropout_rate=0.2)(x, replace(context, encoded=encoded))


LAYERS = {
    "multi-head": SelfAttention(4, 4, dropout_rate=0.2),
    "multi-query": SelfAttention(4, 4, num_kv_heads=1, scale_logits=True),
    "grouped rotary": SelfAttention(6, 4, num_kv_heads=2, rotary=Rotary(100)),
    "relative": SelfAttention(4, 4, relative=RelativePositions(4, 6), shared_kv=True),
    "local": LocalAttention(4, 4, radius=2, extra_logit=True, dropout_rate=0.2),
    "compressed": CompressedAttention(4, 4, factor=3, dropout_rate=0.2),
    "cross": cross_attention,
    "relu": FeedForward(32, dropout_rate=0.2),
    "gated gelu": FeedForward(32, activation="gelu_exact", gated=True, use_bias=True),
    "rms norm": lambda x, context: Output(RMSNorm()(x)),
    "layer norm": lambda x, context: Output(LayerNorm()(x)),
    "stack": lambda x, context: Output(STACK(x, context).value),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_split_layer_equals_the_whole(name):
    whole = check_splits(on_rows(LAYERS[name]), INPUTS, THREE_AXES)
    assert all(np.abs(x).max() > 0 for key, x in whole.items() if key.startswith("d/"))


@pytest.mark.parametrize("causal", [True, False])
def test_local_attention_with_the_length_split(causal):
    layer = LocalAttention(2, 4, radius=2, relative=RelativePositions(4, 6), dropout_rate=0.2)
    fn = on_rows(lambda x, context: layer(x, replace(context, causal=causal)))
    check_splits(fn, INPUTS, ("batch:2,time:4", "batch:batch,length:time"))


def test_weights_may_be_stored_finer_than_they_are_used():
    layout = f"{DEFAULT_LAYOUT},stored.d_model:batch"
    check_splits(on_rows(LAYERS["relu"]), INPUTS, ("batch:2,model:2", layout))


def test_embedding_on_a_split_vocabulary():
    table = Embedding("table", mtf.Dimension("vocab", 12), mtf.Dimension("d_model", 4), 1.0)
    ids = np.arange(32).reshape(4, 8) * 5 % 12

    def fn(ids):
        return {
            "rows": table.look_up(ids),
            "y": table.table(ids.mesh).apply(table.look_up(ids)),
        }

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
