"""The `estimator` runner."""

import queue
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import NamedTuple

import numpy as np

from mtf_lib.checkpoint.slices import Index, Slice
from mtf_lib.cluster.hosts import Hosts, WatchedHost
from mtf_lib.cluster.settings import Cluster
from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.core.layout import DeviceMesh, Placement
from mtf_lib.core.step import Step
from mtf_lib.core.variable import Variable
from mtf_lib.runners.base import Advance, Arrays, Runner
from mtf_lib.runners.estimator.driver import Driver
from mtf_lib.runners.estimator.emitting import check_cores, first_value, host_devices
from mtf_lib.runners.estimator.estimators import Tpu, make_estimator, use_loops_of_version_1
from mtf_lib.runners.estimator.wiring import EVAL, PREDICT, Wiring
from mtf_lib.runners.prefetch import prefetched
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

# Protobuf's limit. A variable travels whole, in one message.
_MESSAGE_BYTES = 2**31


def connect(cluster: Cluster) -> Hosts:
    """The `Hosts` object of a job under the estimator runner, which is always one process.

    With a TPU, it has a watchdog that ends the process if a call to the TPU hangs.
    """
    if cluster.coordinator:
        raise UserError(
            "The estimator runner is one process that drives a whole TPU. Name the TPU with "
            "--tpu, or use --runner xla for many hosts."
        )
    return WatchedHost(cluster.stall_timeout) if cluster.tpu else Hosts()


def start(
    mesh: DeviceMesh | None,
    place: Callable[[DeviceMesh], Placement],
    cluster: Cluster,
    hosts: Hosts,
) -> "EstimatorRunner":
    """Finds the devices, and makes the runner. With no mesh, they all split the batch.

    `place` gives the layout of tensors once the mesh is known. `cluster` names the TPU, if any, and
    `hosts` is what `connect` returned.
    """
    tpu = Tpu.find(cluster) if cluster.tpu else None
    if tpu:
        with hosts.deadline("connecting to the TPU"):
            device_count = tpu.count_cores()
    else:
        device_count = len(tf.config.get_visible_devices("GPU")) or 1
    mesh = mesh or DeviceMesh((("batch", device_count),))
    if tpu:
        check_cores(mesh, device_count)
    return EstimatorRunner(place(mesh), hosts, tpu, cluster.iterations_per_loop)


def _check_sendable(variables: Iterable[Variable]) -> None:
    """Refuses a variable that is too large for one message to a remote TPU."""
    for variable in variables:
        if variable.shape.size * variable.dtype.size >= _MESSAGE_BYTES:
            raise UserError(
                f"The variable '{variable.name}' takes 2 GiB or more, which the estimator runner "
                "cannot send to a remote TPU. Use --runner xla."
            )


class _OpenCall(NamedTuple):
    """A step whose Estimator stays running between calls, and the queue that feeds it."""

    step: Step
    batches: queue.SimpleQueue[Arrays]
    advance: Advance


