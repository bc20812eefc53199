"""Running any function of `mesh_tensorflow` tensors on a mesh."""

import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np

from mtf_lib.cluster.settings import Cluster
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import DEFAULT_LAYOUT, DeviceMesh, Layout, Placement
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import Step, building
from mtf_lib.core.variable import Variable
from mtf_lib.data.arrays import as_dtype
from mtf_lib.runners.base import Runner
from mtf_lib.runners.choice import start_runner
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

# Each is a pair such as ("rows columns", array). A number needs no names.
Inputs = Mapping[str, Any]
Named = Mapping[str, tuple[tuple[str, ...], np.ndarray]]
Self = TypeVar("Self", bound="OnDevices")
_GIVEN = "given/"


def named_arrays(inputs: Inputs) -> Named:
    """Each of a user's inputs as the names of its dimensions, and an array of a usable type."""
    named = {}
    for key, given in inputs.items():
        names, value = given if isinstance(given, tuple) and len(given) == 2 else ([], given)
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        if not (isinstance(names, list | tuple) and all(isinstance(x, str) for x in names)):
            raise UserError(f"Give the input '{key}' as in (\"rows columns\", array).")
        array = np.asarray(value)
        if len(set(names)) != len(names) or len(names) != array.ndim:
            raise UserError(
                f"The input '{key}' has {array.ndim} dimensions, and the names {names}. Give each "
                'its own, as in ("rows columns", array).'
            )
        if array.dtype.name not in ("bool", "bfloat16"):
            dtype = "int32" if array.dtype.kind in "iu" else "float32"
            array = as_dtype(array, dtype, f"The input '{key}'")
        named[key] = tuple(names), array
    return named


def step_inputs(
    inputs: Named, seed: int = 0, call: int = 0, step: int = 0
) -> dict[str, np.ndarray]:
    """What the step of `function_step` takes: the user's arrays, and three counters.

    `inputs` has a pair for each argument: the names of its dimensions, and its array.
    `call` counts all earlier calls, and keys the random numbers. `step` counts only those that
    assigned to a variable, and is TensorFlow's global step.
    """
    arrays = {_GIVEN + key: array for key, (_, array) in inputs.items()}
    return arrays | {"seed": np.asarray(seed), "call": np.asarray(call), "step": np.asarray(step)}


def _by_name(result: Any) -> dict[str, Any]:
    """The leaves of a nest of tuples, lists and dicts: by their keys, or else numbered in order.

    This names a function's results, so that they can be a step's outputs.
    """
    leaves = tf.nest.flatten(result)
    is_flat = isinstance(result, dict) and not any(map(tf.nest.is_nested, result.values()))
    return dict(
        zip(map(str, sorted(result) if is_flat else range(len(leaves))), leaves, strict=True)
    )


def function_step(fn: Callable[..., Any], inputs: Named, placement: Placement) -> tuple[Step, Any]:
    """Builds the graph of a user's function `fn`, as a step that a runner can compile.

    `inputs` gives each argument's dimension names and an array of its shape. Also returns the
    symbolic result of `fn`, whose nesting the outputs are later put back into.
    """
    with building(placement) as graph:
        graph.random = RandomStream(graph.input("seed"), graph.input("call"))
        graph.input("step")  # TensorFlow's global step.
        arguments = {"mesh": graph.mesh} if "mesh" in inspect.signature(fn).parameters else {}
        for key, (names, array) in inputs.items():
            dims = list(map(mtf.Dimension, names, array.shape))
            arguments[key] = graph.input(_GIVEN + key, dims, tf.as_dtype(array.dtype))
        result = fn(**arguments)
        outputs = {}
        for name, x in _by_name(result).items():
            if isinstance(x, mtf.Tensor) and x.graph is graph:
                outputs[name] = x
            elif not (x is None or isinstance(x, mtf.Assign)):
                raise UserError(
                    f"The function must return tensors of the mesh that it is given, not {x!r}."
                )
        updates = graph.take_assignments()
        # A program must give something.
        outputs = outputs or {"_nothing": mtf.constant(graph.mesh, 0)}
        return graph.finish("function", outputs, updates), result


@contextmanager
def _started(mesh: str | None, layout: str, runner: str | None) -> Iterator[Runner]:
    """A runner on a mesh and under a layout that a program has given as text."""
    parsed = None if mesh is None else DeviceMesh.parse(mesh)
    rules = Layout.parse(layout)
    with start_runner(
        runner, parsed, lambda x: Placement.of(x, rules), Cluster(), spare=True
    ) as devices:
        for axis in devices.placement.idle_axes:
            log.warning("Layout '%s' splits nothing over the mesh axis '%s'.", layout, axis)
        yield devices


