"""Runs a SavedModel on JSON rows of ids, with TensorFlow alone."""

import json
import sys

import tensorflow as tf

if __name__ == "__main__":
    served = tf.saved_model.load(sys.argv[1])
    ids = tf.ragged.constant(json.loads(sys.argv[2])).to_tensor(-1)
    found = served.signatures["serving_default"](ids=ids)
    assert not [name for name in sys.modules if name.startswith(("mtf_lib", "mesh_tensorflow"))]
    print(json.dumps(tf.RaggedTensor.from_tensor(found["ids"], found["lengths"]).to_list()))
