"""Upstream's two mesh implementations, taught our layouts and made exact.

As in upstream, `pnum` is the number of a device in the mesh.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import Placement
from mtf_lib.core.mesh_impl import LaidOut, PlacedMeshImpl

_UpstreamHostImpl = mtf.placement_mesh_impl.PlacementMeshImpl
_UpstreamTpuImpl = mtf.simd_mesh_impl.SimdMeshImpl


class _WithMasters(PlacedMeshImpl):
    """Cuts a whole master copy into the devices' slices, and joins them again."""

    def make_slices(self, tf_tensor: tf.Tensor, tensor_shape: mtf.Shape) -> list[tf.Tensor]:
        """Each device's slice of a whole tensor. Devices with the same slice share an operation."""
        size = self.slice_shape(tensor_shape)
        begins = [tuple(self.slice_begin(tensor_shape, pnum)) for pnum in range(self.size)]
        whole = tf.convert_to_tensor(tf_tensor)
        if not tensor_shape.ndims:
            return [whole] * self.size
        slice_at = {begin: tf.slice(whole, begin, size) for begin in set(begins)}
        return [slice_at[begin] for begin in begins]

    def combine_slices(
        self, slices: Sequence[tf.Tensor], tensor_shape: mtf.Shape, device: str | None = None
    ) -> tf.Tensor:
        """Joins the devices' slices into a whole tensor, one dimension at a time from the last."""
        parts = {tuple(self.slice_begin(tensor_shape, pnum)): x for pnum, x in enumerate(slices)}
        with tf.device(device):
            for axis in reversed(range(tensor_shape.ndims)):
                rows: dict[tuple[int, ...], list[tf.Tensor]] = {}
                for begin in sorted(parts):
                    rows.setdefault(begin[:-1], []).append(parts[begin])
                parts = {begin: tf.concat(row, axis) for begin, row in rows.items()}
        return parts[()]


class HostMeshImpl(_WithMasters, _UpstreamHostImpl):  # type: ignore[misc, valid-type]
    """Emits every operation once for each CPU or GPU device."""

    SlicedVariable = _UpstreamHostImpl.LaidOutVariable

    def __init__(self, placement: Placement, devices: Sequence[str]) -> None:
        """Sets up a mesh implementation for the CPUs or GPUs that `devices` names.

        `placement` is the mesh, and how tensors are split over it.
        """
        _UpstreamHostImpl.__init__(self, [], [], list(devices))
        _WithMasters.__init__(self, placement)

    def _collective_with_groups(
        self, x: LaidOut, mesh_axes: Sequence[int], collective: Callable[..., Any]
    ) -> LaidOut:
        """Calls `collective(slices, devices)` for each group of devices along `mesh_axes`."""
        if not mesh_axes:
            return x
        parts = x.to_laid_out_tensor().tensor_list
        results: dict[int, tf.Tensor] = {}
        for group in self.device_groups(mesh_axes):
            devices = [self.devices[pnum] for pnum in group]
            group_results = collective([parts[pnum] for pnum in group], devices)
            results.update(zip(group, group_results, strict=True))
        return self.LaidOutTensor([results[pnum] for pnum in range(self.size)])


def _snake(coordinates: np.ndarray) -> list[int]:
    """Orders the points of a grid so that each is a neighbour of the one before.

    `coordinates` is [points, dimensions]. The walk goes along the last dimension, and turns back
    at each end.
    """
    sizes = coordinates.max(axis=0) + 1
    positions = np.zeros(len(coordinates), np.int64)
    for size, coordinate in zip(sizes, coordinates.T, strict=True):
        goes_backwards = positions % 2 == 1
        positions = positions * size + np.where(goes_backwards, size - 1 - coordinate, coordinate)
    return np.argsort(positions).tolist()


