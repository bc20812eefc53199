"""Emits a step into the graph of an Estimator's `model_fn`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.core.layout import DeviceMesh, Placement
from mtf_lib.core.step import Step
from mtf_lib.core.variable import Variable
from mtf_lib.core.variables import initial_values
from mtf_lib.runners.estimator.mesh_impls import HostMeshImpl, TpuMeshImpl
from mtf_lib.system.errors import UserError


def host_devices(mesh: DeviceMesh) -> list[str]:
    """A GPU for each device of the mesh. With no GPU, the CPU stands in for all of them."""
    gpus = len(tf.config.get_visible_devices("GPU"))
    if 0 < gpus < mesh.size:
        raise UserError(f"Mesh '{mesh}' needs {mesh.size} devices, but there are {gpus} GPUs.")
    return [f"/device:GPU:{number}" if gpus else "" for number in range(mesh.size)]


def check_cores(mesh: DeviceMesh, cores: int) -> None:
    """Refuses a mesh that does not have exactly as many devices as the TPU has cores."""
    if mesh.size != cores:
        raise UserError(
            f"Mesh '{mesh}' has {mesh.size} devices, but the TPU has {cores} cores, and the "
            "estimator runner uses them all."
        )


def first_value(variable: Variable, seed: int) -> tf.Tensor:
    """A tensor with a variable's initial value for this `seed`, unsplit.

    The value is the same however the variable is later split over devices.
    """
    mesh_impl = HostMeshImpl(Placement(), [""])
    inputs = {"seed": mesh_impl.LaidOutTensor([tf.constant(seed)])}
    _, values = mesh_impl.lower(initial_values(Placement(), [variable]), inputs, {})
    return values[variable.name].tensor_list[0]


@dataclass(frozen=True)
class Emitted:
    """The TensorFlow operations of a step.

    Attributes:
        update: Assigns the step's new values to the variables' slices on the devices.
        masters: A whole copy of each variable on a host, through which it is loaded and saved.
        copy_to_devices: For each variable, the operation that slices its master onto the devices.
        copy_to_masters: The reverse, for each variable that the step updates.
    """

    outputs: dict[str, tf.Tensor]
    update: tf.Operation
    masters: dict[str, tf.Variable]
    copy_to_devices: dict[str, tf.Operation]
    copy_to_masters: dict[str, tf.Operation]


def _as_mtf_variable(variable: Variable, master: tf.Variable) -> SimpleNamespace:
    """A stand-in for an `mtf.Variable`, with all that upstream's `LaidOutVariable` asks of one.

    `master` is the variable's whole copy on a host, from which the devices' slices are loaded.
    """
    return SimpleNamespace(
        name=variable.name,
        outputs=[variable],
        trainable=False,
        slice_dtype=variable.dtype,
        master_dtype=variable.dtype,
        master_device=master.device,
        get_master=lambda: master,
        assign_to_master=lambda value: master.assign(value, read_value=False),
    )


def _mesh_impl_and_hosts(
    placement: Placement, params: Mapping[str, Any]
) -> tuple[HostMeshImpl | TpuMeshImpl, Sequence[str]]:
    """The mesh implementation for a `model_fn`'s devices, and the hosts that can hold masters.

    Masters are the variables' whole copies. `placement` says how tensors are split over the mesh,
    and `params` are those that the Estimator gave to the `model_fn`.
    """
    if not params.get("use_tpu"):
        return HostMeshImpl(placement, host_devices(placement.mesh)), [""]
    context = params["context"]
    check_cores(placement.mesh, context.num_replicas)
    mesh_impl = TpuMeshImpl(placement, context.device_assignment)
    mesh_impl.laid_out_pnum()  # It is made on first use, which must not be inside a loop.
    hosts = [context.tpu_host_placement_function(host_id=host) for host in range(context.num_hosts)]
    return mesh_impl, hosts


def _make_master(
    variable: Variable, host: str, initial: Callable[[Variable], tf.Tensor]
) -> tf.Variable:
    """Creates a variable's whole copy on a host, outside the computation that a TPU replicates.

    The devices' slices are loaded and saved through it. `initial` makes its first value.
    """
    with mtf.utils.outside_all_rewrites(), tf1.device(host):
        with tf1.name_scope("first_value"):
            value = initial(variable)
        with tf1.get_default_graph().name_scope(None):  # Its name is its key in checkpoints.
            return tf1.Variable(value, name=variable.name, use_resource=True)


def emit(
    step: Step,
    inputs: Mapping[str, tf.Tensor],
    params: Mapping[str, Any],
    initial: Callable[[Variable], tf.Tensor],
) -> Emitted:
    """Adds a step and its variables to the current TensorFlow graph.

    Args:
        inputs: Whole tensors, as broadcast input gives them.
        params: Those that the Estimator gave to the `model_fn`.
        initial: Makes the first value of a variable.
    """
    mesh_impl, hosts = _mesh_impl_and_hosts(step.graph.placement, params)
    masters = {}
    sliced = {}
    for number, (name, variable) in enumerate(step.variables.items()):
        masters[name] = _make_master(variable, hosts[number % len(hosts)], initial)
        sliced[name] = mesh_impl.SlicedVariable(
            _as_mtf_variable(variable, masters[name]), mesh_impl
        )

    old_values = {
        name: mesh_impl.slicewise(lambda part: part.read_value(), variable.laid_out_tensor)
        for name, variable in sliced.items()
    }
    input_slices = {
        name: mesh_impl.own_slices(inputs[name], x.shape) for name, x in step.inputs.items()
    }
    outputs, new_values = mesh_impl.lower(step, input_slices, old_values)

    reads = [part for value in old_values.values() for part in value.tensor_list]
    assignments = []
    with tf.control_dependencies(reads):  # Nothing is overwritten until all has been read.
        for name, new_value in new_values.items():
            parts = sliced[name].laid_out_tensor.tensor_list
            for part, new_part in zip(parts, new_value.tensor_list, strict=True):
                assignments.append(part.assign(new_part, read_value=False))
    return Emitted(
        # An output is whole on every device, so the first device's will do.
        outputs={name: x.tensor_list[0] for name, x in outputs.items()},
        update=tf.group(assignments),
        masters=masters,
        copy_to_devices={name: variable.copy_master_to_slices for name, variable in sliced.items()},
        copy_to_masters={name: sliced[name].copy_slices_to_master for name in new_values},
    )
