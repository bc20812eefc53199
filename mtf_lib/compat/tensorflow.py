"""Imports TensorFlow quietly, and repairs what `mesh_tensorflow` needs to run on it.

Every other module takes `tf`, `tf1` and `mtf` from here.
"""

import contextlib
import copy
import functools
import gc
import logging
import os
import sys
import types
from typing import Any

from mtf_lib.compat.cloud import forbid_cloud

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN announces itself at any log level, and XLA does not use it.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
# Otherwise the first read of an opened gs:// file fetches 64 MB, however little is wanted.
os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "1")
forbid_cloud()
# TensorFlow loads Keras through this, if it can: a quarter of its time. `tf.keras` still works.
_KERAS = "keras.src.optimizers"
sys.modules.setdefault(_KERAS, None)  # type: ignore[arg-type]
# The imports make no garbage, and looking for some would be a fifth of their time.
_was_collecting = gc.isenabled()
gc.disable()

import gin
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from tensorflow.compiler.tf2xla.python import xla as tf_xla
from tensorflow.python.framework import ops, tensor_conversion_registry
from tensorflow.python.profiler import trace

if sys.modules[_KERAS] is None:
    del sys.modules[_KERAS]

__all__ = ["HAS_ESTIMATOR", "hide_gpus_from_tensorflow", "mtf", "tf", "tf1", "tf_xla", "under_xla"]


def under_xla() -> bool:
    """Whether the TensorFlow code that is being traced will be compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def hide_gpus_from_tensorflow() -> None:
    """Keeps TensorFlow from taking the memory of every GPU, unless it has started already."""
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")


class _TraceModule(types.ModuleType):
    """A class for TensorFlow's `trace` module that keeps its function `enabled` from being lost.

    The profiler of JAX 0.6 sets `enabled` to a bool, and TensorFlow 2.22 calls it. Putting it
    back afterwards would be too late for a checkpoint saved on another thread.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets a module's attribute, but ignores a value for `enabled` that is no function."""
        if name != "enabled" or callable(value):
            super().__setattr__(name, value)


if callable(trace.enabled):
    trace.__class__ = _TraceModule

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

with gin.unlock_config():  # Upstream registers configurables, which a program may have forbidden.
    import mesh_tensorflow as mtf

if _lacks_estimator:
    del tf1.estimator
if _was_collecting:
    gc.enable()
HAS_ESTIMATOR = not _lacks_estimator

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
    (x,) = operation.inputs
    (y,) = operation.outputs
    lowering.set_tensor_lowering(y, mesh_impl.reshape(lowering.tensors[x], x.shape, y.shape))


mtf.ReshapeOperation.lower = _lower_reshape


_upstream_lower_loop = mtf.WhileLoopOperation.lower


def _lower_loop(loop: Any, lowering: Any) -> None:
    """Finishes the pending sums that a loop reads. One finished inside is of no use after it."""
    inner = {loop}
    waiting, read = [loop], []
    while waiting:
        current = waiting.pop()
        operations = [*current._cond_ops, *current._body_ops]
        inner.update(operations)
        waiting += [op for op in operations if isinstance(op, mtf.WhileLoopOperation)]
        read += [x for op in operations for x in op.inputs]
    for x in read:
        if x.operation not in inner and x in lowering.tensors:
            lowering.tensors[x].to_laid_out_tensor()
    _upstream_lower_loop(loop, lowering)


mtf.WhileLoopOperation.lower = _lower_loop


_upstream_lower_gradient = mtf.GenericGradOperation.lower


def _lower_gradient(operation: Any, lowering: Any) -> None:
    """Lowers a gradient, after carrying out its inputs' postponed sums over devices.

    Upstream fails on such an input, as in `sin(reduce_sum(x))`.
    """
    for x in operation.inputs:
        lowering.tensors[x] = lowering.tensors[x].to_laid_out_tensor()
    _upstream_lower_gradient(operation, lowering)


mtf.GenericGradOperation.lower = _lower_gradient


_upstream_reduce_gradient = mtf.ReduceOperation.gradient


