import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from mtf_lib.compat.tensorflow import tf
from tests.commands import losses, mtf
from tests.exchange.runs import run_logits, succeed

T5 = [
    "Unitransformer.positional_embedding = False",
    "SelfAttention.relative_attention_type = 'bias_shared'",
]
MODELS = {
    "t5 1.0": ["bitransformer", *T5, "utils.get_variable_dtype.master_dtype = 'float32'"],
    "t5 1.1": [
        "bitransformer",
        *T5,
        "DenseReluDense.activation = ['gelu', 'linear']",
        "Unitransformer.shared_embedding_and_softmax_weights = False",
    ],
    "transformer": [
        "bitransformer",
        "Bitransformer.shared_embedding = False",
        "encoder/SelfAttention.num_memory_heads = 2",
        "decoder/SelfAttention.shared_kv = True",
        "SelfAttention.attention_kwargs = {'extra_logit': 0.0}",
        "LayerStack.dropout_rate = 0.1",
        "LayerStack.norm_epsilon = 1e-6",
    ],
    "language model": [
        "lm",
        "SelfAttention.relative_attention_type = 'bias'",
        "SelfAttention.num_memory_heads = 1",
        "DenseReluDense.use_bias = True",
        "make_layer_stack.block_scope = False",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_that_upstream_trained_gives_its_logits(tmp_path, pairs_file, name):
    if "UPSTREAM_PYTHON" not in os.environ:
        pytest.skip("UPSTREAM_PYTHON must name a Python with benchmarks/requirements-upstream.txt")
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    script = Path(__file__).with_name("train_upstream.py")
    subprocess.run([os.environ["UPSTREAM_PYTHON"], "-I", script, theirs, *MODELS[name]], check=True)

    result = succeed("import", f"--from={theirs}", f"--model_dir={ours}", "--vocab=bytes")
    assert "train_steps" in result.err
    saved = np.load(theirs / "logits.npz")
    source = None if MODELS[name][0] == "lm" else saved["source"]
    found = run_logits(ours, saved["inputs"], source, "batch:2,model:2")
    print(name, np.abs(found - saved["logits"]).max())
    np.testing.assert_allclose(found, saved["logits"], atol=1e-4)

    more = [f"--data={pairs_file}", "--gin_param=sequence_length=24", "--steps=1"]
    succeed("train", f"--model_dir={ours}", *more, "--mesh=batch:1")
    assert len(losses(ours)) == 1


CONFIG = """
import mesh_tensorflow.transformer.transformer_layers
d_model = 4
run.model_type = 'lm'
run.train_steps = 100
Unitransformer.d_model = %d_model
Unitransformer.positional_embedding = False
Unitransformer.shared_embedding_and_softmax_weights = True
make_layer_stack.layers = [@mesh_tensorflow.transformer.transformer_layers.DenseReluDense]
make_layer_stack.num_layers = 1
DenseReluDense.hidden_size = 8
"""
SHAPES = {
    "transformer/embedding": (384, 4),
    "transformer/block_000/layer_000/rms_norm/scale": (4,),
    "transformer/block_000/layer_000/DenseReluDense/wi/kernel": (4, 8),
    "transformer/block_000/layer_000/DenseReluDense/wi/kernel_slot_v": (4, 8),
    "transformer/block_000/layer_000/DenseReluDense/wo/kernel": (8, 4),
    "transformer/rms_norm/scale": (4,),
}


@pytest.mark.parametrize(
    ("binding", "variable", "status", "message"),
    [
        ("", None, 0, "run: train_steps"),
        ("DenseReluDense.new_trick = 3", None, 2, "DenseReluDense.new_trick = 3"),
        ("make_layer_stack.layers = [@moe.MoE1D]", None, 2, "@MoE1D"),
        ("run.model_type = 'aligned'", None, 2, "run.model_type = 'aligned'"),
        ("d_model = = 2", None, 2, "line 12"),
        ("", "transformer/adapter", 2, "no place for transformer/adapter"),
    ],
)
def test_nothing_is_skipped_unnamed(tmp_path, binding, variable, status, message):
    shapes = SHAPES | ({variable: (2,)} if variable else {})
    tf.raw_ops.SaveV2(
        prefix=f"{tmp_path}/model.ckpt-100",
        tensor_names=list(shapes),
        shape_and_slices=[""] * len(shapes),
        tensors=list(map(tf.ones, shapes.values())),
    )
    (tmp_path / "operative_config.gin").write_text(CONFIG + binding)
    result = mtf("import", f"--from={tmp_path}", f"--model_dir={tmp_path}/run", "--vocab=bytes")
    assert (result.status, message in result.err) == (status, True), result.err
