"""Describes a TPU of 2 x 2 chips with 2 cores each, so that graphs for it can be built."""

import itertools
from types import SimpleNamespace

from tensorflow.python.tpu import tpu_system_metadata
from tensorflow_estimator.python.estimator.tpu import error_handling

from mtf_lib.compat.tensorflow import tf, tf1

COORDINATES = [[x, y, 0, core] for y, x, core in itertools.product(range(2), repeat=3)]
TOPOLOGY = tf.tpu.experimental.Topology(mesh_shape=[2, 2, 1, 2], device_coordinates=[COORDINATES])


def install(monkeypatch):
    """Makes TensorFlow's query for a TPU find one with eight cores."""
    devices = [SimpleNamespace(name=f"/job:worker/task:0/device:TPU:{n}") for n in range(8)]
    metadata = tf.tpu.experimental.TPUSystemMetadata(8, 1, 8, TOPOLOGY.serialized(), devices)

    def query(*_, **__):
        assert not tf.executing_eagerly(), "The real one would ignore the TPU's address."
        return metadata

    monkeypatch.setattr(tpu_system_metadata, "_query_tpu_system_metadata", query)


def build_graph(estimator, input_fn, mode):
    """The graph and the spec that the Estimator builds for a mode, without opening a session."""
    with tf.Graph().as_default() as graph:
        tf1.train.get_or_create_global_step()
        estimator._rendezvous[mode] = error_handling.ErrorRendezvous(3)
        features = estimator._call_input_fn(input_fn, mode)
        return graph, estimator._call_model_fn(features, None, mode, estimator.config)
