"""Trains with unmodified mesh-tensorflow's own loop, and saves logits beside the checkpoint.

Arguments: a folder, `bitransformer` or `lm`, and gin bindings.
"""

import os
import sys

import gin
import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import utils, vocabulary

LENGTH, VOCAB = 24, 258
SETTINGS = f"""
num_layers = 2
d_model = 16
d_ff = 32
num_heads = 4
d_kv = 8
utils.run.sequence_length = {{"inputs": {LENGTH}, "targets": {LENGTH}}}
utils.run.batch_size = ("sequences_per_batch", 4)
utils.run.train_steps = 30
utils.run.mesh_shape = []
utils.run.learning_rate_schedule = 0.05
utils.get_variable_dtype.activation_dtype = "float32"
"""


class Ids(vocabulary.Vocabulary):
    def __init__(self):
        pass

    vocab_size = VOCAB


def random_ids(seed, rows):
    return np.random.default_rng(seed).integers(2, VOCAB, (rows, LENGTH), np.int32)


def train(folder, kind):
    def copying(**_):
        names = ["targets"] if kind == "lm" else ["inputs", "targets"]
        return tf.data.Dataset.from_tensor_slices(dict.fromkeys(names, random_ids(0, 8)))

    utils.run(None, None, None, None, folder, vocabulary=Ids(), train_dataset_fn=copying)


def save_logits(folder, kind):
    source, targets = random_ids(1, 2), random_ids(2, 2)
    inputs = np.pad(targets[:, :-1], [(0, 0), (1, 0)])
    mesh = mtf.Mesh(mtf.Graph(), "my_mesh")
    given, wanted = (
        mtf.import_tf_tensor(mesh, x, mtf.convert_to_shape(f"batch:2,length:{LENGTH}"))
        for x in (inputs if kind == "lm" else source, targets)
    )
    model = utils.build_model(kind, VOCAB, VOCAB, [], [])
    logits, _ = model.call_simple(
        given, wanted, False, mode="eval", variable_dtype=utils.get_variable_dtype()
    )
    mesh_impl = mtf.placement_mesh_impl.PlacementMeshImpl([], [], [""])
    lowering = mtf.Lowering(mesh.graph, {mesh: mesh_impl})
    with tf.Session() as session:
        tf.train.Saver().restore(session, tf.train.latest_checkpoint(folder))
        session.run(lowering.copy_masters_to_slices())
        found = session.run(lowering.export_to_tf_tensor(logits))
    np.savez(f"{folder}/logits.npz", source=source, inputs=inputs, logits=found)


if __name__ == "__main__":
    folder, kind, *bindings = sys.argv[1:]
    tf.disable_v2_behavior()
    gin.parse_config_file(os.path.join(os.path.dirname(utils.__file__), "gin", "defaults.gin"))
    gin.parse_config([SETTINGS, f"utils.run.model_type = {kind!r}", *bindings])
    train(folder, kind)
    with tf.Graph().as_default():
        save_logits(folder, kind)
