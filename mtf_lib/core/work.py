"""What one device does in a step, found from the graph alone: nothing is lowered or allocated."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from mtf_lib.compat import mesh_fields
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.custom_gradient import CustomGradient
from mtf_lib.core.fused_attention import FusedAttention
from mtf_lib.core.layout import Axes, Placement, counts_rows
from mtf_lib.core.mesh_impl import sum_dtype
from mtf_lib.core.repeat import Loop
from mtf_lib.core.reshaping import Move, plan
from mtf_lib.core.step import Input, Step
from mtf_lib.core.subgraph import Call, Hoisted, Subgraph, inputs_of, is_product

_PASSING = (mtf.StopGradient, ops.GivenGradient, Hoisted, mtf.PrintOperation)
_REARRANGING = (
    *("take", "scatter", "pick", "gather_rows", "add_rows", "pool"),
    *("softmax", "softmax_gradient"),
)

# Whether the devices have a kernel for attention with such queries.
Fuses = Callable[[mtf.Tensor], bool]


@dataclass(eq=False)
class Value:
    """One device's slice.

    Attributes:
        pending: The axes over which it is still to be summed.
        per_row: It belongs to the batch's rows, and not to the weights.
    """

    elements: int
    dtype: tf.DType
    per_row: bool
    pending: Axes = ()

    @property
    def size(self) -> int:
        return self.elements * self.dtype.size


@dataclass(eq=False)
class Task:
    """`kind` is 'cheap' (a compiler fuses it), 'pass' (over memory), 'product', 'same' (a barrier),
    'loop', or a collective.

    Attributes:
        model_flops: Those of all devices, without what is computed again or by several.
    """

    kind: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    flops: int = 0
    axes: Axes = ()
    sent: int = 0
    body: "Work | None" = None
    turns: int = 1
    model_flops: int = 0


@dataclass
class Work:
    tasks: list[Task] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @property
    def model_flops(self) -> int:
        return sum(x.turns * x.body.model_flops if x.body else x.model_flops for x in self.tasks)

    def prune(self) -> None:
        wanted, kept = set(self.outputs), []
        for task in reversed(self.tasks):
            if not wanted.isdisjoint(task.outputs):
                kept.append(task)
                wanted.update(task.inputs)
        self.tasks = kept[::-1]

    def take_unchanging(self, changing: Iterable[Value]) -> list[Task]:
        """Removes the collectives that a compiler moves out of a loop, and what they need."""
        varying, steady = set(changing), Work()
        for task in self.tasks:
            if task.kind == "same" or not varying.isdisjoint(task.inputs):
                varying.update(task.outputs)
            else:
                steady.tasks.append(task)
                steady.outputs += task.outputs if task.axes else []
        steady.prune()
        moved = set(steady.tasks)
        self.tasks = [task for task in self.tasks if task not in moved]
        return steady.tasks


def _function_of(op: mtf.Operation) -> Hashable | None:
    """What tells two operations on the same inputs to be the same, where that is plain to see."""
    if isinstance(op, mtf.BinaryOpWithBroadcasting | mtf.ReduceOperation):
        return mesh_fields.function_of(op)
    if isinstance(op, mtf.ImportOperation):
        return (
            None
            if op.outputs[0].shape.dims
            else repr(tf.get_static_value(mesh_fields.imported(op)))
        )
    kind = op.name.rpartition("/")[2].rstrip("_0123456789")
    return kind if kind in ("cast", "broadcast", "range") else None


class _Tracer:
    """Follows the rules by which a graph is lowered, with sizes in the place of tensors."""

    def __init__(self, placement: Placement, fuses: Fuses, counted: set[mtf.Operation]) -> None:
        self.placement, self.work, self._fuses, self._counted = placement, Work(), fuses, counted
        self._made: dict[Hashable, Value] = {}  # A compiler does the same work only once.
        self._splits: dict[mtf.Dimension, tuple[Axes, int]] = {}

    def _split(self, dim: mtf.Dimension) -> tuple[Axes, int]:
        if dim not in self._splits:
            ways = self.placement.ways(dim.name)
            self._splits[dim] = self.placement.axes(dim.name), dim.size // ways
        return self._splits[dim]

    def _elements(self, dims: Iterable[mtf.Dimension]) -> int:
        return math.prod(self._split(dim)[1] for dim in dims)

    def value(self, x: mtf.Tensor, pending: Axes = ()) -> Value:
        dims = x.shape.dims
        per_row = any(counts_rows(dim.name) or dim.name in ("length", "_rows") for dim in dims)
        return Value(self._elements(dims), x.dtype, per_row, pending)

    def _add(self, kind: str, inputs: Sequence[Value], output: Value, flops: int = 0) -> Value:
        self.work.tasks.append(Task(kind, inputs, [output], flops))
        return output

    def _collective(self, kind: str, x: Value, axes: Axes, key: Hashable = None) -> Value:
        if (kind, x, axes, key) not in self._made:
            ways, sums = self.placement.mesh.ways(axes), kind in ("all_reduce", "reduce_scatter")
            elements = {"all_gather": x.elements * ways, "reduce_scatter": x.elements // ways}
            rest = tuple(axis for axis in x.pending if axis not in axes)
            y = Value(elements.get(kind, x.elements), x.dtype, x.per_row, rest)
            width = (sum_dtype(x.dtype, ways) if sums else x.dtype).size
            sent = max(x.elements, y.elements) * width
            self.work.tasks.append(Task(kind, [x], [y], axes=axes, sent=sent))
            self._made[kind, x, axes, key] = y
        return self._made[kind, x, axes, key]

    def summed(self, x: Value) -> Value:
        return self._collective("all_reduce", x, x.pending) if x.pending else x

    def _moved(self, x: Value, move: Move) -> Value:
        if move.join is not None:
            kind = "all_gather" if move.split is None else "all_to_all"
            return self._collective(kind, self.summed(x), (move.axis,), move)
        if move.axis in x.pending:
            return self._collective("reduce_scatter", x, (move.axis,), move)
        part = Value(x.elements // self.placement.mesh.ways([move.axis]), x.dtype, x.per_row)
        return self._add("cheap", [self.summed(x)], part)

    def _shifted(self, op: mtf.ShiftOperation, x: Value) -> Value:
        dim, offset, wraps = mesh_fields.shift_of(op)
        axes, held = self._split(dim)
        ways, (devices, rest) = dim.size // held, divmod(offset, held)
        parts = []
        for distance, share in (devices, held - rest), (devices + 1, rest):
            part = self._add("cheap", [x], Value(x.elements // held * share, x.dtype, x.per_row))
            travels = axes and share and (wraps or abs(distance) < ways)
            parts.append(self._collective("permute", part, axes) if travels and distance else part)
        return self._add("cheap", parts, Value(x.elements, x.dtype, x.per_row))

    def _flops(self, op: mtf.Operation) -> int:
        dims = {dim.name: dim for x in op.inputs + op.outputs for dim in x.shape}
        if not isinstance(op, ops.LocalOperation):
            return 2 * self._elements(dims.values())
        if op.kind == ops.CONVOLUTION:
            return 2 * self._elements(x for name, x in dims.items() if not name.startswith("_read"))
        # A row meets one expert's matrix. A device is taken to get its even share of the rows.
        stack = op.outputs[0] if op.kind == "grouped_outer_product" else op.inputs[1]
        *experts, first, second = stack.shape
        sharing = math.prod(dim.size for dim in experts) // self._elements(experts)
        return 2 * self._elements([op.inputs[0].shape[-2], first, second]) // sharing

    def _model_flops(self, op: mtf.Operation, flops: int) -> int:
        if not flops or op in self._counted:
            return 0
        self._counted.add(op)
        names = {dim.name for x in op.inputs + op.outputs for dim in x.shape}
        return flops * math.prod(map(self.placement.ways, names))

    def _attention(self, op: FusedAttention, given: list[Value]) -> list[Value]:
        """Without a kernel, the weights are held from one pass to the other."""
        query, given = op.inputs[0].shape, list(map(self.summed, given))
        flops = 4 * given[0].elements * query[1].size * (1 + op.is_gradient)
        gone = (
            [axis for dim in query - y.shape for axis in self._split(dim)[0]] for y in op.outputs
        )
        results = [self.value(y, tuple(sorted(x))) for y, x in zip(op.outputs, gone, strict=True)]
        if not self._fuses(op.inputs[0]):
            key, size = ("weights", *given[:2]), self._elements([*query.dims[:-1], query[1]])
            if key not in self._made:
                self._made[key] = self._add("pass", given[:2], Value(size, tf.float32, True))
            given.append(self._made[key])
            if op.is_gradient:
                given.append(self._add("pass", given, Value(size, tf.float32, True)))
        model_flops = self._model_flops(op, flops)
        self.work.tasks.append(Task("product", given, results, flops, model_flops=model_flops))
        return results

    def _plain(self, op: mtf.Operation, given: list[Value]) -> list[Value]:
        alike = len({x.pending for x in given}) == 1
        adds = isinstance(op, mtf.AddOperation) and op.inputs[0].shape == op.inputs[1].shape
        if (alike and adds) or isinstance(op, ops.BeforeSumming):
            return [self._add("cheap", given, self.value(op.outputs[0], given[0].pending))]
        given, kind, flops, axes = list(map(self.summed, given)), "cheap", 0, Axes()
        if is_product(op):
            kind, flops = "product", self._flops(op)
        if kind == "product" or isinstance(
            op, mtf.ReduceOperation | mtf.EinsumOperation | ops.LocalOperation
        ):
            kept = op.outputs[0].shape.dimension_names
            gone = {dim: None for x in op.inputs for dim in x.shape if dim.name not in kept}
            axes = tuple(sorted(axis for dim in gone for axis in self._split(dim)[0]))
            reduces = gone and not isinstance(op, ops.LocalOperation)
            if kind == "cheap" and (reduces or getattr(op, "kind", "") in _REARRANGING):
                kind = "pass"
        results = [self.value(y, axes) for y in op.outputs]
        model_flops = self._model_flops(op, flops)
        self.work.tasks.append(Task(kind, given, results, flops, model_flops=model_flops))
        is_sum = getattr(op, "_reduction_fn_string", "SUM") == "SUM"
        return results if is_sum else list(map(self.summed, results))

    def _loop(self, op: Loop, given: list[Value]) -> list[Value]:
        inner = _Tracer(self.placement, self._fuses, self._counted)
        given = list(map(self.summed, given))
        changing = [inner.value(x) for x in op.body.parameters]
        results = inner.through(op.body, changing + given[op.first_captured :])
        for place, x in enumerate(results):
            taken = ("all_reduce", x, x.pending, None) in inner._made
            results[place] = inner.summed(x) if place < op.carried_count or taken else x
        inner.work.outputs = results
        inner.work.prune()
        self.work.tasks += inner.work.take_unchanging(changing)
        outputs = [self.value(y, x.pending) for y, x in zip(op.outputs, results, strict=True)]
        outer = dict(zip(changing[1:], given, strict=False))
        own = {changing[0], *(x for task in inner.work.tasks for x in task.outputs)}
        read = [x for task in inner.work.tasks for x in task.inputs] + results
        given = [outer.get(x, x) for x in read if x not in own]
        self.work.tasks.append(Task("loop", given, outputs, body=inner.work, turns=op.dim.size))
        return outputs

    def _call(self, op: Call, given: list[Value]) -> list[Value]:
        if op.after is not None:
            taken = list(map(self.summed, given))
            given = [Value(x.elements, x.dtype, x.per_row) for x in taken]
            self.work.tasks += [Task("same", [x], [y]) for x, y in zip(taken, given, strict=True)]
        return self.through(op.body, given)

    def _results(self, op: mtf.Operation, given: list[Value]) -> list[Value]:
        if isinstance(op, _PASSING):
            return given[:1]
        if isinstance(op, mtf.CustomGradientOperation):
            return given[-len(op.outputs) :]
        if isinstance(op, CustomGradient):
            return given[: len(op.outputs)]
        if isinstance(op, Loop):
            return self._loop(op, given)
        if isinstance(op, Call):
            return self._call(op, given)
        if isinstance(op, FusedAttention):
            return self._attention(op, given)
        if isinstance(op, mtf.ShiftOperation):
            return [self._shifted(op, self.summed(given[0]))]
        if isinstance(op, mtf.ReshapeOperation):
            moves, (x,) = plan(self.placement, op.inputs[0].shape, op.outputs[0].shape), given
            for move in moves.before + moves.after:
                x = self._moved(x, move)
            return [x]
        if isinstance(op, mtf.Variable):
            return [self.value(op.value)]
        if isinstance(op, Input):
            return [self._add("pass", [], self.value(op.outputs[0]))]
        if (function := _function_of(op)) is None:
            return self._plain(op, given)
        key = function, *given, tuple(op.outputs[0].shape), op.outputs[0].dtype
        return [self._made.get(key) or self._made.setdefault(key, self._plain(op, given)[0])]

    def through(self, body: Subgraph, given: Sequence[Value]) -> list[Value]:
        values = dict(zip(body.inputs, given, strict=True))
        for op in body.operations:
            results = self._results(op, [values[x] for x in inputs_of(op)])
            values.update(zip(op.outputs, results, strict=True))
        return [values[x] for x in body.outputs]


def work_of(step: Step, fuses: Fuses = lambda _: False) -> Work:
    """Its outputs are the step's, and then its updates."""
    tracer = _Tracer(step.graph.placement, fuses, set())
    outputs = [*step.outputs.values(), *step.updates.values()]
    results = tracer.through(Subgraph([], outputs, step.graph.operations), [])
    tracer.work.outputs = list(map(tracer.summed, results))
    tracer.work.prune()
    return tracer.work
