"""Taking tokens to their experts and back: into buffers of fixed capacity, or dropless.

Either gives each token the gated sum of the outputs of the experts that serve it.
Only this module and the layer's grouping look at the mesh, and only to decide what to send.
"""

from collections.abc import Sequence
from dataclasses import replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.grouped import product_by_runs
from mtf_lib.core.layout import ON_AXIS, SENT
from mtf_lib.core.rows import add_rows, gather_rows
from mtf_lib.layers.context import Context
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.routing import Routing

Dimensions = Sequence[mtf.Dimension]


def _shards(x: mtf.Tensor, dim: mtf.Dimension) -> list[mtf.Dimension]:
    """A dimension for each mesh axis that splits `dim`."""
    placement = x.graph.placement
    axes = placement.axes(dim.name)
    return [mtf.Dimension(ON_AXIS + axis, placement.mesh.ways([axis])) for axis in axes]


def _merged(name: str, dims: Dimensions) -> mtf.Dimension:
    return mtf.Dimension(name, mtf.Shape(dims).size)


def _weighted(y: mtf.Tensor, gate: mtf.Tensor) -> mtf.Tensor:
    return mtf.cast(mtf.cast(y, tf.float32) * gate, y.dtype)


def with_capacity(
    x: mtf.Tensor, routing: Routing, experts: Experts, grid: Dimensions, context: Context
) -> mtf.Tensor:
    """Fills [experts, *groups, slots], and trades the groups' split for the experts'."""
    *groups, group, d_model = x.shape.dims
    choices = routing.expert.shape[-1]
    everyone, capacity = _merged("_experts", grid), mtf.Dimension("_slots", routing.capacity)
    queue, places = _merged("_queue", [group, choices]), _merged("_places", [everyone, capacity])

    place = ops.select(routing.served, routing.expert * capacity.size + routing.slot, -1)
    place = mtf.reshape(place, [*groups, queue])
    numbers = mtf.broadcast(ops.indices(x.mesh, queue) + 1, place.shape)
    occupant = add_rows(numbers, places, place, mtf.Shape([*groups, places])) - 1
    occupant = mtf.reshape(occupant, [*groups, everyone, capacity])
    occupant = mtf.transpose(occupant, [everyone, *groups, capacity])
    token = ops.elementwise(lambda number: number // choices.size, occupant)

    def multiply(rows: mtf.Tensor, matrices: mtf.Tensor) -> mtf.Tensor:
        return mtf.einsum([rows, matrices], [*rows.shape.dims[:-1], matrices.shape[-1]])

    taken = [shard for dim in grid for shard in _shards(x, dim)]
    senders = [mtf.Dimension(SENT + d.name, d.size) if d in taken else d for d in groups]
    sent = gather_rows(x, group, token)
    y = experts(mtf.reshape(sent, [*grid, *senders, capacity, d_model]), grid, multiply, context)
    gate = gather_rows(mtf.reshape(routing.gate, place.shape), queue, occupant)
    return add_rows(_weighted(mtf.reshape(y, sent.shape), gate), group, token, x.shape)


def _sorted_by_expert(
    expert: mtf.Tensor, held: mtf.Tensor, shape: mtf.Shape
) -> tuple[mtf.Tensor, mtf.Tensor]:
    """The choices that go to each device's experts, in order, and how many go to each."""
    groups, queue = expert.shape.dims[:-1], expert.shape[-1]

    def matches(wanted: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.equal(tf.reshape(wanted, [-1, 1]), tf.reshape(own, [-1])), tf.int32)

    def count(wanted: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
        sizes = tf.reduce_sum(matches(wanted, own), 0)
        return tf.reshape(sizes, [*wanted.shape[:-1], *own.shape])

    def order(wanted: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
        hits = matches(wanted, own)
        start = tf.cumsum(tf.reduce_sum(hits, 0), exclusive=True)
        row = tf.reduce_sum(hits * (start + tf.cumsum(hits, 0)), 1) - 1
        numbers = tf.math.unsorted_segment_sum(tf.range(queue.size) + 1, row, queue.size) - 1
        return tf.reshape(numbers, [1] * (shape.ndims - 1) + [queue.size])

    sizes_shape = mtf.Shape([*groups, *held.shape])
    return (
        ops.on_slices(order, [expert, held], shape, tf.int32, name="order"),
        ops.on_slices(count, [expert, held], sizes_shape, tf.int32, name="sizes"),
    )


def dropless(
    x: mtf.Tensor, routing: Routing, experts: Experts, grid: Dimensions, context: Context
) -> mtf.Tensor:
    """Shows the tokens to all devices that share the experts out. Each works on its own experts'.

    Any expert may be chosen by every token, so no smaller exchange of fixed size would do.
    """
    *layout, d_model = x.shape.dims
    choices = routing.expert.shape[-1]
    shards, local_grid = [], []
    for dim in grid:
        own = _shards(x, dim)
        shards += own
        local_grid += [*own, mtf.Dimension(f"_own_{dim.name}", dim.size // mtf.Shape(own).size)]
    apart = [dim for dim in layout if dim.name.startswith(ON_AXIS) and dim not in shards]
    together = [dim for dim in layout if dim not in apart]
    tokens, queue = _merged("_tokens", together), _merged("_queue", [*together, choices])

    def shown(y: mtf.Tensor, *merged: mtf.Dimension) -> mtf.Tensor:
        return mtf.reshape(mtf.transpose(y, [*apart, *together, y.shape[-1]]), [*apart, *merged])

    expert = shown(ops.select(routing.served, routing.expert, -1), queue)
    held = mtf.reshape(ops.indices(x.mesh, _merged("_experts", grid)), local_grid)
    rows = mtf.Shape([*apart, *shards, mtf.Dimension("_rows", queue.size)])
    occupant, sizes = _sorted_by_expert(expert, held, rows)
    token = ops.elementwise(lambda number: number // choices.size, occupant)

    if context.random and experts.dropout_rate:
        # A row's place depends on the mesh, so its dropout is keyed on whose choice it holds.
        numbers = context.random.numbered(_merged("_numbers", routing.expert.shape.dims))
        numbers = shown(mtf.reshape(numbers, routing.expert.shape), queue)
        context = replace(
            context, random=context.random.keyed(gather_rows(numbers, queue, occupant))
        )

    def multiply(y: mtf.Tensor, matrices: mtf.Tensor) -> mtf.Tensor:
        own = mtf.reshape(matrices, [*local_grid, *matrices.shape.dims[-2:]])
        return product_by_runs(y, own, sizes)

    everything = shown(x, tokens, d_model)
    y = experts(gather_rows(everything, tokens, token), grid, multiply, context)
    gate = gather_rows(shown(routing.gate, queue), queue, occupant)
    total = add_rows(_weighted(y, gate), tokens, token, everything.shape)
    return mtf.transpose(mtf.reshape(total, [*apart, *together, d_model]), x.shape)
