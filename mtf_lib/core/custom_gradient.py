"""Giving a function a gradient of one's own, in the place of that of its operations."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops, stacking
from mtf_lib.core.dimensions import in_order
from mtf_lib.core.repeat import zeros_like
from mtf_lib.core.subgraph import Parameter, Tensors, inputs_of, passes_gradients
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import summarize_names


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """A decorator for a function that returns `(y, gradient)`. The result returns only `y`.

    `y` is a tensor or a tuple of them. `gradient(*dys)` is given the gradient of each, and returns
    one gradient, or None, for each tensor among the function's positional arguments.

    No other tensor can be given a gradient. So the function is refused if `y` depends on a weight,
    or on floats from around it, except through those arguments or through `mtf.stop_gradient`.
    """
    if not callable(function):
        raise UserError(f"custom_gradient decorates a function, not {function!r}.")
    name = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function)
    def with_custom_gradient(*arguments: Any, **options: Any) -> Any:
        """Calls `function`, which returns `(y, gradient)`, and returns `y` with that gradient.

        Backpropagation then calls `gradient`, and skips the operations that computed `y`.
        """
        sources = [x for x in arguments if isinstance(x, mtf.Tensor)]
        if not sources:
            raise UserError(
                f"'{name}' has a custom gradient, so it needs a tensor as a positional argument."
            )
        graph = sources[0].graph
        first_operation = len(graph.operations)
        aliases = [_alias(x) if isinstance(x, mtf.Tensor) else x for x in arguments]
        result = function(*aliases, **options)
        ys = _checked_outputs(name, result)
        _refuse_lost_gradients(name, ys, [x for x in aliases if isinstance(x, mtf.Tensor)])

        y, gradient = result
        forward_operations = graph.operations[first_operation:]
        values = [mtf.stop_gradient(x) for x in ys]
        outputs = CustomGradient(name, values, sources, gradient, forward_operations).outputs
        return outputs[0] if isinstance(y, mtf.Tensor) else tuple(outputs)

    return with_custom_gradient


def _alias(x: mtf.Tensor) -> mtf.Tensor:
    """A differentiable identity of `x`, so that uses of an argument can be told from other uses.

    A function that also reaches `x` through its closure then reads a different tensor.
    """
    return ops.with_gradient(x, x, lambda dy: dy)


def _checked_outputs(name: str, result: object) -> list[mtf.Tensor]:
    """Validates the `(y, gradient)` that the user's function `name` gave; lists `y`'s tensors."""
    if isinstance(result, tuple | list) and len(result) == 2:
        y, gradient = result
        ys = list(y) if isinstance(y, tuple | list) else [y]
        if callable(gradient) and ys and all(isinstance(x, mtf.Tensor) for x in ys):
            _check_gradient_arguments(name, gradient, len(ys))
            return ys
    raise UserError(
        f"'{name}' has a custom gradient, so it must return (y, gradient): a tensor or a tuple of "
        f"them, and a function. It returned {result!r}."
    )


def _check_gradient_arguments(name: str, gradient: Callable[..., Any], count: int) -> None:
    """Refuses a `gradient` that cannot take one argument for each of `count` outputs."""
    try:
        inspect.signature(gradient).bind(*range(count))
    except TypeError:
        raise UserError(
            f"The gradient of '{name}' must take one argument for each tensor of y: {count}."
        ) from None


def _gradient_ends(ys: Tensors, arguments: Tensors) -> list[mtf.Tensor]:
    """Walks back from `ys`, and lists the leaf tensors that their gradients would reach.

    Leaves are trainable variables, the step's float inputs, and the placeholders of an enclosing
    loop or traced function (`Parameter`). The walk stops at `arguments`, which are not listed.
    """
    ends = []
    visited = set(arguments)
    to_visit = list(ys)
    while to_visit:
        x = to_visit.pop()
        if x in visited or not x.dtype.is_floating:
            continue
        visited.add(x)
        operation = x.operation
        if isinstance(operation, Parameter):
            # A loop's parameter for one layer's variable counts as that variable alone.
            if not isinstance(operation.inputs[0].operation, mtf.Variable):
                ends.append(x)
            to_visit += operation.inputs
        elif isinstance(operation, mtf.Variable):
            if operation.trainable:
                ends.append(x)
        elif x in x.graph.inputs.values():
            ends.append(x)
        elif passes_gradients(operation):
            to_visit += inputs_of(operation)
    return ends


def _refuse_lost_gradients(name: str, ys: Tensors, arguments: Tensors) -> None:
    """Raises if the outputs `ys` of function `name` depend on floats other than by `arguments`.

    A custom gradient reaches only `arguments`, so any other weight or differentiable input would
    silently get no gradient.
    """
    ends = _gradient_ends(ys, arguments)
    variables = [x.operation for x in ends if isinstance(x.operation, mtf.Variable)]
    weights = sorted(member for x in variables for member in stacking.members(x.name))
    if weights:
        raise UserError(
            f"'{name}' has a custom gradient, which would keep {summarize_names(weights)} from "
            "learning by way of it. "
            "Declare weights outside it, and pass them, or what is computed from "
            "them, as positional arguments. If they should not learn, use mtf.stop_gradient."
        )
    if ends:
        raise UserError(
            f"'{name}' has a custom gradient, and uses floats that come from a tensor of "
            f"{ends[0].shape} but are not among its positional arguments, so they would get no "
            "gradient. Pass them as such, or give them to mtf.stop_gradient."
        )


class CustomGradient(mtf.Operation):
    """Gives out `values` unchanged, and sends their gradients to `sources` by a user's function.

    Its inputs are (*values, *sources).
    """

    def __init__(
        self,
        function_name: str,
        values: Tensors,
        sources: Tensors,
        gradient: Callable[..., Any],
        forward_operations: Sequence[mtf.Operation],
    ) -> None:
        """An identity on `values`, whose backward pass gives `sources` the result of `gradient`.

        `forward_operations` are those that the user's function made. The enclosing loop over layers
        and the enclosing scans are recorded, so that the gradient can be built in the same context.
        """
        super().__init__([*values, *sources], name="custom_gradient")
        self._subject = f"The gradient of '{function_name}'"
        self._sources = sources
        self._gradient = gradient
        self._forward_operations = forward_operations
        self._layer = self.graph.layer
        self._scan_indices = self.graph.scan_indices
        self._microbatch = self.graph.microbatch
        self._outputs = [
            mtf.Tensor(self, x.shape, x.dtype, index=index) for index, x in enumerate(values)
        ]

    def lower(self, lowering: mtf.Lowering) -> None:
        """Lowers to an identity: each output reuses the per-device tensors of its input."""
        for output, value in zip(self.outputs, self.inputs, strict=False):
            lowering.set_tensor_lowering(output, lowering.tensors[value])

    def gradient(self, grad_ys: Sequence[mtf.Tensor | None]) -> list[mtf.Tensor | None]:
        """Calls the user's function on the outputs' gradients, and checks what it returns.

        The result has None for each of `values`, and then the gradients of `sources`.
        """
        dys = [_output_gradient(y, dy) for y, dy in zip(self.outputs, grad_ys, strict=True)]
        with self._as_in_forward_pass(), self.graph.refusing_variables(self._subject):
            result = self._gradient(*dys)
        dxs = list(result) if isinstance(result, tuple | list) else [result]
        if len(dxs) != len(self._sources):
            raise UserError(
                f"{self._subject} must return a gradient or None for each positional tensor "
                f"argument: {len(self._sources)}, not {len(dxs)}."
            )
        checked = [self._checked_gradient(place, dx) for place, dx in enumerate(dxs)]
        return [None] * len(self.outputs) + checked

    @contextmanager
    def _as_in_forward_pass(self) -> Iterator[None]:
        """Restores the forward operations and loop indices while the user's gradient is built.

        Random draws need the indices of the enclosing loops. `mtf.gradients` sees only
        `graph.operations`, so forward operations that were moved into a subgraph (a loop's body or
        a recomputed block) are put back for the duration.
        """
        graph = self.graph
        present = set(graph.operations)
        lent = [op for op in self._forward_operations if op not in present]
        start = len(graph.operations)
        graph.operations.extend(lent)
        outer_microbatch = graph.microbatch
        graph.microbatch = self._microbatch
        with graph.inside_loops(self._layer, self._scan_indices):
            yield
        graph.microbatch = outer_microbatch
        del graph.operations[start : start + len(lent)]

    def _checked_gradient(self, place: int, dx: object) -> mtf.Tensor | None:
        """Validates the user's gradient `dx` for tensor argument number `place`, counted from 0.

        Returns `dx` transposed to the argument's shape, or None if `dx` is None or the argument is
        not a float.
        """
        x = self._sources[place]
        if dx is None or not x.dtype.is_floating:
            return None
        if isinstance(dx, mtf.Tensor) and set(dx.shape) == set(x.shape) and dx.dtype == x.dtype:
            return in_order(dx, x.shape)
        actual = f"{dx.shape} in {dx.dtype.name}" if isinstance(dx, mtf.Tensor) else repr(dx)
        raise UserError(
            f"{self._subject} must return {x.shape} in {x.dtype.name} for tensor argument "
            f"{place + 1}, not {actual}."
        )


def _output_gradient(y: mtf.Tensor, dy: mtf.Tensor | None) -> mtf.Tensor | None:
    """The gradient of output `y` to pass to a user's gradient function: `dy` in `y`'s shape.

    Returns zeros if no gradient reached `y`, and None if `y` is not a float.
    """
    if not y.dtype.is_floating:
        return None
    return zeros_like(y) if dy is None else in_order(dy, y.shape)
