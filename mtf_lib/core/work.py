"""What one device does in a step, found from the graph alone: nothing is lowered or allocated."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from mtf_lib.compat import mesh_fields
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.custom_gradient import CustomGradient
from mtf_lib.core.device_work import Instruction, Value, Work
from mtf_lib.core.eight_bit import EIGHT_BIT_PRODUCT
from mtf_lib.core.fused_attention import AttentionRule, FusedAttention
from mtf_lib.core.layout import Axes, counts_rows
from mtf_lib.core.mesh_impl import sum_dtype
from mtf_lib.core.narrow_ops import INT8_PRODUCT
from mtf_lib.core.repeat import Loop
from mtf_lib.core.reshaping import Move, plan_reshape
from mtf_lib.core.stages import Relabel
from mtf_lib.core.step import Input, Step, StepGraph
from mtf_lib.core.subgraph import Call, Hoisted, Subgraph, inputs_of, is_product

# The operations that give their first input out unchanged.
_IDENTITIES = (mtf.StopGradient, ops.GivenGradient, Hoisted, mtf.PrintOperation, Relabel)
# The kinds of `LocalOperation` that a compiler does not fuse with their neighbours.
_UNFUSED_KINDS = (
    *("take", "scatter", "pick", "gather_rows", "add_rows", "pool"),
    *("softmax", "softmax_gradient"),
)

_DENSE_PRODUCTS = (INT8_PRODUCT, EIGHT_BIT_PRODUCT, "float32_product")

# Whether the devices have a kernel for attention with such queries, under such a rule.
HasAttentionKernel = Callable[[mtf.Tensor, AttentionRule], bool]


class _Split(NamedTuple):
    """The mesh axes that split a dimension, and the size of one device's part."""

    axes: Axes
    local_size: int


def _function_of(op: mtf.Operation) -> Hashable | None:
    """A key for what `op` computes, to spot common subexpressions; None if it is hard to tell."""
    if isinstance(op, mtf.BinaryOpWithBroadcasting | mtf.ReduceOperation):
        return mesh_fields.function_of(op)
    if isinstance(op, mtf.ImportOperation):
        is_scalar = not op.outputs[0].shape.dims
        return repr(tf.get_static_value(mesh_fields.imported(op))) if is_scalar else None
    unscoped_name = op.name.rpartition("/")[2]
    kind = unscoped_name.rstrip("_0123456789")
    return kind if kind in ("cast", "broadcast", "range") else None


def _dims_by_name(op: mtf.Operation) -> dict[str, mtf.Dimension]:
    """All the dimensions of an operation's inputs and outputs."""
    return {dim.name: dim for x in op.inputs + op.outputs for dim in x.shape}