class OnDevices:
    """Holds variables on a mesh until it is closed."""

    def __init__(self, mesh: str | None, layout: str, seed: int, runner: str | None) -> None:
        """Starts the runner of that name on `mesh`, and holds it until `close`.

        `mesh` is such as 'batch:2,model:4', and `layout` says which tensor dimensions are split
        over its axes. `runner` is the backend: 'xla', 'estimator', or None for the default.
        """
        check_count("seed", seed, least=0)
        self._seed = seed
        self._cleanup = ExitStack()
        # One that is never closed must not wait until the interpreter has taken its modules apart.
        weakref.finalize(self, self._cleanup.close)
        self._devices: Runner | None = self._cleanup.enter_context(_started(mesh, layout, runner))

    @property
    def _runner(self) -> Runner:
        """The runner that holds the variables. After `close`, an error."""
        if self._devices is None:
            raise UserError(f"This {type(self).__name__} is closed.")
        return self._devices

    def close(self) -> None:
        """Frees the devices' memory and the compiled steps."""
        self._devices = None
        self._cleanup.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Runtime(OnDevices):
    """Runs functions that share their variables, which keep what `mtf.assign` gives them."""

    def __init__(
        self,
        mesh: str | None = None,
        layout: str = DEFAULT_LAYOUT,
        *,
        seed: int = 0,
        runner: str | None = None,
    ) -> None:
        """Starts the devices, with no variables yet. `seed` decides all random numbers.

        `mesh` is such as 'batch:2,model:4', and `layout` says which tensor dimensions are split
        over its axes. `runner` is the backend: 'xla', 'estimator', or None for the default.
        """
        super().__init__(mesh, layout, seed, runner)
        self._steps: dict[Hashable, tuple[Step, Any]] = {}
        self._known: dict[str, Variable] = {}
        self._calls = 0
        self._updates = 0

    def close(self) -> None:
        self._steps.clear()
        super().close()

    def _check_names(self, step: Step) -> None:
        """Warns if the layout names a dimension that the step lacks."""
        try:
            self._runner.placement.check_names(step.graph.dimension_names)
        except UserError as error:  # A later function may have that dimension.
            log.warning("%s", error)

    def _step(self, fn: Callable[..., Any], inputs: Named) -> tuple[Step, Any]:
        """The step that computes `fn`, and its symbolic result, built once for these input shapes.

        Variables that no earlier function has used are initialized.
        """
        key = fn, *((k, names, x.shape, x.dtype) for k, (names, x) in inputs.items())
        if key not in self._steps:
            step, result = function_step(fn, inputs, self._runner.placement)
            if not self._steps:
                self._check_names(step)
            for name, x in step.variables.items():
                if self._known.get(name, x).shape != x.shape:
                    raise UserError(
                        f"Variable '{name}' is {self._known[name].shape}, not {x.shape}."
                    )
            new = [x for name, x in step.variables.items() if name not in self._known]
            if new:
                self._runner.initialize(new, self._seed)
            self._known |= step.variables
            self._steps[key] = step, result
        return self._steps[key]

    def run(self, fn: Callable[..., Any], inputs: Inputs | None = None) -> Any:
        """Runs `fn` on the mesh, and gives its result with NumPy arrays in the place of tensors.

        `inputs` has a pair such as `("rows columns", array)` for each argument. Variables keep
        their values between calls. A function is compiled once for each set of shapes.
        """
        arrays = named_arrays(inputs or {})
        step, result = self._step(fn, arrays)
        batch = step_inputs(arrays, self._seed, self._calls, self._updates)
        outputs = (self._runner.run if step.updates else self._runner.call)(step, batch)
        self._calls += 1
        if step.updates:
            self._updates += 1
        return tf.nest.pack_sequence_as(result, list(map(outputs.get, _by_name(result))))

    def variables(self) -> dict[str, np.ndarray]:
        """A whole copy of each variable, by name."""
        return self._runner.whole_variables()


class OneCall(Runtime):
    """A runtime for one function, so that a layout's rule which it has no use for is an error."""

    def _check_names(self, step: Step) -> None:
        """Refuses a layout that names a dimension which the step lacks."""
        self._runner.placement.check_names(step.graph.dimension_names)


def run(
    fn: Callable[..., Any],
    inputs: Inputs | None = None,
    mesh: str | None = None,
    layout: str = DEFAULT_LAYOUT,
    *,
    seed: int = 0,
    runner: str | None = None,
) -> Any:
    """Gives what `fn(**inputs)` returns, with a NumPy array in the place of each tensor.

    Args:
        fn: If it has a parameter `mesh`, that is given the `mtf.Mesh`.
        inputs: For each of its other parameters, a pair such as `("rows columns", array)`.
    """
    with OneCall(mesh, layout, seed=seed, runner=runner) as runtime:
        return runtime.run(fn, inputs)