class TpuMeshImpl(_WithMasters, _UpstreamTpuImpl):  # type: ignore[misc, valid-type]
    """One core's operations, for TPUEstimator to replicate.

    Upstream's rounds float32 to bfloat16 in `alltoall`, adds integers as float32, and gathers by
    a product that turns an infinity into NaN.
    """

    SlicedVariable = _UpstreamTpuImpl.LaidOutVariable

    def __init__(self, placement: Placement, assignment: Any) -> None:
        """Maps each device of the mesh to a core of the TPU's `assignment`.

        `placement` is the mesh, and how tensors are split over it. `assignment` is TensorFlow's
        `DeviceAssignment`.
        """
        # Devices that are neighbours along the busiest axis become neighbours on the torus.
        mesh = placement.mesh
        core_coordinates = np.asarray(assignment.core_assignment)[:, 0]  # A replica has one core.
        cores = _snake(core_coordinates)
        order = placement.axes_by_traffic
        replicas = [cores[mesh.coordinate(pnum, order)] for pnum in range(mesh.size)]
        _WithMasters.__init__(self, placement)
        _UpstreamTpuImpl.__init__(self, self.shape, [], None, assignment, replicas)

    def _create_group_assignment(self, mesh_axes: Sequence[int]) -> list[list[int]]:
        """The groups of devices along `mesh_axes`, by the TPU's numbers for its replicas."""
        return [list(map(self.l2p, group)) for group in self.device_groups(mesh_axes)]

    def allreduce(self, x: LaidOut, mesh_axes: Sequence[int], reduction_fn_string: str) -> LaidOut:
        """Reduces over devices. A TPU can only sum, so a maximum or minimum gathers first."""
        if not mesh_axes:
            return x
        part = x.to_laid_out_tensor().one_slice
        groups = self._create_group_assignment(mesh_axes)
        if reduction_fn_string != "SUM":
            stacked = self._all_gather(part[None], groups, join=0)
            return self.LaidOutTensor([mtf.reduction_fn(reduction_fn_string)(stacked, 0)])
        terms = tf.cast(part, self.sum_dtype(part.dtype, mesh_axes))
        total = tf.raw_ops.CrossReplicaSum(input=terms, group_assignment=groups)
        return self.LaidOutTensor([tf.cast(total, part.dtype)])

    @staticmethod
    def _all_to_all(part: tf.Tensor, groups: list[list[int]], split: int, join: int) -> tf.Tensor:
        """Cuts `part` along `split` among its group, and joins what arrives along `join`.

        `part` is this core's slice, `groups` lists the replicas that exchange with each other, and
        `split` and `join` are axes of `part`.
        """
        return tf.raw_ops.AllToAll(
            input=part,
            group_assignment=groups,
            concat_dimension=join,
            split_dimension=split,
            split_count=len(groups[0]),
        )

    def _all_gather(self, part: tf.Tensor, groups: list[list[int]], join: int) -> tf.Tensor:
        """Joins a group's slices along `join`, by sending each member a copy of `part`.

        `part` is this core's slice, and `groups` lists the replicas that gather together.
        """
        copies = tf.broadcast_to(part, [len(groups[0]), *part.shape])
        gathered = self._all_to_all(copies, groups, split=0, join=join + 1)
        return gathered[0]  # The dimension of the copies now has size 1.

    def allconcat(self, x: LaidOut, mesh_axis: int, concat_axis: int) -> LaidOut:
        """Gives each device all the slices along a mesh axis, joined along `concat_axis`."""
        part = x.to_laid_out_tensor().one_slice
        groups = self._create_group_assignment([mesh_axis])
        return self.LaidOutTensor([self._all_gather(part, groups, concat_axis)])

    def alltoall(self, x: LaidOut, mesh_axis: int, split_axis: int, concat_axis: int) -> LaidOut:
        """An all-to-all over a mesh axis: `x` gets split on `split_axis`, not on `concat_axis`."""
        part = x.to_laid_out_tensor().one_slice
        groups = self._create_group_assignment([mesh_axis])
        return self.LaidOutTensor([self._all_to_all(part, groups, split_axis, concat_axis)])

    def receive(self, x: LaidOut, mesh_axis: int, source_pcoord: Sequence[int | None]) -> LaidOut:
        """Gives device i along a mesh axis the slice of device `source_pcoord[i]`, or zeros."""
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
