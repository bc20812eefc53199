"""Imports TensorFlow quietly, and repairs what `mesh_tensorflow` needs to run on it.

Every other module takes `tf`, `tf1` and `mtf` from here.
"""

import logging
import os
import types
from typing import Any

from mtf_lib.core.cloud import forbid_cloud

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN announces itself at any log level, and XLA does not use it.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
forbid_cloud()

import tensorflow as tf
import tensorflow.compat.v1 as tf1
from tensorflow.compiler.tf2xla.python import xla as tf_xla
from tensorflow.python.framework import ops, tensor_conversion_registry

__all__ = ["mtf", "tf", "tf1", "tf_xla"]

# Upstream logs every variable, and trips a deprecation warning in most operations.
tf.get_logger().setLevel(logging.ERROR)

if not hasattr(ops, "register_tensor_conversion_function"):
    ops.register_tensor_conversion_function = (
        tensor_conversion_registry.register_tensor_conversion_function
    )

# Upstream subclasses two Estimator hooks as it is imported. Both are still in tf1.train.
_lacks_estimator = not hasattr(tf1, "estimator")
if _lacks_estimator:
    tf1.estimator = types.SimpleNamespace(
        CheckpointSaverListener=tf1.train.CheckpointSaverListener,
        SessionRunHook=tf1.train.SessionRunHook,
    )

import mesh_tensorflow as mtf

if _lacks_estimator:
    del tf1.estimator

_upstream_lower_reshape = mtf.ReshapeOperation.lower


def _lower_reshape(operation: Any, lowering: Any) -> None:
    """Lets our mesh implementations lower a reshape; upstream's keep their own way.

    Upstream splits before it gathers, which scrambles a dimension that moves from one mesh
    axis to another.
    """
    mesh_impl = lowering.mesh_impl(operation)
    if not hasattr(mesh_impl, "reshape"):
        _upstream_lower_reshape(operation, lowering)
        return
    (x,), (y,) = operation.inputs, operation.outputs
    lowering.set_tensor_lowering(y, mesh_impl.reshape(lowering.tensors[x], x.shape, y.shape))


mtf.ReshapeOperation.lower = _lower_reshape