class _Tracer:
    """Follows the rules by which a graph is lowered, with sizes in the place of tensors.

    Its methods add to `work`. Their `inputs` are the values of an operation's inputs, and
    they give those of its outputs.
    """

    def __init__(
        self,
        graph: StepGraph,
        has_attention_kernel: HasAttentionKernel,
        counted: set[mtf.Operation],
    ) -> None:
        """Starts an empty record of one device's work, for estimating a step's cost.

        `has_attention_kernel` says whether attention is fused. `counted`, shared between
        tracers, holds the operations whose useful FLOPs are counted, so that recomputation adds
        none.
        """
        self._graph = graph
        self.placement = graph.placement
        self.work = Work()
        self._has_attention_kernel = has_attention_kernel
        self._counted = counted
        self._computed: dict[Hashable, Value] = {}  # A compiler does the same work only once.
        self._splits: dict[mtf.Dimension, _Split] = {}

    def trace(self, body: Subgraph, inputs: Sequence[Value]) -> list[Value]:
        """Records the cost of each operation of the traced function `body`.

        `inputs` and the result are the per-device sizes (`Value`s) of its inputs and outputs.
        """
        values = dict(zip(body.inputs, inputs, strict=True))
        for op in body.operations:
            results = self._trace_operation(op, [values[x] for x in inputs_of(op)])
            values.update(zip(op.outputs, results, strict=True))
        return [values[x] for x in body.outputs]

    def new_value(self, x: mtf.Tensor, pending: Axes = ()) -> Value:
        """A record of the size and type of one device's slice of `x`.

        `pending` names the mesh axes over which it still awaits an all-reduce. The record is
        `per_row` if its size grows with the batch or the sequence, so that it counts as
        activations.
        """
        dims = x.shape.dims
        per_row = any(counts_rows(dim.name) or dim.name in ("length", "_rows") for dim in dims)
        return Value(self._elements(dims), x.dtype, per_row, pending)

    def finish_sum(self, x: Value) -> Value:
        """Records the pending all-reduce that `x` awaits and returns its result; `x` if none."""
        return self._collective("all_reduce", x, x.pending) if x.pending else x

    def has_finished_sum(self, x: Value) -> bool:
        """Whether the pending all-reduce of the partial sums `x` has already been recorded."""
        return ("all_reduce", x, x.pending, None) in self._computed

    def _split(self, dim: mtf.Dimension) -> _Split:
        """The mesh axes that split a dimension, and its size on one device."""
        if dim not in self._splits:
            local_size = dim.size // self.placement.ways(dim.name)
            self._splits[dim] = _Split(self.placement.axes(dim.name), local_size)
        return self._splits[dim]

    def _elements(self, dims: Iterable[mtf.Dimension]) -> int:
        """The number of elements that one device has of a tensor with these dimensions."""
        return math.prod(self._split(dim).local_size for dim in dims)

    def _axes_that_split(self, dims: Iterable[mtf.Dimension]) -> Axes:
        return tuple(sorted(axis for dim in dims for axis in self._split(dim).axes))

    def _add_task(self, kind: str, inputs: Sequence[Value], output: Value) -> Value:
        """Records an instruction of `kind` with no FLOPs worth counting, and returns `output`."""
        self.work.instructions.append(Instruction(kind, inputs, [output]))
        return output

    def _collective(self, kind: str, x: Value, axes: Axes, move: Move | None = None) -> Value:
        """Records a collective of `kind` on `x` over the mesh `axes`, and returns its result.

        An identical one is recorded once, as a compiler would merge them. `move`, the exchange
        step that it implements, serves only to tell collectives apart.
        """
        key = kind, x, axes, move
        if key in self._computed:
            return self._computed[key]
        ways = self.placement.mesh.ways(axes)
        elements = x.elements
        if kind == "all_gather":
            elements *= ways
        elif kind == "reduce_scatter":
            elements //= ways
        still_pending = tuple(axis for axis in x.pending if axis not in axes)
        y = Value(elements, x.dtype, x.per_row, still_pending)
        is_sum = kind in ("all_reduce", "reduce_scatter")
        sent_dtype = sum_dtype(x.dtype, ways, self._graph.precision) if is_sum else x.dtype
        sent = max(x.elements, y.elements) * sent_dtype.size
        self.work.instructions.append(Instruction(kind, [x], [y], axes=axes, sent=sent))
        self._computed[key] = y
        return y

    def _trace_operation(self, op: mtf.Operation, inputs: list[Value]) -> list[Value]:
        """Records one operation's cost by the rule for its class; returns its outputs' slice sizes.

        A simple operation that repeats an earlier one on the same inputs reuses that result.
        """
        if isinstance(op, _IDENTITIES):
            return inputs[:1]
        if isinstance(op, mtf.CustomGradientOperation):
            return inputs[-len(op.outputs) :]
        if isinstance(op, CustomGradient):
            return inputs[: len(op.outputs)]
        if isinstance(op, Loop):
            return self._trace_loop(op, inputs)
        if isinstance(op, Call):
            return self._trace_call(op, inputs)
        if isinstance(op, FusedAttention):
            return self._trace_attention(op, inputs)
        if isinstance(op, mtf.ShiftOperation):
            return [self._trace_shift(op, self.finish_sum(inputs[0]))]
        if isinstance(op, mtf.ReshapeOperation):
            return [self._trace_reshape(op, inputs[0])]
        if isinstance(op, mtf.Variable):
            return [self.new_value(op.value)]
        if isinstance(op, Input):
            return [self._add_task("pass", [], self.new_value(op.outputs[0]))]
        function = _function_of(op)
        if function is None:
            return self._trace_local(op, inputs)
        (output,) = op.outputs
        key = function, *inputs, tuple(output.shape), output.dtype
        if key not in self._computed:
            (self._computed[key],) = self._trace_local(op, inputs)
        return [self._computed[key]]

    def _trace_reshape(self, op: mtf.ReshapeOperation, x: Value) -> Value:
        """Records the moves that reshaping `x` needs, its only cost; returns the new slice."""
        plan = plan_reshape(self.placement, op.inputs[0].shape, op.outputs[0].shape)
        for move in plan.before + plan.after:
            x = self._trace_move(move, x)
        return x

    def _trace_move(self, move: Move, x: Value) -> Value:
        """Records one move between devices of `x`, and returns the resulting slice's size.

        It is an all-gather, an all-to-all, a reduce-scatter if `x` awaits a sum over that mesh
        axis, or else a local split.
        """
        axes = (move.axis,)
        if move.join is not None:
            kind = "all_gather" if move.split is None else "all_to_all"
            return self._collective(kind, self.finish_sum(x), axes, move)
        if move.axis in x.pending:
            return self._collective("reduce_scatter", x, axes, move)
        part = Value(x.elements // self.placement.mesh.ways(axes), x.dtype, x.per_row)
        return self._add_task("cheap", [self.finish_sum(x)], part)

    def _trace_shift(self, op: mtf.ShiftOperation, x: Value) -> Value:
        """Records the cost of shifting `x` along a dimension, and returns the result's slice size.

        Each slice is cut in two, and a piece that lands on another device costs a collective
        permute.
        """
        dim, offset, wraps = mesh_fields.shift_of(op)
        axes, local_size = self._split(dim)
        ways = dim.size // local_size
        whole_slices, remainder = divmod(offset, local_size)
        parts = []
        for distance, size in (whole_slices, local_size - remainder), (whole_slices + 1, remainder):
            elements = x.elements // local_size * size
            part = self._add_task("cheap", [x], Value(elements, x.dtype, x.per_row))
            has_receiver = wraps or abs(distance) < ways
            if axes and size and distance and has_receiver:
                part = self._collective("permute", part, axes)
            parts.append(part)
        return self._add_task("cheap", parts, Value(x.elements, x.dtype, x.per_row))

    def _product_flops(self, op: mtf.Operation) -> int:
        """One device's FLOPs in an einsum, convolution or grouped matmul: 2 per multiply-add."""
        dims = _dims_by_name(op).values()
        if not isinstance(op, ops.LocalOperation) or op.kind in _DENSE_PRODUCTS:
            return 2 * self._elements(dims)
        if op.kind == ops.CONVOLUTION:
            return 2 * self._elements(x for x in dims if not x.name.startswith(ops.WINDOW_INPUT))
        # A row meets one expert's matrix. A device is taken to get its even share of the rows.
        matrices = op.outputs[0] if op.kind == "grouped_outer_product" else op.inputs[1]
        *expert_dims, matrix_rows, matrix_columns = matrices.shape
        *_, rows, _ = op.inputs[0].shape
        expert_ways = math.prod(dim.size for dim in expert_dims) // self._elements(expert_dims)
        return 2 * self._elements([rows, matrix_rows, matrix_columns]) // expert_ways

    def _count_model_flops(self, op: mtf.Operation, flops: int) -> int:
        """The useful FLOPs of `op` on all devices: one device's `flops` times the number of slices.

        Marks `op` as counted, and returns 0 if it already was, since it is then being recomputed.
        """
        if not flops or op in self._counted:
            return 0
        self._counted.add(op)
        return flops * math.prod(map(self.placement.ways, _dims_by_name(op)))

    def _trace_attention(self, op: FusedAttention, inputs: list[Value]) -> list[Value]:
        """Records the cost of fused attention or its gradient; returns its outputs' slice sizes.

        It counts as one instruction. Without a fast kernel, the [length, length] attention weights
        also take memory, and are shared with the gradient.
        """
        inputs = [self.finish_sum(x) for x in inputs]
        query, key, *_ = inputs
        query_shape = op.inputs[0].shape
        length = query_shape[1]
        products = 4 if op.is_gradient else 2
        keys_seen = min(length.size, op.rule.window or length.size)
        flops = 2 * products * query.elements * keys_seen
        results = [
            self.new_value(y, self._axes_that_split(query_shape - y.shape)) for y in op.outputs
        ]
        if not self._has_attention_kernel(op.inputs[0], op.rule):
            weight_count = self._elements([*query_shape.dims[:-1], length])
            weights_key = "weights", query, key
            if weights_key not in self._computed:
                weights = Value(weight_count, tf.float32, per_row=True)
                self._computed[weights_key] = self._add_task("pass", [query, key], weights)
            inputs.append(self._computed[weights_key])
            if op.is_gradient:
                weights_gradient = Value(weight_count, tf.float32, per_row=True)
                inputs.append(self._add_task("pass", inputs, weights_gradient))
        model_flops = self._count_model_flops(op, flops)
        self.work.instructions.append(
            Instruction("product", inputs, results, flops, model_flops=model_flops)
        )
        return results

    def _trace_local(self, op: mtf.Operation, inputs: list[Value]) -> list[Value]:
        """Records an operation that each device runs on its own slices; returns its outputs' sizes.

        It is a 'product' (a matmul), a 'pass' over memory, or 'cheap' (fused by the compiler). A
        sum over a split dimension leaves its all-reduce deferred.
        """
        if _keeps_sums_pending(op, inputs):
            y = self.new_value(op.outputs[0], inputs[0].pending)
            return [self._add_task("cheap", inputs, y)]
        inputs = [self.finish_sum(x) for x in inputs]
        reduced_dims = _reduced_dims(op)
        flops = 0
        if is_product(op):
            kind = "product"
            flops = self._product_flops(op)
        elif isinstance(op, ops.LocalOperation):
            kind = "pass" if op.kind in _UNFUSED_KINDS else "cheap"
        else:
            kind = "pass" if reduced_dims else "cheap"
        results = [self.new_value(y, self._axes_that_split(reduced_dims)) for y in op.outputs]
        model_flops = self._count_model_flops(op, flops)
        instruction = Instruction(kind, inputs, results, flops, model_flops=model_flops)
        instruction.is_eight_bit = getattr(op, "kind", None) == EIGHT_BIT_PRODUCT
        self.work.instructions.append(instruction)
        # Only a sum over devices can wait. A maximum or a minimum is taken at once.
        if isinstance(op, mtf.ReduceOperation) and mesh_fields.function_of(op) != "SUM":
            return [self.finish_sum(y) for y in results]
        return results

    def _trace_loop(self, op: Loop, inputs: list[Value]) -> list[Value]:
        """Records a loop as one instruction that holds its body's work; returns its outputs' sizes.

        Loop-invariant collectives are recorded before it, as a compiler would hoist them.
        """
        inputs = [self.finish_sum(x) for x in inputs]
        inner = _Tracer(self._graph, self._has_attention_kernel, self._counted)
        parameters = [inner.new_value(x) for x in op.body.parameters]
        results = inner.trace(op.body, parameters + inputs[op.captured_places])
        for place, x in enumerate(results):
            if place < op.carried_count or inner.has_finished_sum(x):
                results[place] = inner.finish_sum(x)
        body = inner.work
        body.outputs = results
        body.prune()
        self.work.instructions += body.take_loop_invariants(parameters)

        outputs = [self.new_value(y, x.pending) for y, x in zip(op.outputs, results, strict=True)]
        index, *carried_and_sliced = parameters
        outer_of = dict(zip(carried_and_sliced, inputs, strict=False))
        internal = {index, *(x for instruction in body.instructions for x in instruction.outputs)}
        read = [x for instruction in body.instructions for x in instruction.inputs] + results
        read_outside = [outer_of.get(x, x) for x in read if x not in internal]
        loop = Instruction("loop", read_outside, outputs, body=body)
        loop.iterations = 0 if op.limit else op.dim.size
        loop.useful_iterations = 0 if op.limit else op.useful_iterations
        self.work.instructions.append(loop)
        return outputs

    def _trace_call(self, op: Call, inputs: list[Value]) -> list[Value]:
        """Records the work of a called function's body, and returns its outputs' slice sizes.

        If the call waits behind a barrier (`op.after`), as recomputation does, its inputs become
        new values, so that no earlier result computed from them is reused.
        """
        if op.after is None:
            return self.trace(op.body, inputs)
        inputs = [self.finish_sum(x) for x in inputs]
        copies = [
            self._add_task("same", [x], Value(x.elements, x.dtype, x.per_row)) for x in inputs
        ]
        return self.trace(op.body, copies)


def _keeps_sums_pending(op: mtf.Operation, inputs: list[Value]) -> bool:
    """Whether `op` can run on per-device partial sums, which defers its inputs' all-reduce."""
    if isinstance(op, mtf.AddOperation):
        left, right = op.inputs
        return left.shape == right.shape and len({x.pending for x in inputs}) == 1
    return isinstance(op, ops.BeforeSumming)


def _reduced_dims(op: mtf.Operation) -> list[mtf.Dimension]:
    """The dimensions of an operation's inputs that it sums over, or otherwise reduces."""
    can_reduce = isinstance(op, mtf.ReduceOperation | mtf.EinsumOperation | ops.LocalOperation)
    if not (can_reduce or is_product(op)):
        return []
    kept_names = op.outputs[0].shape.dimension_names
    input_dims = dict.fromkeys(dim for x in op.inputs for dim in x.shape)
    return [dim for dim in input_dims if dim.name not in kept_names]


def work_of(step: Step, has_attention_kernel: HasAttentionKernel = lambda *_: False) -> Work:
    """Lists one device's instructions in a step, with sizes and FLOPs, without compiling it.

    The result's outputs are the step's outputs and then its variable updates.
    `has_attention_kernel` says whether the devices have a fused kernel for some attention.
    """
    tracer = _Tracer(step.graph, has_attention_kernel, counted=set())
    outputs = [*step.outputs.values(), *step.updates.values()]
    results = tracer.trace(Subgraph([], outputs, step.graph.operations), [])
    tracer.work.outputs = [tracer.finish_sum(x) for x in results]
    tracer.work.prune()
    return tracer.work
