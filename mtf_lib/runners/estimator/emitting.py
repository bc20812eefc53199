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
    if mesh.size != cores:
        raise UserError(
            f"Mesh '{mesh}' has {mesh.size} devices, but the TPU has {cores} cores, and the "
            "estimator runner uses them all."
        )


def first_value(variable: Variable, seed: int) -> tf.Tensor:
    """The whole of a variable's first value, which no layout changes."""
    mesh_impl = HostMeshImpl(Placement(), [""])
    inputs = {"seed": mesh_impl.LaidOutTensor([tf.constant(seed)])}
    _, values = mesh_impl.lower(initial_values(Placement(), [variable]), inputs, {})
    return values[variable.name].tensor_list[0]


@dataclass(frozen=True)
class Emitted:
    """A step's operations. Each variable is sliced on the devices, and has a whole master copy."""

    outputs: dict[str, tf.Tensor]
    update: tf.Operation
    masters: dict[str, tf.Variable]
    copy_to_devices: dict[str, tf.Operation]
    copy_to_masters: dict[str, tf.Operation]


def _as_upstream(variable: Variable, master: tf.Variable) -> SimpleNamespace:
    """What upstream's LaidOutVariable asks of an `mtf.Variable`."""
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


def emit(
    step: Step,
    inputs: Mapping[str, tf.Tensor],
    params: Mapping[str, Any],
    initial: Callable[[Variable], tf.Tensor],
) -> Emitted:
    """`inputs` are whole, as broadcast input gives them. `params` are the `model_fn`'s."""
    placement = step.graph.placement
    mesh_impl: HostMeshImpl | TpuMeshImpl
    hosts: Sequence[str] = [""]
    if params.get("use_tpu"):
        context = params["context"]
        check_cores(placement.mesh, context.num_replicas)
        mesh_impl = TpuMeshImpl(placement, context.device_assignment)
        mesh_impl.laid_out_pnum()  # It is made on first use, which must not be inside a loop.
        hosts = [context.tpu_host_placement_function(host_id=n) for n in range(context.num_hosts)]
    else:
        mesh_impl = HostMeshImpl(placement, host_devices(placement.mesh))

    masters, sliced = {}, {}
    for number, (name, variable) in enumerate(step.variables.items()):
        with mtf.utils.outside_all_rewrites(), tf1.device(hosts[number % len(hosts)]):
            with tf1.name_scope("first_value"):
                value = initial(variable)
            with tf1.get_default_graph().name_scope(None):  # Its name is its key in checkpoints.
                masters[name] = tf1.Variable(value, name=name, use_resource=True)
        sliced[name] = mesh_impl.SlicedVariable(_as_upstream(variable, masters[name]), mesh_impl)

    values = {
        name: mesh_impl.slicewise(lambda part: part.read_value(), x.laid_out_tensor)
        for name, x in sliced.items()
    }
    split = {name: mesh_impl.own_slices(inputs[name], x.shape) for name, x in step.inputs.items()}
    outputs, updates = mesh_impl.lower(step, split, values)
    with tf.control_dependencies([part for x in values.values() for part in x.tensor_list]):
        assignments = [
            part.assign(new, read_value=False)
            for name, x in updates.items()
            for part, new in zip(
                sliced[name].laid_out_tensor.tensor_list, x.tensor_list, strict=True
            )
        ]
    return Emitted(
        {name: x.tensor_list[0] for name, x in outputs.items()},
        tf.group(assignments),
        masters,
        {name: x.copy_master_to_slices for name, x in sliced.items()},
        {name: sliced[name].copy_slices_to_master for name in updates},
    )
