"""The private fields of `mesh_tensorflow`'s objects. Its exact pin keeps them in place."""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf


def loop_parts(loop: mtf.WhileLoopOperation) -> tuple[tuple[Any, ...], ...]:
    """A loop's (inputs, outputs, operations), each of its condition and its body together."""
    return (
        (*loop._cond_inputs, *loop._body_inputs),
        (loop._cond_output, *loop._body_outputs),
        (*loop._cond_ops, *loop._body_ops),
    )


def with_rewritten_body(
    loop: mtf.WhileLoopOperation, rewrite: Callable[[Sequence[Any], Sequence[Any]], list[Any]]
) -> mtf.WhileLoopOperation:
    """A copy of a loop, whose body's operations are `rewrite(operations, outputs)`."""
    changed = copy.copy(loop)
    changed._body_ops = rewrite(loop._body_ops, loop._body_outputs)
    return changed


def with_operations(graph: mtf.Graph, operations: list[mtf.Operation]) -> mtf.Graph:
    """A copy of a graph that has these operations in the place of its own."""
    changed = copy.copy(graph)
    changed._operations = operations
    return changed


def is_summed(x: mtf.LazyAllreduceSum) -> bool:
    """Whether a lazy all-reduce, which sums over devices only on demand, has been carried out."""
    return x._reduced is not None


def function_of(op: mtf.BinaryOpWithBroadcasting | mtf.ReduceOperation) -> Hashable:
    """What an operation computes: a TensorFlow function, or a reduction's name such as 'MAX'."""
    return op._reduction_fn_string if isinstance(op, mtf.ReduceOperation) else op._tf_fn


def imported(op: mtf.ImportOperation) -> tf.Tensor:
    """The TensorFlow tensor that an operation brings into the mesh."""
    return op._tf_tensor


def shift_of(op: mtf.ShiftOperation) -> tuple[mtf.Dimension, int, bool]:
    """A shift's dimension, its offset, and whether it wraps around."""
    return op._dim, op._offset, op._wrap


def built_in_number(op: mtf.Operation) -> Any:
    """The constant that an operation gives, adds or multiplies by. None if it has none."""
    if isinstance(op, mtf.ScalarMultiplyOperation | mtf.ScalarAddOperation):
        return op._scalar
    if isinstance(op, mtf.ImportOperation) and not op.outputs[0].shape.dims:
        return tf.get_static_value(op._tf_tensor)
    return op._value if isinstance(op, mtf.Constant) else None


def names_in_use(graph: mtf.Graph) -> dict[str, int]:
    """The counts by which a graph numbers its operations' names apart. Changes take effect."""
    return graph._names_in_use