class EstimatorRunner(Runner):
    """Runs each step in a TPUEstimator of its own, on a TPU, on GPUs or on the CPU.

    Between steps of different kinds, the variables rest whole on this host.
    """

    def __init__(
        self,
        placement: Placement,
        hosts: Hosts | None = None,
        tpu: Tpu | None = None,
        iterations_per_loop: int = 100,
    ) -> None:
        """Chooses the `tpu` if given, else GPUs or the CPU. An Estimator starts only with a step.

        `iterations_per_loop` is how many steps a TPU runs at once. `placement` is the mesh, and how
        tensors are split over it.
        """
        super().__init__(placement, hosts)
        use_loops_of_version_1()
        self._tpu = tpu
        if tpu:
            self._kind = "TPU core"
        elif any(host_devices(placement.mesh)):
            self._kind = "GPU"
        else:
            self._kind = "cpu"
        self._values: dict[str, np.ndarray] = {}
        self._driver: Driver | None = None
        self._open_call: _OpenCall | None = None
        self._kept_open = ExitStack()
        self.min_steps_at_once = iterations_per_loop if tpu else 1

    @property
    def device_kind(self) -> str:
        """The GPU's own name if TensorFlow knows it, and else 'GPU', 'TPU core' or 'cpu'."""
        gpus = tf.config.get_visible_devices("GPU") if self._kind == "GPU" else []
        details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
        return details.get("device_name", self._kind)

    def tracing(self, folder: str) -> AbstractContextManager[object]:
        """A context in which TensorFlow's profiler writes a trace into `folder`."""
        return tf.profiler.experimental.Profile(folder)

    def describe(self) -> str:
        return f"{self.placement.mesh.size} x {self._kind}, through TPUEstimator"

    def initialize(self, variables: Sequence[Variable], seed: int) -> None:
        """Computes each variable's first value whole, on this host's CPU, and keeps it here."""
        log.info("Initializing the variables")
        self._end_call()
        for variable in variables:
            with tf.Graph().as_default(), tf.device("/CPU:0"), tf1.Session() as session:
                self._values[variable.name] = np.asarray(session.run(first_value(variable, seed)))

    def restore(
        self, variables: Sequence[Variable], read: Callable[[str, Index], np.ndarray]
    ) -> None:
        """Reads each variable whole, by `read(name, index)`, and keeps it on this host."""
        self._end_call()  # Its Estimator would go on with the old values.
        for variable in variables:
            everything = (slice(None),) * variable.shape.ndims
            self._values[variable.name] = read(variable.name, everything)

    def snapshot(self, names: Collection[str] | None = None) -> list[Slice]:
        """Each variable, or each of `names`, as one whole slice.

        It may be fetched from the devices.
        """
        if self._driver:
            with self.hosts.deadline("fetching the variables"):
                self._driver.fetch_variables()
        return [
            Slice(name, value.shape, start=(0,) * value.ndim, value=value)
            for name, value in self._values.items()
            if names is None or name in names
        ]

    @contextmanager
    def running(self, step: Step, batches: Iterable[Arrays]) -> Iterator[Advance]:
        """Starts `step` in an Estimator, and yields a function that runs it on more `batches`."""
        self._end_call()
        wiring = Wiring(step)
        if wiring.mode == PREDICT:  # Its loop on the TPU ends only with the input.
            batches = list(batches)
            wiring = Wiring(step, len(batches))
        ready_batches = prefetched(iter(batches), self.input_wait, depth=1 + self.min_steps_at_once)
        with closing(ready_batches), self._driving(wiring, ready_batches) as advance:
            yield advance

    def call(self, step: Step, batch: Arrays) -> Arrays:
        """Runs a step that updates nothing, and leaves its Estimator running for the next call.

        It runs in the mode for evaluation, since a prediction wants all its input beforehand.
        """
        if self._open_call is None or self._open_call.step is not step:
            self._end_call()
            batches: queue.SimpleQueue[Arrays] = queue.SimpleQueue()
            driving = self._driving(Wiring(step, mode=EVAL), iter(batches.get, None))
            self._open_call = _OpenCall(step, batches, self._kept_open.enter_context(driving))
        self._open_call.batches.put(batch)
        (outputs,) = self._open_call.advance(1)
        return outputs

    def _end_call(self) -> None:
        """Stops the Estimator that `call` has left running, if there is one."""
        self._open_call = None
        self._kept_open.close()

    def close(self) -> None:
        """Ends any step that was kept ready, and lets go of the variables."""
        self._end_call()
        self._values.clear()

    @contextmanager
    def _driving(self, wiring: Wiring, batches: Iterator[Arrays]) -> Iterator[Advance]:
        """Runs an Estimator for a step during the block, and then takes the variables back.

        `wiring` has the step's `input_fn` and `model_fn`. The block gets a function that runs the
        step on a number of `batches`, and returns their outputs.
        """
        if self._tpu and self._tpu.workers:
            _check_sendable(wiring.step.variables.values())
        log.info("Building the %s step", wiring.step.name)
        # On a TPU, this switch also decides whether float32 is multiplied as bfloat16.
        is_fast = wiring.step.graph.precision.fast_float32
        tf.config.experimental.enable_tensor_float_32_execution(is_fast)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            estimator = make_estimator(wiring.model_fn, self._tpu, self.min_steps_at_once, scratch)
            loop_size = self.min_steps_at_once if self._tpu else None
            driver = Driver(estimator, wiring, batches, self._values, loop_size)
            self._driver = driver
            driver.start()
            try:
                yield driver.advance
                with self.hosts.deadline(f"ending {wiring.step.name}"):
                    driver.fetch_variables()
                    driver.stop(wait=True)
            finally:
                driver.stop(wait=False)
                self._driver = None
