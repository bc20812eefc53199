"""A recurrence along one dimension, which is compiled once and has a gradient."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.dimensions import find_dimension, in_order
from mtf_lib.core.repeat import Iteration, LoopValues, repeat, zeros_like
from mtf_lib.core.subgraph import Tensors
from mtf_lib.system.checks import check_callable, check_switch
from mtf_lib.system.errors import UserError

# A tensor, None, or tuples, lists and dicts of those.
Nest = Any

# The scanned dimension's name inside the loop. It is private, so every device has all the steps.
_STEPS = "_steps"


def scan(
    step: Callable[[Nest, Nest], tuple[Nest, Nest]],
    state: Nest,
    inputs: Nest,
    dim: mtf.Dimension | str,
    *,
    segment: mtf.Tensor | None = None,
    reverse: bool = False,
) -> tuple[Nest, Nest]:
    """Runs `state, y = step(state, x)` for each entry `x` of `inputs` along `dim`.

    Python calls `step` once. Gradients reach the first state, the inputs, and any weight or other
    tensor that `step` uses. Random draws inside it differ from step to step.

    Args:
        step: Its new state must have the structure, dimensions and types of the one it is given.
        state: The first state: a tensor, or tuples, lists and dicts of them. If the inputs have
            the dimension `batch`, each tensor that lacks it is repeated along it.
        inputs: A tensor or such a nest. Each has `dim`, which `step` sees it without.
        dim: A dimension, or its name.
        segment: Integers of [batch, dim], which number each row's examples from 1, with 0 for
            padding. Each example starts from the first state, and padding leaves the state alone.
        reverse: Go from the last entry to the first. The outputs keep the order of the inputs.

    Returns:
        The last state, and every `y` stacked along `dim`.
    """
    check_callable("The step of scan", step, "state", "x")
    check_switch("The option `reverse` of scan", reverse)
    given_state = _tensors_in(state, "The first state of scan")
    sequences = _tensors_in(inputs, "The inputs of scan")
    if segment is not None:
        _check_segment(segment)
    scanned = sequences if segment is None else [*sequences, segment]
    dim = _scanned_dimension(dim, sequences, segment)
    if not scanned and not given_state:
        raise UserError("scan needs a tensor in its first state or in its inputs.")
    mesh = [*scanned, *given_state][0].mesh

    steps = mtf.Dimension(_STEPS, dim.size)
    row_dims = _row_dimensions(sequences, segment, dim)
    first_state = [_with_dimensions(x, row_dims) for x in given_state]
    stacked_inputs = [_steps_first(x, dim) for x in sequences]
    stacked_segment = None if segment is None else _steps_first(segment, dim)
    output_structure: Nest = None

    def run_step(iteration: Iteration, old_state: Tensors) -> LoopValues:
        """Calls the user's `step` on one entry, and checks the state and output that it gives."""
        nonlocal output_structure
        entries = [iteration.of(x) for x in stacked_inputs]
        first_operation = len(mesh.graph.operations)
        with mesh.graph.scanning(iteration):
            result = step(_nest_like(state, old_state), _nest_like(inputs, entries))
        _refuse_assignments(mesh.graph, first_operation)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise UserError(f"The step of scan must return a pair (state, y), not {result!r}.")
        new_state, output_structure = result
        return LoopValues(
            carried=_checked_state(new_state, state, old_state),
            stacked=_checked_outputs(output_structure, dim),
        )

    def run_step_within_examples(iteration: Iteration, carried: Tensors) -> LoopValues:
        """One scan step on packed rows: resets the state at each new example, and skips padding.

        The last of `carried` is the segment id of the example that the state belongs to.
        """
        *old_state, old_example = carried
        example = iteration.of(stacked_segment)
        is_real = mtf.not_equal(example, zeros_like(example))
        begins = mtf.logical_and(is_real, mtf.not_equal(example, old_example))
        values = run_step(iteration, _select_each(begins, first_state, old_state))
        new_carried = _select_each(is_real, [*values.carried, example], carried)
        return LoopValues(carried=new_carried, stacked=values.stacked)

    body: Callable[[Iteration, Tensors], LoopValues]
    if stacked_segment is None:
        body = run_step
        first_carried = first_state
    else:
        body = run_step_within_examples
        no_example = mtf.zeros(mesh, stacked_segment.shape - steps, stacked_segment.dtype)
        first_carried = [*first_state, no_example]
    loop = repeat(mesh, steps, body, first_carried, backwards=reverse, float32_gradients=True)

    leading_names = _names_before(dim, scanned)
    outputs = [_steps_in_place(y, dim, leading_names) for y in loop.stacked]
    last_state = loop.carried[: len(first_state)]
    return _nest_like(state, last_state), _nest_like(output_structure, outputs)


def _tensors_in(nest: Nest, subject: str) -> list[mtf.Tensor]:
    """Flattens nested tuples, lists and dicts to their tensors, skipping None.

    Raises on any other leaf, with a message that calls the structure `subject`.
    """
    leaves = [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]
    for leaf in leaves:
        if not isinstance(leaf, mtf.Tensor):
            raise UserError(
                f"{subject} must be an mtf tensor, or tuples, lists and dicts of them, and cannot "
                f"hold {type(leaf).__name__}."
            )
    return leaves


def _nest_like(structure: Nest, tensors: Tensors) -> Nest:
    """Packs the flat `tensors` into the nested `structure`, whose None leaves stay None."""
    remaining = iter(tensors)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(remaining), structure)


def _check_segment(segment: object) -> None:
    if not (isinstance(segment, mtf.Tensor) and segment.dtype.is_integer):
        raise UserError(
            "The segment of scan must be a tensor of integers, such as context.tokens.segment, "
            f"not {segment!r}."
        )


