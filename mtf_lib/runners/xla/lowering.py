"""Lowers a step once, for one core, so that build time does not grow with the mesh."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mtf_lib.compat.hlo import serialized_hlo
from mtf_lib.compat.tensorflow import mtf, tf, tf_xla
from mtf_lib.core.kernels import marking_with
from mtf_lib.core.layout import Axes, Placement
from mtf_lib.core.mesh_impl import LaidOut, PlacedMeshImpl
from mtf_lib.core.step import Step
from mtf_lib.core.variable import Variable
from mtf_lib.runners.xla.program import MARKER_PREFIX, ArraySpec, Program


def _marker(
    kernel: str,
    arguments: Sequence[tf.Tensor],
    results: Sequence[tf.TensorSpec],
    attributes: dict[str, Any],
) -> Sequence[tf.Tensor]:
    return tf_xla.custom_call_v2(
        MARKER_PREFIX + kernel, arguments, results, backend_config=json.dumps(attributes)
    )


class _OneCore(PlacedMeshImpl):
    """Computes one core's slices, and leaves a marker in the HLO for each collective."""

    LaidOutTensor = mtf.simd_mesh_impl.SimdMeshImpl.LaidOutTensor
    supports_control_dependencies = False

    def __init__(self, placement: Placement, core: tf.Tensor) -> None:
        super().__init__(placement)
        self._core = core

    def laid_out_pnum(self) -> LaidOut:
        return self.LaidOutTensor([self._core])

    def slicewise(self, fn: Callable[..., Any], *inputs: Any) -> LaidOut:
        return mtf.simd_mesh_impl.SimdMeshImpl.slicewise(self, fn, *inputs)

    def _collective(
        self, kernel: str, x: LaidOut, axes: Axes, dtype: tf.DType | None = None, **attributes: Any
    ) -> LaidOut:
        part = x.to_laid_out_tensor().one_slice
        shape, ways = part.shape.as_list(), self.placement.mesh.ways(axes)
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
        x = x.to_laid_out_tensor()
        dtype = self.sum_dtype(x.one_slice.dtype, mesh_axes)
        return self._collective(kernel, x, self.real_axes(mesh_axes), dtype, **attributes)

    def allreduce(self, x: LaidOut, mesh_axes: Sequence[int], reduction_fn_string: str) -> LaidOut:
        if not mesh_axes:
            return x
        # In one order, XLA can merge the all-reduces over the same devices.
        return self._reduce("all_reduce", x, sorted(mesh_axes), reduction=reduction_fn_string)

    def reduce_scatter(self, x: LaidOut, mesh_axis: int, split_axis: int) -> LaidOut:
        return self._reduce("reduce_scatter", x, [mesh_axis], split=split_axis)

    def allconcat(self, x: LaidOut, mesh_axis: int, concat_axis: int) -> LaidOut:
        return self._collective("all_gather", x, self.axis_groups[mesh_axis], join=concat_axis)

    def alltoall(self, x: LaidOut, mesh_axis: int, split_axis: int, concat_axis: int) -> LaidOut:
        axes = self.axis_groups[mesh_axis]
        return self._collective("all_to_all", x, axes, split=split_axis, join=concat_axis)

    def receive(self, x: LaidOut, mesh_axis: int, source_pcoord: Sequence[int | None]) -> LaidOut:
        # JAX numbers the devices of a permutation in the mesh's order of axes, not the group's.
        mesh = self.placement.mesh
        axes = tuple(sorted(self.axis_groups[mesh_axis], key=mesh.names.index))
        rank = [mesh.coordinate(device, axes) for device in self.device_groups([mesh_axis])[0]]
        pairs = [(rank[s], rank[t]) for t, s in enumerate(source_pcoord) if s is not None]
        if not pairs:
            return self.slicewise(tf.zeros_like, x)
        return self._collective("permute", x, axes, pairs=pairs)


def array_spec(placement: Placement, name: str, x: mtf.Tensor | Variable) -> ArraySpec:
    return ArraySpec(name, tuple(x.shape.to_integer_list), x.dtype.name, placement.split(x.shape))


def lower(step: Step) -> Program:
    placement = step.graph.placement

    def specs(tensors: Mapping[str, mtf.Tensor | Variable]) -> tuple[ArraySpec, ...]:
        return tuple(array_spec(placement, name, x) for name, x in tensors.items())

    def core_program(core: tf.Tensor, *parts: tf.Tensor) -> list[tf.Tensor]:
        mesh_impl = _OneCore(placement, core)
        slices = (mesh_impl.LaidOutTensor([part]) for part in parts)
        inputs = {name: next(slices) for name in step.inputs}
        variables = {name: next(slices) for name in step.held}
        with marking_with(_marker):
            outputs, updates = mesh_impl.lower(step, inputs, variables)
        return [x.one_slice for x in (*outputs.values(), *updates.values())]

    inputs, variables = specs(step.inputs), specs(step.held)
    signature = [tf.TensorSpec([], tf.int32)]
    signature += [tf.TensorSpec(x.slice_shape(placement.mesh), x.dtype) for x in inputs + variables]
    hlo = serialized_hlo(core_program, signature)
    return Program(
        step.name, placement.mesh, hlo, inputs, variables, specs(step.outputs), specs(step.updates)
    )
