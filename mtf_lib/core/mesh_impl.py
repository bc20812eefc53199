"""Presents a Placement to upstream's operations. Each runner adds the collectives."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from mtf_lib.compat import mesh_fields
from mtf_lib.compat.tensorflow import mtf, tf, tf1, tf_xla, under_xla
from mtf_lib.core import reshaping, stacking
from mtf_lib.core.kernels import call_kernel
from mtf_lib.core.layout import Axes, Placement
from mtf_lib.core.products import Precision
from mtf_lib.core.step import Step, StepGraph
from mtf_lib.core.subgraph import Subgraph
from mtf_lib.core.tf_copies import copy_to_current_graph, definition_of
from mtf_lib.system.errors import UserError

# Upstream's name for a tensor's slices, or for a sum over devices that is still to be taken.
LaidOut = Any

# A longer bfloat16 sum loses too much, even for a run that has asked for such sums.
_MAX_BFLOAT16_TERMS = 8


def sum_dtype(dtype: tf.DType, terms: int, precision: Precision) -> tf.DType:
    """The type in which `terms` devices add up values of `dtype`: float32 in place of bfloat16."""
    may_round = precision.bfloat16_sums and terms <= _MAX_BFLOAT16_TERMS
    return tf.float32 if dtype == tf.bfloat16 and not may_round else dtype


def tied(x: tf.Tensor, event: tf.Tensor) -> tf.Tensor:
    """Returns `x`: the TensorFlow fallback for a kernel that makes `x` depend on `event`.

    The kernel of this name enforces the order where a compiler ignores optimization barriers.
    """
    return x


class PlacedMeshImpl(mtf.MeshImpl):
    """The base of the runners' mesh implementations: it splits tensors as a `Placement` says.

    Upstream splits a dimension over one axis, so a group of axes is shown to it as one more. A
    `mesh_axis` is an index into `axis_groups`: first the real axes, then the groups. A `pnum` is
    upstream's name for a device's number.
    """

    def __init__(self, placement: Placement) -> None:
        """Sets up an `mtf.MeshImpl` that slices tensors as `placement` (a mesh and a layout) says.

        Mesh TensorFlow splits a dimension over one axis only, so each group of axes that a rule
        uses is presented as one more axis, after the real ones.
        """
        self.placement = placement
        mesh = placement.mesh
        groups: list[Axes] = [(name,) for name in mesh.names]
        groups += [placement.axes(dimension) for dimension, _ in placement.layout.rules]
        self.axis_groups: list[Axes] = [group for group in dict.fromkeys(groups) if group]
        shape = [mtf.Dimension("+".join(group), mesh.ways(group)) for group in self.axis_groups]
        mtf.MeshImpl.__init__(self, shape, [])
        self.inputs: Mapping[str, LaidOut] = {}
        self._variables: dict[str, LaidOut] = {}
        self._precision = Precision()

    def lower(
        self,
        step: Step,
        inputs: Mapping[str, LaidOut],
        variables: Mapping[str, LaidOut],
        graph: mtf.Graph | None = None,
    ) -> tuple[dict[str, LaidOut], dict[str, LaidOut]]:
        """Emits `step` as per-device TensorFlow operations; returns (outputs, variable updates).

        All four mappings go from names to per-device slices. A stack, one variable for all the
        layers of a loop, may be given as its per-layer variables, and is then updated under their
        names. A `graph` that computes the same tensors may take the place of the step's own.
        """
        self.inputs = inputs
        self._precision = step.graph.precision
        self._variables = dict(variables)
        given_as_members = [name for name in step.held if name not in variables]
        for name in given_as_members:
            members = [variables[member] for member in stacking.members(name)]
            stack = self.slicewise(lambda *parts: tf.stack(parts), *members)
            stages = self.tensor_dimension_to_mesh_axis(step.held[name].shape[0])
            self._variables[name] = stack if stages is None else self.allsplit(stack, stages, 0)
        lowering = mtf.Lowering(graph or step.graph, {step.graph.mesh: self}, autostack=False)

        def slices_of(tensors: Mapping[str, mtf.Tensor]) -> dict[str, LaidOut]:
            return {name: lowering.tensors[x].to_laid_out_tensor() for name, x in tensors.items()}

        outputs = slices_of(step.outputs)
        updates = slices_of(step.updates)
        for name in given_as_members:
            if name in updates:
                stack = updates.pop(name)
                stages = self.tensor_dimension_to_mesh_axis(step.held[name].shape[0])
                stack = stack if stages is None else self.allconcat(stack, stages, 0)
                members = self.slicewise(lambda part: tuple(tf.unstack(part)), stack)
                updates.update(zip(stacking.members(name), members, strict=True))
        return outputs, updates

    def lower_subgraph(
        self, graph: StepGraph, body: Subgraph, inputs: Sequence[LaidOut]
    ) -> list[LaidOut]:
        """Emits a part of `graph` by itself. From its inputs' slices, it gives its outputs'."""
        self._precision = graph.precision
        empty = mesh_fields.with_operations(graph, [])
        lowering = mtf.Lowering(empty, {graph.mesh: self}, autostack=False)
        return [x.to_laid_out_tensor() for x in body.lower(lowering, inputs)]

    def LaidOutVariable(self, variable: mtf.Variable, _: mtf.MeshImpl) -> SimpleNamespace:
        """Mesh TensorFlow's hook for creating a variable; returns the slices passed to `lower`.

        No TensorFlow variable is made, since a step takes its variables as arguments.
        """
        return SimpleNamespace(laid_out_tensor=self._variables[variable.name])

    @property
    def size(self) -> int:
        """The number of devices. The base class would also count our combined mesh axes."""
        return self.placement.mesh.size

    def real_axes(self, mesh_axes: Sequence[int]) -> Axes:
        """Maps Mesh TensorFlow's axis indices to mesh axis names; an index may mean several."""
        return tuple(axis for mesh_axis in mesh_axes for axis in self.axis_groups[mesh_axis])

    def mesh_axis(self, axes: Axes) -> int:
        """Mesh TensorFlow's index for a mesh axis, or several that jointly split a dimension."""
        return self.axis_groups.index(axes)

    def device_groups(self, mesh_axes: Sequence[int]) -> list[list[int]]:
        """The replica groups for a collective: devices that differ only along `mesh_axes`.

        Each group lists device numbers in the order of the slices that they hold.
        """
        mesh = self.placement.mesh
        axes = self.real_axes(mesh_axes)
        positions = [mesh.names.index(axis) for axis in axes]
        grid = np.arange(mesh.size).reshape(mesh.sizes)
        with_axes_last = np.moveaxis(grid, positions, range(-len(axes), 0))
        return with_axes_last.reshape(-1, mesh.ways(axes)).tolist()

    def tensor_dimension_to_mesh_axis(self, tensor_dimension: mtf.Dimension) -> int | None:
        """The index of the mesh axis, or group of axes, that splits a dimension, or None."""
        axes = self.placement.axes(tensor_dimension.name)
        return self.mesh_axis(axes) if axes else None

    def tensor_layout(self, arg: mtf.Tensor | mtf.Shape) -> mtf.TensorLayout:
        """For each dimension, the index of the mesh axis or axis group that splits it, or None."""
        split = self.placement.split(arg.shape if isinstance(arg, mtf.Tensor) else arg)
        return mtf.TensorLayout([self.mesh_axis(axes) if axes else None for axes in split])

    def slice_begin(self, tensor_shape: mtf.Shape, pnum: int) -> list[int]:
        """The offsets in the whole tensor at which the slice of device number `pnum` begins."""
        parts = zip(self.placement.split(tensor_shape), self.slice_shape(tensor_shape), strict=True)
        return [self.placement.mesh.coordinate(pnum, axes) * size for axes, size in parts]

    def laid_out_pcoord(self, mesh_axis: int) -> LaidOut:
        """A per-device scalar: each device's coordinate along a mesh axis or group of axes."""
        mesh = self.placement.mesh
        axes = self.axis_groups[mesh_axis]
        return self.slicewise(
            lambda pnum: tf.convert_to_tensor(mesh.coordinate(pnum, axes)), self.laid_out_pnum()
        )

    def own_slices(self, whole: tf.Tensor, shape: mtf.Shape) -> LaidOut:
        """Splits a replicated tensor of `shape`: each device keeps its part, and sends nothing."""
        slices = self.slicewise(tf.identity, whole)
        for tensor_axis, mesh_axis in enumerate(self.tensor_layout(shape)):
            if mesh_axis is not None:
                slices = self.allsplit(slices, mesh_axis, tensor_axis)
        return slices

    def taken_in(self, x: tf.Tensor, graph: StepGraph) -> tf.Tensor:
        """Brings a TensorFlow tensor that was made while `graph` was built into the current graph.

        It becomes a constant, unless it depends on the global step. Then its computation is copied.
        """
        if x.graph is not graph.constants:
            return x
        value = tf.get_static_value(x)
        if value is not None:
            return tf.constant(value, x.dtype)
        operations = [x.graph.get_operation_by_name(node.name) for node in definition_of(x).node]
        if any(op.op_def.is_stateful for op in operations):
            raise UserError(
                f"The TensorFlow tensor '{x.name}' is random or has state, so it would be fixed "
                "when the step is compiled. Make it with mtf operations, or pass it as an input."
            )
        if graph.global_step.op not in operations:
            with tf1.Session(graph=x.graph) as session:
                value = session.run(x)
            return tf.constant(value, x.dtype)
        step = self.inputs["step"].tensor_list[0] if "step" in self.inputs else 0
        return copy_to_current_graph(x, {graph.global_step.op.name: tf.cast(step, tf.int64)})

    def import_tf_tensor(self, x: mtf.Tensor, tf_x: tf.Tensor) -> LaidOut:
        """Lowers `mtf.import_tf_tensor`: each device takes its slice of `tf_x`."""
        return self.own_slices(self.taken_in(tf_x, x.graph), x.shape)

    @staticmethod
    def is_pending(x: LaidOut) -> bool:
        """Whether `x` holds per-device partial sums whose all-reduce has not been emitted yet."""
        return isinstance(x, mtf.LazyAllreduceSum) and not mesh_fields.is_summed(x)

    def after(self, event: LaidOut, values: Sequence[LaidOut]) -> list[LaidOut]:
        """Passes `values` through a barrier, so that their uses run only once `event` is computed.

        All are per-device tensors. This keeps a compiler from merging recomputation with the
        forward pass, or running it early.
        """

        def behind_barrier(first: tf.Tensor, *parts: tf.Tensor) -> tuple[tf.Tensor, ...]:
            """Copies of `parts` that the compiler cannot make before it has `first`."""
            if not under_xla():
                return tuple(tf.identity_n([first, *parts])[1:])
            parts = tf_xla.optimization_barrier(first, *parts)[1:]
            return tuple(call_kernel(tied, [x, first], tf.TensorSpec.from_tensor(x)) for x in parts)

        return list(self.slicewise(behind_barrier, event, *values))

    def reshape(self, x: LaidOut, old: mtf.Shape, new: mtf.Shape) -> LaidOut:
        """Reshapes the per-device slices `x` from `old` to `new`, moving data where needed."""
        plan = reshaping.plan_reshape(self.placement, old, new)
        for move in plan.before:
            x = self._move(x, move)
        x = self.slicewise_delay_allreduce(lambda part: tf.reshape(part, plan.slice_shape), x)
        for move in plan.after:
            x = self._move(x, move)
        return x

    def _move(self, x: LaidOut, move: reshaping.Move) -> LaidOut:
        """Emits one move between devices: an all-gather, all-to-all, local split or reduce-scatter.

        Mesh axis `move.axis` stops splitting tensor axis `move.join` and starts to split
        `move.split`; either may be None. A split of partial sums that await an all-reduce over that
        mesh axis becomes a reduce-scatter.
        """
        mesh_axis = self.mesh_axis((move.axis,))
        if move.split is None:
            return self.allconcat(x, mesh_axis, move.join)
        if move.join is not None:
            return self.alltoall(x, mesh_axis, move.split, move.join)
        pending = self.real_axes(x.mesh_axes) if isinstance(x, mtf.LazyAllreduceSum) else ()
        if move.axis not in pending:
            return self.allsplit(x, mesh_axis, move.split)
        x = self.reduce_scatter(x.laid_out_input, mesh_axis, move.split)
        still_pending = [self.mesh_axis((axis,)) for axis in pending if axis != move.axis]
        return mtf.LazyAllreduceSum(self, x, still_pending) if still_pending else x

    def shift_by_n_processors(self, x: LaidOut, mesh_axis: int, offset: int, wrap: bool) -> LaidOut:
        """Sends each slice `offset` devices along `mesh_axis`, skipping the collective for 0."""
        return super().shift_by_n_processors(x, mesh_axis, offset, wrap) if offset else x

    def reduce_scatter(self, x: LaidOut, mesh_axis: int, split_axis: int) -> LaidOut:
        """Sums `x` over `mesh_axis`, leaving each device its slice of tensor axis `split_axis`.

        This default is an all-reduce and a split. A subclass may use a single collective.
        """
        return self.allsplit(self.allreduce(x, [mesh_axis], "SUM"), mesh_axis, split_axis)

    def sum_dtype(self, dtype: tf.DType, mesh_axes: Sequence[int]) -> tf.DType:
        """The type in which to add values of `dtype` across `mesh_axes`."""
        return sum_dtype(
            dtype, self.placement.mesh.ways(self.real_axes(mesh_axes)), self._precision
        )
