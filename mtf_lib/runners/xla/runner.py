"""The `xla` runner."""

import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any, cast

import jax
import numpy as np

from mtf_lib.checkpoint.slices import Index, Slice
from mtf_lib.cluster.hosts import Hosts
from mtf_lib.cluster.settings import Cluster
from mtf_lib.compat.tensorflow import hide_gpus_from_tensorflow
from mtf_lib.core.layout import DeviceMesh, Placement
from mtf_lib.core.step import Step, StepGraph
from mtf_lib.core.variable import Variable, with_whole_stacks
from mtf_lib.core.variables import Constant, initial_values
from mtf_lib.runners.base import Advance, Arrays, Runner
from mtf_lib.runners.prefetch import InputWait, prefetched
from mtf_lib.runners.xla import devices, distributed
from mtf_lib.runners.xla.executable import Executable, sharding
from mtf_lib.runners.xla.held import HeldVariables
from mtf_lib.runners.xla.host_memory import check_step_fits, check_weights_fit
from mtf_lib.runners.xla.lowering import array_spec
from mtf_lib.runners.xla.program import ArraySpec
from mtf_lib.runners.xla.program_cache import lower_with_cache
from mtf_lib.system.allocator import GrowthWatch, release_freed_memory
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.head_start import HeadStart
from mtf_lib.system.progress import log

# On a CPU, the library that does the products reports no more than that it has failed.
_OUT_OF_MEMORY = ("RESOURCE_EXHAUSTED", "Out of memory", "bad_alloc", "YNNPACK operation failed")

# XLA lets a CPU device queue 32 steps. One more waits in a thread that an earlier step's collective
# may need, and then the virtual devices hang.
_MOST_STEPS_QUEUED_ON_A_CPU = 16

# Releasing memory walks the whole heap, which can take longer than reading a small variable.
_BYTES_BETWEEN_RELEASES = 2**22


def connect(cluster: Cluster) -> Hosts:
    """Joins the job's other hosts, if it has any."""
    if cluster.tpu:
        raise UserError(
            "--tpu is for the estimator runner. Under xla, run the command on the TPU's own "
            "hosts, as `mtf launch tpu` does."
        )
    hide_gpus_from_tensorflow()
    return distributed.join(cluster)


def start(
    mesh: DeviceMesh | None,
    place: Callable[[DeviceMesh], Placement],
    cluster: Cluster,
    hosts: Hosts,
) -> "XlaRunner":
    """Starts the devices, and makes the runner. With no mesh, they all split the batch.

    `place` gives the layout of tensors once the mesh is known, and `hosts` are the job's processes.
    Only the estimator runner's `start` needs `cluster`.
    """
    count = devices.start(mesh, hosts.count)
    return XlaRunner(place(mesh or DeviceMesh((("batch", count),))), hosts)


