"""Lowers a step once, for one core, so that build time does not grow with the mesh."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from mtf_lib.compat.hlo import serialized_hlo
from mtf_lib.compat.tensorflow import mtf, tf, tf_xla
from mtf_lib.core.kernels import marking_with
from mtf_lib.core.layout import Axes, Placement
from mtf_lib.core.mesh_impl import LaidOut, PlacedMeshImpl
from mtf_lib.core.step import Step
from mtf_lib.core.subgraph import Subgraph, Tensors
from mtf_lib.core.variable import Variable
from mtf_lib.runners.xla.program import MARKER_PREFIX, ROUTINE, ArraySpec, Program
from mtf_lib.runners.xla.routines import SharedRoutines


def _marker(
    kernel: str,
    arguments: Sequence[tf.Tensor],
    results: Sequence[tf.TensorSpec],
    attributes: dict[str, Any],
) -> Sequence[tf.Tensor]:
    """Emits a custom call that names a kernel. `inlining.py` later puts the kernel in its place.

    `results` are the shapes and types that the kernel returns, and `attributes` its keyword
    arguments.
    """
    return tf_xla.custom_call_v2(
        MARKER_PREFIX + kernel, arguments, results, backend_config=json.dumps(attributes)
    )


def _slice_specs(
    placement: Placement, tensors: Iterable[mtf.Tensor | Variable]
) -> list[tf.TensorSpec]:
    """The shape and the type of one core's slice of each tensor."""
    return [tf.TensorSpec(placement.slice_shape(x.shape), x.dtype) for x in tensors]


class _OneCore(PlacedMeshImpl):
    """Computes one core's slices, and leaves a marker in the HLO for each collective."""

    LaidOutTensor = mtf.simd_mesh_impl.SimdMeshImpl.LaidOutTensor
    supports_control_dependencies = False

    def __init__(self, placement: Placement, core: tf.Tensor) -> None:
        """Sets up a mesh implementation that emits the operations of a single core.

        `placement` is the mesh, and how tensors are split over it. `core` is a scalar tensor: the
        number of the core that runs the program.
        """
        super().__init__(placement)
        self._core = core

    def call_routine(
        self, number: int, arguments: Sequence[LaidOut], outputs: Tensors
    ) -> list[LaidOut]:
        """Emits the marker that calls one of the program's routines, which computes `outputs`."""
        parts = [x.to_laid_out_tensor().one_slice for x in arguments]
        specs = _slice_specs(self.placement, outputs)
        results = _marker(ROUTINE, [self._core, *parts], specs, {"number": number})
        return [self.LaidOutTensor([part]) for part in results]

    def laid_out_pnum(self) -> LaidOut:
        """This core's number in the mesh, which is an argument of the program."""
        return self.LaidOutTensor([self._core])

    def slicewise(self, fn: Callable[..., Any], *inputs: Any) -> LaidOut:
        """Applies a TensorFlow function to this core's slices of the inputs."""
        return mtf.simd_mesh_impl.SimdMeshImpl.slicewise(self, fn, *inputs)

    def _collective(
        self, kernel: str, x: LaidOut, axes: Axes, dtype: tf.DType | None = None, **attributes: Any
    ) -> LaidOut:
        """Emits the marker of a collective over the mesh axes `axes`, which sends `x` as `dtype`.

        The attributes `split` and `join` name the dimensions that it shrinks and grows. A marker is
        a custom call, which the JAX collective named `kernel` later replaces.
        """
        part = x.to_laid_out_tensor().one_slice
        shape = part.shape.as_list()
        ways = self.placement.mesh.ways(axes)
        if "split" in attributes:
            shape[attributes["split"]] //= ways
        if "join" in attributes:
            shape[attributes["join"]] *= ways
        sent = tf.cast(part, dtype or part.dtype)
        (result,) = _marker(
            kernel, [sent], [tf.TensorSpec(shape, sent.dtype)], {"axes": axes, **attributes}
        )
        return self.LaidOutTensor([tf.cast(result, part.dtype)])

    def _reduce(
        self, kernel: str, x: LaidOut, mesh_axes: Sequence[int], **attributes: Any
    ) -> LaidOut:
        """Reduces `x` over `mesh_axes`, in a type wide enough for the sum.

        It emits a custom call, which the JAX collective named `kernel` later replaces, with
        `attributes` as its keyword arguments.
        """
        x = x.to_laid_out_tensor()
        dtype = self.sum_dtype(x.one_slice.dtype, mesh_axes)
        return self._collective(kernel, x, self.real_axes(mesh_axes), dtype, **attributes)

    def allreduce(self, x: LaidOut, mesh_axes: Sequence[int], reduction_fn_string: str) -> LaidOut:
        """Reduces `x` over the devices along `mesh_axes`, so that each has the whole result."""
        if not mesh_axes:
            return x
        # In one order, XLA can merge the all-reduces over the same devices.
        return self._reduce("all_reduce", x, sorted(mesh_axes), reduction=reduction_fn_string)

    def reduce_scatter(self, x: LaidOut, mesh_axis: int, split_axis: int) -> LaidOut:
        """Sums `x` over a mesh axis, and leaves each device its part along `split_axis`."""
        return self._reduce("reduce_scatter", x, [mesh_axis], split=split_axis)

    def allconcat(self, x: LaidOut, mesh_axis: int, concat_axis: int) -> LaidOut:
        """Joins the slices of the devices on a mesh axis along `concat_axis`: an all-gather."""
        return self._collective("all_gather", x, self.axis_groups[mesh_axis], join=concat_axis)

    def alltoall(self, x: LaidOut, mesh_axis: int, split_axis: int, concat_axis: int) -> LaidOut:
        """An all-to-all over a mesh axis: `x` gets split on `split_axis`, not on `concat_axis`."""
        axes = self.axis_groups[mesh_axis]
        return self._collective("all_to_all", x, axes, split=split_axis, join=concat_axis)

    def receive(self, x: LaidOut, mesh_axis: int, source_pcoord: Sequence[int | None]) -> LaidOut:
        """Gives device i along a mesh axis the slice of device `source_pcoord[i]`, or zeros."""
        # JAX numbers the devices of a permutation in the mesh's order of axes, not the group's.
        mesh = self.placement.mesh
        axes = tuple(sorted(self.axis_groups[mesh_axis], key=mesh.names.index))
        group, *_ = self.device_groups([mesh_axis])
        jax_numbers = [mesh.coordinate(device, axes) for device in group]
        pairs = [
            (jax_numbers[source], jax_numbers[target])
            for target, source in enumerate(source_pcoord)
            if source is not None
        ]
        if not pairs:
            return self.slicewise(tf.zeros_like, x)
        return self._collective("permute", x, axes, pairs=pairs)


