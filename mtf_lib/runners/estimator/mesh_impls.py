"""Upstream's two mesh implementations, taught our layouts and made exact."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import Placement
from mtf_lib.core.mesh_impl import LaidOut, PlacedMeshImpl

_Placement = mtf.placement_mesh_impl.PlacementMeshImpl
_Simd = mtf.simd_mesh_impl.SimdMeshImpl


class _WithMasters(PlacedMeshImpl):
    """Cuts a whole master copy into the devices' slices, and joins them again."""

    def make_slices(self, tf_tensor: tf.Tensor, tensor_shape: mtf.Shape) -> list[tf.Tensor]:
        size = self.slice_shape(tensor_shape)
        begins = [tuple(self.slice_begin(tensor_shape, pnum)) for pnum in range(self.size)]
        whole = tf.convert_to_tensor(tf_tensor)
        distinct = {x: tf.slice(whole, x, size) if x else whole for x in set(begins)}
        return [distinct[begin] for begin in begins]

    def combine_slices(
        self, slices: Sequence[tf.Tensor], tensor_shape: mtf.Shape, device: str | None = None
    ) -> tf.Tensor:
        parts = {tuple(self.slice_begin(tensor_shape, n)): x for n, x in enumerate(slices)}
        with tf.device(device):
            for axis in reversed(range(tensor_shape.ndims)):
                rows: dict[tuple[int, ...], list[tf.Tensor]] = {}
                for begin in sorted(parts):
                    rows.setdefault(begin[:-1], []).append(parts[begin])
                parts = {begin: tf.concat(row, axis) for begin, row in rows.items()}
        return parts[()]


class HostMeshImpl(_WithMasters, _Placement):  # type: ignore[misc, valid-type]
    """Emits every operation once for each CPU or GPU device."""

    SlicedVariable = _Placement.LaidOutVariable

    def __init__(self, placement: Placement, devices: Sequence[str]) -> None:
        _Placement.__init__(self, [], [], list(devices))
        _WithMasters.__init__(self, placement)

    def _collective_with_groups(
        self, x: LaidOut, mesh_axes: Sequence[int], collective: Callable[..., Any]
    ) -> LaidOut:
        if not mesh_axes:
            return x
        parts = x.to_laid_out_tensor().tensor_list
        results: dict[int, tf.Tensor] = {}
        for group in self.device_groups(mesh_axes):
            devices = [self.devices[pnum] for pnum in group]
            found = collective([parts[pnum] for pnum in group], devices)
            results.update(zip(group, found, strict=True))
        return self.LaidOutTensor([results[pnum] for pnum in range(self.size)])


def _snake(coordinates: np.ndarray) -> list[int]:
    """The order of a walk through a grid in which each move is to a neighbour."""
    sizes, places = coordinates.max(0) + 1, np.zeros(len(coordinates), np.int64)
    for size, column in zip(sizes, coordinates.T, strict=True):
        places = places * size + np.where(places % 2, size - 1 - column, column)
    return np.argsort(places).tolist()


class TpuMeshImpl(_WithMasters, _Simd):  # type: ignore[misc, valid-type]
    """One core's operations, for TPUEstimator to replicate.

    Upstream's rounds float32 to bfloat16 in `alltoall`, adds integers as float32, and gathers by
    a product that turns an infinity into NaN.
    """

    SlicedVariable = _Simd.LaidOutVariable

    def __init__(self, placement: Placement, assignment: Any) -> None:
        # Devices that are neighbours along the busiest axis become neighbours on the torus.
        mesh = placement.mesh
        cores = _snake(np.asarray(assignment.core_assignment)[:, 0])
        order = placement.axes_by_traffic
        replicas = [cores[mesh.coordinate(pnum, order)] for pnum in range(mesh.size)]
        _WithMasters.__init__(self, placement)
        _Simd.__init__(self, self.shape, [], None, assignment, replicas)

    def _create_group_assignment(self, mesh_axes: Sequence[int]) -> list[list[int]]:
        return [list(map(self.l2p, group)) for group in self.device_groups(mesh_axes)]

    def allreduce(self, x: LaidOut, mesh_axes: Sequence[int], reduction_fn_string: str) -> LaidOut:
        if not mesh_axes:
            return x
        part, groups = x.to_laid_out_tensor().one_slice, self._create_group_assignment(mesh_axes)
        if reduction_fn_string != "SUM":
            stacked = self._gather(part[None], groups, 0)
            return self.LaidOutTensor([mtf.reduction_fn(reduction_fn_string)(stacked, 0)])
        terms = tf.cast(part, self.sum_dtype(part.dtype, mesh_axes))
        total = tf.raw_ops.CrossReplicaSum(input=terms, group_assignment=groups)
        return self.LaidOutTensor([tf.cast(total, part.dtype)])

    @staticmethod
    def _exchange(part: tf.Tensor, groups: list[list[int]], split: int, join: int) -> tf.Tensor:
        return tf.raw_ops.AllToAll(
            input=part,
            group_assignment=groups,
            concat_dimension=join,
            split_dimension=split,
            split_count=len(groups[0]),
        )

    def _gather(self, part: tf.Tensor, groups: list[list[int]], join: int) -> tf.Tensor:
        copies = tf.broadcast_to(part, [len(groups[0]), *part.shape])
        return self._exchange(copies, groups, 0, join + 1)[0]

    def allconcat(self, x: LaidOut, mesh_axis: int, concat_axis: int) -> LaidOut:
        part, groups = x.to_laid_out_tensor().one_slice, self._create_group_assignment([mesh_axis])
        return self.LaidOutTensor([self._gather(part, groups, concat_axis)])

    def alltoall(self, x: LaidOut, mesh_axis: int, split_axis: int, concat_axis: int) -> LaidOut:
        part, groups = x.to_laid_out_tensor().one_slice, self._create_group_assignment([mesh_axis])
        return self.LaidOutTensor([self._exchange(part, groups, split_axis, concat_axis)])

    def receive(self, x: LaidOut, mesh_axis: int, source_pcoord: Sequence[int | None]) -> LaidOut:
        part = x.to_laid_out_tensor().one_slice
        pairs = [
            [group[source], target]
            for group in self._create_group_assignment([mesh_axis])
            for source, target in zip(source_pcoord, group, strict=True)
            if source is not None
        ]
        if not pairs:
            return self.LaidOutTensor([tf.zeros_like(part)])
        sent = tf.cast(part, tf.int32) if part.dtype == tf.bool else part
        received = tf.raw_ops.CollectivePermute(input=sent, source_target_pairs=pairs)
        return self.LaidOutTensor([tf.cast(received, part.dtype)])