def _scanned_dimension(
    dim: mtf.Dimension | str, sequences: Tensors, segment: mtf.Tensor | None
) -> mtf.Dimension:
    """The dimension that `dim` stands for. All inputs and the segment must have it, at one size."""
    if not isinstance(dim, mtf.Dimension | str):
        raise UserError(f"The `dim` of scan must be an mtf.Dimension or its name, not {dim!r}.")
    for x in sequences:
        dim = find_dimension(x, dim, "An input of scan")
    if segment is not None:
        dim = find_dimension(segment, dim, "The segment of scan")
    if isinstance(dim, str):
        raise UserError(f"With no inputs, scan needs the size of '{dim}'. Give an mtf.Dimension.")
    return dim


def _row_dimensions(
    sequences: Tensors, segment: mtf.Tensor | None, dim: mtf.Dimension
) -> list[mtf.Dimension]:
    """The batch dimensions of a scan's state: the inputs' `batch`, and those of `segment`.

    The scanned dimension `dim` is left out.
    """
    row_dims = [other for x in sequences for other in x.shape if other.name == "batch"]
    if segment is not None:
        row_dims += segment.shape.dims
    return [other for other in dict.fromkeys(row_dims) if other != dim]


def _with_dimensions(x: mtf.Tensor, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
    """Broadcasts a scan's initial state `x` along any of `dims` that it lacks, which go first."""
    missing = []
    for dim in dims:
        if dim.name in x.shape.dimension_names:
            find_dimension(x, dim, "The first state of scan")  # Refuses another size.
        else:
            missing.append(dim)
    return mtf.broadcast(x, [*missing, *x.shape])


def _steps_first(x: mtf.Tensor, dim: mtf.Dimension) -> mtf.Tensor:
    """Moves `dim` to the front as the unsplit `_steps`, which all-gathers it if it was split."""
    steps = mtf.Dimension(_STEPS, dim.size)
    gathered = mtf.replace_dimensions(x, dim, steps)
    return in_order(gathered, mtf.Shape([steps, *(x.shape - dim)]))


def _names_before(dim: mtf.Dimension, scanned: Tensors) -> list[str]:
    """The names of the dimensions before `dim` in the first scanned tensor, or else `batch`."""
    if not scanned:
        return ["batch"]
    names = scanned[0].shape.dimension_names
    return names[: names.index(dim.name)]


def _steps_in_place(y: mtf.Tensor, dim: mtf.Dimension, leading_names: list[str]) -> mtf.Tensor:
    """Moves a scan output's leading axis of steps back to the inputs' position, renamed `dim`.

    From [steps, *leading, *rest] to [*leading, dim, *rest], where `leading` are the first
    dimensions whose names are in `leading_names`.
    """
    steps, *dims = y.shape.dims
    place = 0
    while place < len(dims) and dims[place].name in leading_names:
        place += 1
    dims.insert(place, steps)
    return mtf.replace_dimensions(in_order(y, mtf.Shape(dims)), steps, dim)


def _select_each(condition: mtf.Tensor, if_true: Tensors, if_false: Tensors) -> list[mtf.Tensor]:
    return [ops.select(condition, x, y) for x, y in zip(if_true, if_false, strict=True)]


def _refuse_assignments(graph: Any, first_operation: int) -> None:
    """Raises if a scan's step, the operations from `first_operation` on, assigns a variable."""
    assigned = graph.take_assignments(first_operation)
    if assigned:
        raise UserError(
            f"The step of scan assigns to '{min(assigned)}', which cannot be done inside a loop. "
            "Keep the value in the state, and assign it afterwards."
        )


def _checked_state(new_state: Nest, structure: Nest, old_tensors: Tensors) -> list[mtf.Tensor]:
    """Validates the state that a scan's step returned, and flattens it to a list of tensors.

    It must be nested as `structure` is. Each tensor is transposed or broadcast to the shape of its
    counterpart in `old_tensors`, whose type it must have.
    """
    new_tensors = _tensors_in(new_state, "The state that the step of scan returns")
    if _outline(new_state) != _outline(structure):
        raise UserError(
            f"The step of scan was given the state {_outline(structure)}, and must return one of "
            f"the same structure, not {_outline(new_state)}."
        )
    checked = []
    for old, new in zip(old_tensors, new_tensors, strict=True):
        if new.dtype != old.dtype or not set(new.shape) <= set(old.shape):
            raise UserError(
                f"The step of scan was given a state of {old.shape} in {old.dtype.name}, and "
                f"returned {new.shape} in {new.dtype.name}. Give the first state the dimensions "
                "and the type of the later ones."
            )
        if set(new.shape) == set(old.shape):
            checked.append(in_order(new, old.shape))
        else:
            checked.append(mtf.broadcast(new, old.shape))
    return checked


def _outline(nest: Nest) -> str:
    """A nest's structure as text, such as `(tensor, tensor)`. Lists and tuples look alike."""
    if isinstance(nest, Mapping):
        items = [f"{key!r}: {_outline(nest[key])}" for key in sorted(nest)]
        return "{" + ", ".join(items) + "}"
    if isinstance(nest, tuple | list):
        return "(" + ", ".join(map(_outline, nest)) + ")"
    return "None" if nest is None else "tensor"


def _checked_outputs(outputs: Nest, dim: mtf.Dimension) -> list[mtf.Tensor]:
    """Flattens a scan step's outputs; raises if one already has `dim`, along which they stack."""
    tensors = _tensors_in(outputs, "The `y` that the step of scan returns")
    for y in tensors:
        if dim.name in y.shape.dimension_names:
            raise UserError(
                f"The step of scan returned {y.shape}, which cannot be stacked along "
                f"'{dim.name}', since it has that dimension already. Rename it."
            )
    return tensors
