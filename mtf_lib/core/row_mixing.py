"""Finding where a traced function lets the rows of a batch affect each other.

That decides whether computing the rows in parts gives the same result.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from mtf_lib.compat import mesh_fields
from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.layout import GROUPS, PIECES, counts_rows
from mtf_lib.core.repeat import Loop
from mtf_lib.core.subgraph import Subgraph, SubgraphOperation, inputs_of


def has_rows(x: mtf.Tensor) -> bool:
    """Whether a tensor has a dimension that counts the batch's rows."""
    return any(map(counts_rows, x.shape.dimension_names))


def _is_sum(op: mtf.Operation) -> bool:
    if isinstance(op, mtf.ReduceOperation):
        return mesh_fields.function_of(op) == "SUM"
    return isinstance(op, mtf.EinsumOperation)


def reductions_over_rows(
    operations: Iterable[mtf.Operation], flattened: Iterable[mtf.Dimension] = ()
) -> list[mtf.Operation]:
    """Those of `operations` that combine the rows of an input, by themselves or in their body.

    `flattened` are dimensions that a reshape is known to have merged the rows into.
    """
    merged = set(flattened)

    def holds_rows(x: mtf.Tensor) -> bool:
        return has_rows(x) or not merged.isdisjoint(x.shape)

    found = []
    for op in operations:
        if isinstance(op, SubgraphOperation):
            is_along_rows = isinstance(op, Loop) and counts_rows(op.dim.name)
            if is_along_rows or reductions_over_rows(op.body.operations, merged):
                found.append(op)
        elif any(map(holds_rows, op.inputs)) and not any(map(holds_rows, op.outputs)):
            reads_batch = any("batch" in x.shape.dimension_names for x in op.inputs)
            if isinstance(op, mtf.ReshapeOperation):
                merged.update((op.outputs[0].shape - op.inputs[0].shape).dims[:1])
            elif reads_batch or isinstance(op, mtf.ReduceOperation | mtf.EinsumOperation):
                found.append(op)
    return found


def gradient_mixes_rows(body: Subgraph, x: mtf.Tensor) -> bool:
    """Whether the gradient of one row of the parameter `x` depends on the other rows."""
    backward = body.backward([0], keep_products=False)
    if x not in backward.sources:
        return False
    dx = backward.body.outputs[backward.sources.index(x)]
    return bool(reductions_over_rows(replace(backward.body, outputs=[dx]).operations))


def constants_of(body: Subgraph) -> list[str]:
    """The numbers that are built into a function, such as a size that it divides by."""
    numbers = map(mesh_fields.built_in_number, body.operations)
    return [repr(x) for x in numbers if isinstance(x, float | np.floating)]


def rows_in_a_group(operations: Iterable[mtf.Operation]) -> int:
    """How many consecutive rows must stay together, because experts route them as one group."""
    together = 1
    pieces = 1
    for op in operations:
        if not isinstance(op, mtf.ReshapeOperation):
            continue
        before = dict(op.inputs[0].shape)
        after = dict(op.outputs[0].shape)
        pieces = math.lcm(pieces, after.get(PIECES, 1))
        if "batch" in before and GROUPS in after:
            groups = math.prod(size for name, size in after.items() if counts_rows(name))
            together = math.lcm(together, max(before["batch"] // groups, 1))
    return together * pieces


def is_separable(body: Subgraph, reductions: Sequence[mtf.Operation]) -> bool:
    """Whether `body` can be computed for some rows at a time, and then finished from their sums.

    Its first output has rows, and may depend on none of the `reductions`. The others may depend
    on the rows only through those, which must be sums. Batch norm fails the first test.
    """
    reduced: set[mtf.Tensor] = set()
    for op in body.operations:
        reads_reduced = not reduced.isdisjoint(inputs_of(op))
        if op in reductions and (reads_reduced or not _is_sum(op)):
            return False
        if op in reductions or reads_reduced:
            reduced.update(op.outputs)
    y, *others = body.outputs
    sums = [op.outputs[0] for op in reductions]
    rest = Subgraph(sums, others, body.every_operation)
    return y not in reduced and not any(map(has_rows, rest.used))
