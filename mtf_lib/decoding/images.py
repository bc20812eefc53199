"""Sampling images, a value at a time, in one loop on the devices."""

import itertools

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.layout import Placement
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import Step, building
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import TokenRules
from mtf_lib.layers.context import Context, Tokens
from mtf_lib.models.image_transformer import LEVELS, START, ImageTransformer


def image_step(
    model: ImageTransformer, placement: Placement, rows: int, sampling: Sampling
) -> Step:
    """Takes `seed`, and each image's `example` number and `label`. Gives all their `values`."""
    for name in "length", "rows", "columns":  # A step has one value, which cannot be shared out.
        placement = placement.without(name)
    with building(placement) as graph:
        batch, size = mtf.Dimension("batch", rows), mtf.Shape(model.grid).size
        seed, example = graph.input("seed"), graph.input("example", [batch])
        label = graph.input("label", [batch]) if model.conditional else None
        slots = ops.indices(graph.mesh, mtf.Dimension("memory_length", size))
        memory = Tokens(mtf.ones_like(slots), slots, slots)

        def emit(
            logits: mtf.Tensor, turn: mtf.Tensor, values: mtf.Tensor
        ) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
            random = RandomStream(seed, example, turn)
            value = sampling.choose(logits, TokenRules(LEVELS.size), random)
            return mtf.less(turn + 1, size), [value, turn + 1, ops.write(values, value, turn)]

        def body(carried: list[mtf.Tensor]) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
            value, turn, values, *rest = carried
            states = iter(rest)
            cache = tuple(tuple(itertools.islice(states, len(x))) for x in first.cache)
            tokens = Tokens(mtf.ones_like(turn), turn, turn)
            context = Context(tokens, memory, cache_size=size, grid=model.grid)
            found = model.logits(value, label, context, cache)
            go_on, carried = emit(found.value, turn, values)
            return go_on, [*carried, *itertools.chain(*found.cache)]

        zero, one = mtf.constant(graph.mesh, 0, dtype=tf.int32), mtf.Dimension("length", 1)
        context = model.context(ops.indices(graph.mesh, one), False, size)
        first = model.logits(mtf.broadcast(zero + START, [batch, one]), label, context)
        blank = mtf.broadcast(zero, [batch, mtf.Dimension("_values", size)])
        go_on, carried = emit(ops.last(first.value, one), zero, blank)
        _, _, values, *_ = ops.loop(body, go_on, [*carried, *itertools.chain(*first.cache)])
        return graph.finish("sampling", {"values": values})