def _reduce_gradient(operation: Any, grad_ys: list[Any]) -> list[Any]:
    """Lets our graphs give the gradient of a maximum or a minimum.

    Upstream's goes to every entry that equals the result. That is too much where several do, and
    none does if a compiler has computed them twice with different rounding.
    """
    kind = operation._reduction_fn_string
    if kind == "SUM" or not hasattr(operation.graph, "gradient_of_extreme"):
        return _upstream_reduce_gradient(operation, grad_ys)
    return [operation.graph.gradient_of_extreme(operation.inputs[0], grad_ys[0], kind == "MAX")]


mtf.ReduceOperation.gradient = _reduce_gradient


def _allow_unused_outputs(operation_class: Any) -> None:
    """Gives a gradient of zeros to the parts that the loss does not read, where upstream fails."""
    upstream_gradient = operation_class.gradient

    def gradient(operation: Any, grad_ys: list[Any]) -> list[Any]:
        pairs = zip(operation.outputs, grad_ys, strict=True)
        filled = [mtf.zeros(y.mesh, y.shape, y.dtype) if dy is None else dy for y, dy in pairs]
        return upstream_gradient(operation, filled)

    operation_class.gradient = gradient


_allow_unused_outputs(mtf.SplitOperation)
_allow_unused_outputs(mtf.UnstackOperation)


def _allow_tensor_scalars(operation_class: Any) -> None:
    """Lets `x * scalar` take a TensorFlow scalar that was made while a step was built."""
    upstream_lower = operation_class.lower

    def lower(operation: Any, lowering: Any) -> None:
        """Lowers as upstream does, once a tensor scalar is brought into the current graph."""
        mesh_impl = lowering.mesh_impl(operation)
        if tf.is_tensor(operation._scalar) and hasattr(mesh_impl, "taken_in"):
            operation = copy.copy(operation)
            operation._scalar = mesh_impl.taken_in(operation._scalar, operation.graph)
        upstream_lower(operation, lowering)

    operation_class.lower = lower


_allow_tensor_scalars(mtf.ScalarAddOperation)
_allow_tensor_scalars(mtf.ScalarMultiplyOperation)


def _tensor_as_bool(x: Any) -> bool:
    """`bool(tensor)`, which refuses `if mtf.less(x, 0):` since that would always be true.

    Upstream writes `if mask:` for `if mask is not None:`, so its own code may ask.
    """
    calling_module = sys._getframe(1).f_globals.get("__name__", "")
    calling_package, _, _ = calling_module.partition(".")
    if x.dtype == tf.bool and calling_package != "mesh_tensorflow":
        raise TypeError(
            f"The boolean tensor '{x.name}' has no value while the graph is built, so Python's "
            "if, while, and, or and not cannot test it. Use mtf.where or mtf.logical_and, or "
            "write `is not None`."
        )
    return True


mtf.Tensor.__bool__ = _tensor_as_bool


def _find_graph(arguments: list[Any]) -> Any:
    """The graph of the first tensor or mesh among a call's arguments, or None.

    It looks inside lists and tuples, but passes over an argument that is a dictionary.
    """
    searched = [argument for argument in arguments if not isinstance(argument, dict)]
    for value in tf.nest.flatten(searched):
        if isinstance(value, mtf.Tensor | mtf.Mesh):
            return value.graph
    return None


def _let_graph_replace(name: str) -> None:
    """Wraps the function `mtf.<name>`, so that a graph with a method of that name gets the call.

    The method's first argument is upstream's function. Other graphs see no change.
    """
    upstream = getattr(mtf, name)

    @functools.wraps(upstream)
    def function(*arguments: Any, **named: Any) -> Any:
        """Calls the method `name` of the arguments' graph if it has one, or else mtf's function."""
        graph = _find_graph([*arguments, *named.values()])
        if not hasattr(graph, name):
            return upstream(*arguments, **named)
        return getattr(graph, name)(upstream, *arguments, **named)

    for module in mtf, mtf.ops, mtf.ops_with_redefined_builtins:
        setattr(module, name, function)


for _name in "get_variable", "random_uniform", "random_normal", "while_loop", "depend", "gradients":
    _let_graph_replace(_name)
