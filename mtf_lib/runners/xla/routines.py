"""Lowers a computation that recurs, such as a block or one weight's update, as one function.

Lowering takes a millisecond for each operation, and most of a deep model's are repeats. TensorFlow
would inline a function of its own, so each routine becomes HLO by itself, and a marker calls it.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from mtf_lib.compat import mesh_fields
from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.exact_graph import Routine
from mtf_lib.core.step import Step
from mtf_lib.core.subgraph import Subgraph, Tensors, inputs_of

Operations = Sequence[mtf.Operation]


class _Occurrence:
    """One occurrence of a routine, as a function of the tensors that it reads.

    Attributes:
        sources: Its operations that need nothing from outside: constants, variables, inputs and
            the salts of random draws. They may differ between occurrences, so they stay outside.
        body: The others.
        form: It is equal for occurrences that compute the same function.
    """

    def __init__(self, routine: Routine, operations: Operations, read: Collection[Any]) -> None:
        """`read` has the tensors that are needed outside the routine that computes them."""
        self.sources: list[mtf.Operation] = []
        inner = []
        from_sources: set[mtf.Tensor] = set()
        for operation in operations:
            if from_sources.issuperset(inputs_of(operation)):
                self.sources.append(operation)
                from_sources.update(operation.outputs)
            else:
                inner.append(operation)
        self.body = Subgraph([], [x for op in inner for x in op.outputs if x in read], inner)
        self.form = routine.settings, _structure(self.body)


def _structure(body: Subgraph) -> Hashable:
    """The kinds of a subgraph's operations, how they are connected, and their tensors' shapes."""
    tensors = [*body.inputs, *(x for op in body.operations for x in op.outputs)]
    place = {x: number for number, x in enumerate(tensors)}
    return (
        tuple((*x.shape, x.dtype) for x in tensors),
        tuple((type(op), *(place[x] for x in inputs_of(op))) for op in body.operations),
        tuple(place[x] for x in body.outputs),
    )


class _Call:
    """Stands, in lowering, for the operations of one occurrence of the routine `number`."""

    name = "routine"

    def __init__(self, body: Subgraph, number: int) -> None:
        self.inputs = body.inputs
        self._number = number
        self.outputs = body.outputs

    def lower(self, lowering: mtf.Lowering) -> None:
        """Emits the marker that calls the routine."""
        arguments = [lowering.tensors[x] for x in self.inputs]
        mesh_impl = lowering.mesh_impl(self.outputs[0])
        results = mesh_impl.call_routine(self._number, arguments, self.outputs)
        for output, result in zip(self.outputs, results, strict=True):
            lowering.set_tensor_lowering(output, result)


class SharedRoutines:
    """A step's graph, rewritten to be quicker to lower.

    Attributes:
        graph: It has a call in the place of each occurrence of a routine that has an equal.
        bodies: What the calls compute, by their numbers.
    """

    def __init__(self, step: Step) -> None:
        self._routines = step.graph.routines
        self._numbers: dict[Hashable, int] = {}
        self.bodies: list[Subgraph] = []
        results = [*step.outputs.values(), *step.updates.values()]
        operations = self._with_calls(step.graph.operations, results)
        self.graph = mesh_fields.with_operations(step.graph, operations)

    def _call(self, occurrence: _Occurrence) -> _Call:
        """The call for an occurrence. The first of its form gives the body."""
        if occurrence.form not in self._numbers:
            self._numbers[occurrence.form] = len(self.bodies)
            self.bodies.append(occurrence.body)
        return _Call(occurrence.body, self._numbers[occurrence.form])

    def _with_calls(self, operations: Operations, results: Tensors) -> list[Any]:
        """Rewrites the operations of the graph, or of a loop's body, which compute `results`."""
        routine_of = self._routines.get
        read = set(results)
        for op in operations:
            read.update(x for x in inputs_of(op) if routine_of(x.operation) is not routine_of(op))
        groups = [(x, list(group)) for x, group in itertools.groupby(operations, routine_of)]
        occurrences = [_Occurrence(x, group, read) if x else None for x, group in groups]
        counts = Counter(x.form for x in occurrences if x and x.body.outputs)

        rewritten: list[Any] = []
        for (_, group), occurrence in zip(groups, occurrences, strict=True):
            if occurrence and counts[occurrence.form] > 1:
                rewritten += [*occurrence.sources, self._call(occurrence)]
            else:
                rewritten += map(self._with_calls_inside, group)
        return rewritten

    def _with_calls_inside(self, operation: mtf.Operation) -> mtf.Operation:
        """The operation itself, or for a loop such as decoding's, a copy with a rewritten body."""
        if not isinstance(operation, mtf.WhileLoopOperation):
            return operation
        return mesh_fields.with_rewritten_body(operation, self._with_calls)