def array_spec(placement: Placement, name: str, x: mtf.Tensor | Variable) -> ArraySpec:
    """Describes a tensor or a variable as plain data: its shape, its type and its split."""
    return ArraySpec(name, tuple(x.shape.to_integer_list), x.dtype.name, placement.split(x.shape))


def lower(step: Step, kernels: bool = True) -> Program:
    """Turns a step into the HLO program that each core runs on its own slices.

    Without `kernels`, every operation takes its plain form.
    """
    placement = step.graph.placement

    def specs(tensors: Mapping[str, mtf.Tensor | Variable]) -> tuple[ArraySpec, ...]:
        return tuple(array_spec(placement, name, x) for name, x in tensors.items())

    def as_hlo(
        fn: Callable[[_OneCore, list[LaidOut]], list[LaidOut]],
        arguments: Iterable[mtf.Tensor | Variable],
    ) -> bytes:
        """The HLO of a function of one core's slices. Its first argument is the core's number."""

        def on_core(core: tf.Tensor, *parts: tf.Tensor) -> list[tf.Tensor]:
            mesh_impl = _OneCore(placement, core)
            with marking_with(_marker) if kernels else nullcontext():
                results = fn(mesh_impl, [mesh_impl.LaidOutTensor([part]) for part in parts])
            return [x.one_slice for x in results]

        core_number = tf.TensorSpec([], tf.int32)
        return serialized_hlo(on_core, [core_number, *_slice_specs(placement, arguments)])

    def whole_step(mesh_impl: _OneCore, slices: list[LaidOut]) -> list[LaidOut]:
        """One core's outputs and updates, from its slices of the inputs and then the variables."""
        inputs = dict(zip(step.inputs, slices, strict=False))
        variables = dict(zip(step.held, slices[len(inputs) :], strict=True))
        outputs, updates = mesh_impl.lower(step, inputs, variables, shared.graph)
        return [*outputs.values(), *updates.values()]

    def routine_hlo(body: Subgraph) -> bytes:
        return as_hlo(lambda core, parts: core.lower_subgraph(step.graph, body, parts), body.inputs)

    shared = SharedRoutines(step)
    return Program(
        step.name,
        placement.mesh,
        as_hlo(whole_step, [*step.inputs.values(), *step.held.values()]),
        inputs=specs(step.inputs),
        variables=specs(step.held),
        outputs=specs(step.outputs),
        updates=specs(step.updates),
        fast_float32=step.graph.precision.fast_float32,
        routines=tuple(map(routine_hlo, shared.bodies)),
    )