@contextmanager
def _reporting_device_errors(step_name: str) -> Iterator[None]:
    """Reports a device's lack of memory as `UserError`, and its other failures as `JobError`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        if any(sign in cause for sign in _OUT_OF_MEMORY):
            raise UserError(
                f"The {step_name} step does not fit in a device's memory. Raise "
                "Update.microbatches, lower batch_size, or "
                f"split the model over more devices. ({cause})"
            ) from error
        # Gloo, which joins hosts of CPUs, reports a lost connection as a ValueError.
        if isinstance(error, ValueError) and "Gloo" not in cause:
            raise
        raise JobError(f"The {step_name} step failed: {cause}") from error


def _constant_part(variables: Mapping[str, Variable], name: str, index: Index) -> np.ndarray:
    """The part `index` of the first value of a variable whose initializer is a `Constant`."""
    variable = variables[name]
    value = np.float32(cast(Constant, variable.initializer).value)
    whole = np.broadcast_to(value, variable.shape.to_integer_list)
    return np.array(whole[index], variable.dtype.as_numpy_dtype)


class XlaRunner(Runner):
    """Compiles each step with XLA, and runs it on all devices through JAX.

    Attributes:
        variables: Their values on the devices, by the name of the variable or of its stack.
    """

    def __init__(self, placement: Placement, hosts: Hosts | None = None) -> None:
        """Arranges JAX's devices as the mesh. No variable is held yet, and no step compiled.

        `placement` is the mesh, and how tensors are split over it. `hosts` are the job's processes,
        by default this one alone.
        """
        super().__init__(placement, hosts)
        self._mesh = devices.arrange(placement.mesh, placement.axes_by_traffic)
        self._local_devices = len(self._mesh.local_devices)
        self._executables: dict[StepGraph, Executable] = {}
        self._compiling: dict[StepGraph, HeadStart[Executable]] = {}
        self._last_run: Executable | None = None
        self._growth = GrowthWatch()
        self._held = HeldVariables()
        self.variables = self._held.arrays
        self.keeps_arrays = self.hosts.count == 1
        # A lone CPU does the host's work and the steps with the same cores.
        self.runs_ahead = self.device_kind != "cpu" or self.hosts.count > 1
        # Two steps at once could each wait in a collective for devices that the other has.
        self._one_at_a_time = threading.Lock()

    @property
    def device_kind(self) -> str:
        return self._mesh.devices.flat[0].device_kind

    def tracing(self, folder: str) -> AbstractContextManager[object]:
        """A context in which JAX's profiler writes a trace into `folder`."""
        return jax.profiler.trace(folder)

    def describe(self) -> str:
        hosts = f" on {self.hosts.count} hosts" if self.hosts.count > 1 else ""
        return f"{self._mesh.size} x {self.device_kind}{hosts}"

    def _new_executable(self, step: Step) -> Executable:
        """Lowers and compiles a step, without waiting for the other hosts."""
        return Executable(lower_with_cache(step), self._mesh)

    def compile(self, step: Step) -> Executable:
        """The compiled form of a step, made on first use. All hosts must call this together."""
        if step.graph in self._executables:
            return self._executables[step.graph]
        log.info("Compiling the %s step", step.name)
        begun = self._compiling.pop(step.graph, None)
        with _reporting_device_errors(step.name), self.hosts.deadline("compiling"):
            executable = begun.result() if begun else self._new_executable(step)
            # Collectives give up on a host that is still compiling.
            self.hosts.exchange("compiled")
        release_freed_memory()  # The compiler's is in pieces too small for a step's buffers.
        if self.device_kind == "cpu":
            check_step_fits(executable, self._local_devices)
        self._executables[step.graph] = executable
        return executable

    def expect(self, step: Step) -> None:
        """Starts to compile a step in the background."""
        # Hosts of GPUs compile together. A step with a recipe runs no code of the user's, which
        # might not expect another thread.
        is_new = step.graph not in self._executables and step.graph not in self._compiling
        if self.hosts.count == 1 and step.recipe and is_new:
            self._compiling[step.graph] = HeadStart(functools.partial(self._new_executable, step))

    def prepare(self, step: Step) -> None:
        """Compiles a step now, so that its first run need not wait for that."""
        self.compile(step)

    def initialize(self, variables: Sequence[Variable], seed: int) -> None:
        """Gives these variables their first values. Each device computes its own slices."""
        # An optimizer's zeros are not worth compiling for, where they need not be sent anywhere.
        if self.device_kind == "cpu" and all(type(x.initializer) is Constant for x in variables):
            self.restore(
                variables, functools.partial(_constant_part, {x.name: x for x in variables})
            )
        else:
            self.run(initial_values(self.placement, variables), {"seed": np.asarray(seed)})

    def restore(
        self, variables: Sequence[Variable], read: Callable[[str, Index], np.ndarray]
    ) -> None:
        """Sets these variables from `read(name, index)`, asking only for this host's slices."""
        self._held.forget(variable.name for variable in variables)

        # As stacks, so that a stage of a pipeline never holds the layers of another.
        held = itertools.chain(*with_whole_stacks(variables))
        specs = [array_spec(self.placement, x.name, x) for x in held]
        if self.device_kind == "cpu":
            check_weights_fit(specs, self.placement.mesh, self._local_devices)
        bytes_since_release = 0
        for spec in specs:
            with _reporting_device_errors("restoring"):
                self._held.put(spec, sharding(spec, self._mesh), read)
            bytes_since_release += spec.slice_bytes(self.placement.mesh) * self._local_devices
            if bytes_since_release >= _BYTES_BETWEEN_RELEASES:
                release_freed_memory()
                bytes_since_release = 0

    def snapshot(self, names: Collection[str] | None = None) -> list[Slice]:
        """Copies of the variables' slices that this host should save: all, or those of `names`."""
        return list(self._held.slices(names))

    def close(self) -> None:
        """Lets go of the variables and the compiled steps, and releases their memory."""
        self.variables.clear()
        self._executables.clear()
        for compiling in self._compiling.values():
            compiling.cancel()
        self._compiling.clear()
        self._last_run = None
        self.input_wait = InputWait()
        release_freed_memory()

    def whole_variables(self) -> dict[str, np.ndarray]:
        """A whole copy of each variable, by name. All hosts of the job must call this together."""
        return self._held.whole()

    def local_rows(self, batch_size: int) -> Sequence[int]:
        """The rows of a batch that this host's devices read, so that it need load no others."""
        split = self.placement.split([("batch", batch_size)])
        spec = ArraySpec("rows", (batch_size,), "int32", split)
        index_by_device = sharding(spec, self._mesh).addressable_devices_indices_map(spec.shape)
        rows: set[int] = set()
        for (row_slice,) in filter(None, index_by_device.values()):
            rows.update(range(batch_size)[row_slice])
        return sorted(rows)

    def _make_ready(self, step: Step) -> Executable:
        """Compiles a step, and stacks or unstacks the variables as it wants them.

        A step that loops over layers reads each weight of all of them as one stacked array.
        """
        executable = self.compile(step)
        set_without_being_read = step.updates.keys() - step.held.keys()
        self._held.forget(set_without_being_read)
        self._held.arrange(executable.variable_shardings)
        self._held.own(step.updates)
        if executable is not self._last_run:
            # One step seldom reuses another's freed buffers, so the two peaks would add up.
            release_freed_memory()
            self._last_run = executable
        return executable

    def call_keeping(self, step: Step, batch: Arrays, kept: dict[str, Any]) -> Arrays:
        """Runs a step whose updates stay on the devices, in `kept`. Threads take turns."""
        executable = self.compile(step)
        with self._one_at_a_time, _reporting_device_errors(step.name):
            self._held.arrange(executable.variable_shardings)
            outputs = executable(executable.inputs_from(batch, kept), self.variables, kept)
            jax.block_until_ready([kept[name] for name in itertools.islice(step.updates, 1)])
            return {name: np.asarray(x) for name, x in outputs.items()}

    @contextmanager
    def running(self, step: Step, batches: Iterable[Arrays]) -> Iterator[Advance]:
        """Compiles `step` if need be, and yields a function that runs it on more `batches`.

        A thread sends the batches to the devices ahead of time.
        """
        executable = self._make_ready(step)
        # The outputs of the steps that were started, which the devices may still be computing.
        pending: list[dict[str, jax.Array]] = []
        self.input_wait.is_idle = lambda: all(x.is_ready() for x in jax.tree.leaves(pending[-1:]))
        placed_batches = prefetched(map(executable.place, batches), self.input_wait)

        def advance(count: int, ahead: int = 0) -> list[Arrays]:
            """Gives the outputs of the next `count` steps, and leaves `ahead` more running."""
            if self.device_kind == "cpu" and not pending:
                self._growth.before_steps(executable.sizes.temp_size_in_bytes, self._local_devices)
            with _reporting_device_errors(step.name):
                for inputs in itertools.islice(
                    placed_batches, max(count + ahead - len(pending), 0)
                ):
                    if self.device_kind == "cpu" and len(pending) >= _MOST_STEPS_QUEUED_ON_A_CPU:
                        jax.block_until_ready(pending[-_MOST_STEPS_QUEUED_ON_A_CPU])
                    pending.append(executable(inputs, self.variables))
                outputs = jax.device_get(pending[:count])
            del pending[:count]
            self._growth.after_steps()
            return outputs

        with closing(placed_batches):
            yield advance
