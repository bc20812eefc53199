"""Refuses a gradient whose path crosses `mtf.while_loop`, where it would be silently dropped."""

from collections.abc import Iterable, Sequence

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.subgraph import Tensors, inputs_of, needed_operations, passes_gradients
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import summarize_names


def _differentiable_from(
    sources: Iterable[mtf.Tensor], operations: Sequence[mtf.Operation]
) -> set[mtf.Tensor]:
    """`sources`, plus the float tensors that `operations` compute differentiably from them.

    `mtf.while_loop` counts as differentiable here, so that callers can detect paths through it.
    """
    reached = set(sources)
    for operation in filter(passes_gradients, operations):
        if not reached.isdisjoint(inputs_of(operation)):
            reached.update(y for y in operation.outputs if y.dtype.is_floating)
    return reached


def _variables_behind(outputs: Tensors, operations: Sequence[mtf.Operation]) -> list[str]:
    """The sorted names of the variables that `outputs` are computed from."""
    ancestors = needed_operations(operations, outputs)
    producers = {x.operation for op in ancestors for x in inputs_of(op)}
    return sorted(op.name for op in producers if isinstance(op, mtf.Variable))


def check_no_while_loop_between(
    ys: Tensors, xs: Tensors, operations: Sequence[mtf.Operation]
) -> None:
    """Raises if an `mtf.while_loop` lies on a differentiable path from `xs` to `ys`.

    That loop has no gradient, so backpropagation would silently drop the path.
    """
    if not any(isinstance(operation, mtf.WhileLoopOperation) for operation in operations):
        return
    reached = _differentiable_from(xs, operations)
    on_path = reached.intersection(ys)
    for operation in filter(passes_gradients, reversed(operations)):
        if on_path.isdisjoint(operation.outputs):
            continue
        if isinstance(operation, mtf.WhileLoopOperation):
            weights = _variables_behind(operation.outputs, operations)
            raise UserError(
                f"No gradient passes through mtf.while_loop, so '{operation.name}' would keep "
                f"{summarize_names(weights) or 'its inputs'} from learning by way of it. Write "
                "the loop in Python, or if that is meant, give its results to mtf.stop_gradient."
            )
        on_path.update(reached.intersection(operation.inputs))
