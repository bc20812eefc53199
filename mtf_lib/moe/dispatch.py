"""Taking tokens to their experts and back: into buffers of fixed capacity, or dropless.

Either maps `x` of [*groups, _group, d_model] to the same shape, and gives each token the gated sum
of the outputs of the experts that serve it. Both number the choices along one dimension, `_queue`,
token by token, and note for each row of an expert's input which choice it holds, or -1 for none.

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


def _device_dims(graph: mtf.Graph, dims: Dimensions) -> list[mtf.Dimension]:
    """For each mesh axis that splits one of `dims`, a dimension with one entry for each device."""
    placement = graph.placement
    axes = [axis for dim in dims for axis in placement.axes(dim.name)]
    return [mtf.Dimension(ON_AXIS + axis, placement.mesh.ways([axis])) for axis in axes]


def _merge_dims(name: str, dims: Dimensions) -> mtf.Dimension:
    """One dimension that is as large as all of `dims` together."""
    return mtf.Dimension(name, mtf.Shape(dims).size)


def _token_of_choice(choice: mtf.Tensor, choices: mtf.Dimension) -> mtf.Tensor:
    """Converts an index into the flattened [tokens, choices] to its token's index. -1 stays -1."""
    return ops.elementwise(lambda number: number // choices.size, choice)


def _apply_gate(y: mtf.Tensor, gate: mtf.Tensor) -> mtf.Tensor:
    """`y * gate`, computed in float32, in the type of `y`."""
    return mtf.cast(mtf.cast(y, tf.float32) * gate, y.dtype)


def _choice_in_each_slot(
    routing: Routing, queue: mtf.Dimension, all_experts: mtf.Dimension, slots: mtf.Dimension
) -> mtf.Tensor:
    """Inverts a routing: for each slot of each expert's buffer, which choice of a token fills it.

    The result is [all_experts, *groups, slots], with -1 in an empty slot. Its entries index
    `queue`, a group's [tokens, choices] flattened.
    """
    *groups, _group, _choices = routing.expert.shape.dims
    all_slots = _merge_dims("_places", [all_experts, slots])
    slot = ops.select(routing.served, routing.expert * slots.size + routing.slot, -1)
    slot = mtf.reshape(slot, [*groups, queue])
    # Counting from 1 while scattering leaves an empty slot with -1 afterwards.
    numbers = mtf.broadcast(ops.indices(slot.mesh, queue) + 1, slot.shape)
    choice = add_rows(numbers, all_slots, slot, mtf.Shape([*groups, all_slots])) - 1
    choice = mtf.reshape(choice, [*groups, all_experts, slots])
    return mtf.transpose(choice, [all_experts, *groups, slots])


def with_capacity(
    x: mtf.Tensor, routing: Routing, experts: Experts, expert_dims: Dimensions, context: Context
) -> mtf.Tensor:
    """Sends tokens to their experts in fixed-size buffers, and sums each one's gated outputs.

    `x` and the result are tokens in routing groups, [*groups, _group, d_model]. The buffers,
    [experts, *groups, slots, d_model], are filled on the tokens' devices. Reshaping them then
    trades the split of the groups for that of the experts, which is an all-to-all.
    """
    *groups, group, d_model = x.shape.dims
    choices = routing.expert.shape[-1]
    queue = _merge_dims("_queue", [group, choices])
    slots = mtf.Dimension("_slots", routing.capacity)
    choice = _choice_in_each_slot(routing, queue, _merge_dims("_experts", expert_dims), slots)
    token = _token_of_choice(choice, choices)

    def multiply(rows: mtf.Tensor, matrices: mtf.Tensor) -> mtf.Tensor:
        return mtf.einsum([rows, matrices], [*rows.shape.dims[:-1], matrices.shape[-1]])

    # A mesh axis that splits the experts cannot split the groups too, so these get another name.
    expert_devices = _device_dims(x.graph, expert_dims)
    senders = [
        mtf.Dimension(SENT + dim.name, dim.size) if dim in expert_devices else dim for dim in groups
    ]
    buffers = gather_rows(x, group, token)
    at_experts = mtf.reshape(buffers, [*expert_dims, *senders, slots, d_model])
    outputs = mtf.reshape(experts(at_experts, expert_dims, multiply, context), buffers.shape)
    gate = gather_rows(mtf.reshape(routing.gate, [*groups, queue]), queue, choice)
    return add_rows(_apply_gate(outputs, gate), group, token, x.shape)


def _experts_by_device(graph: mtf.Graph, expert_dims: Dimensions) -> list[mtf.Dimension]:
    """Cuts each of `expert_dims` into the devices that split it, and the experts on each."""
    dims = []
    for dim in expert_dims:
        devices = _device_dims(graph, [dim])
        per_device = mtf.Dimension(f"_own_{dim.name}", dim.size // mtf.Shape(devices).size)
        dims += [*devices, per_device]
    return dims


def _sort_by_expert(
    expert: mtf.Tensor, local_experts: mtf.Tensor, rows_shape: mtf.Shape
) -> tuple[mtf.Tensor, mtf.Tensor]:
    """On each device, sorts the tokens' choices of that device's experts by expert.

    `expert` is each choice's expert, or -1 if it is not served, as [*groups, _queue], where
    `_queue` is [tokens, choices] flattened. `local_experts` is the experts' numbers, split over
    devices as their weights are.

    Returns the index along `_queue` that each row of `rows_shape` holds, or -1 for an unused row,
    and the number of consecutive rows that each expert has.
    """
    *groups, queue = expert.shape.dims

    def matches(chosen: tf.Tensor, local: tf.Tensor) -> tf.Tensor:
        """[choices, local experts]: 1 where a choice goes to an expert."""
        return tf.cast(tf.equal(tf.reshape(chosen, [-1, 1]), tf.reshape(local, [-1])), tf.int32)

    def run_lengths(chosen: tf.Tensor, local: tf.Tensor) -> tf.Tensor:
        """How many of the choices go to each of this device's experts."""
        lengths = tf.reduce_sum(matches(chosen, local), 0)
        return tf.reshape(lengths, [*chosen.shape[:-1], *local.shape])

    def choice_in_each_row(chosen: tf.Tensor, local: tf.Tensor) -> tf.Tensor:
        """The number of the choice in each row of the sorted queue, or -1 in an empty row."""
        hits = matches(chosen, local)
        run_start = tf.cumsum(tf.reduce_sum(hits, 0), exclusive=True)
        # A choice for another device's expert gets the row -1, which the scatter passes over.
        row = tf.reduce_sum(hits * (run_start + tf.cumsum(hits, 0)), 1) - 1
        numbers = tf.math.unsorted_segment_sum(tf.range(queue.size) + 1, row, queue.size) - 1
        return tf.reshape(numbers, [1] * (rows_shape.ndims - 1) + [queue.size])

    inputs = [expert, local_experts]
    lengths_shape = mtf.Shape([*groups, *local_experts.shape])
    return (
        ops.on_slices(choice_in_each_row, inputs, rows_shape, tf.int32, name="order"),
        ops.on_slices(run_lengths, inputs, lengths_shape, tf.int32, name="sizes"),
    )


def dropless(
    x: mtf.Tensor, routing: Routing, experts: Experts, expert_dims: Dimensions, context: Context
) -> mtf.Tensor:
    """Sends tokens to their experts with no capacity limit, and sums each one's gated outputs.

    `x` and the result are tokens in routing groups, [*groups, _group, d_model]. The devices that
    split the experts all-gather their tokens, and each sorts those for its own experts into one
    grouped matrix product. Any expert may be chosen by every token, so no smaller exchange of fixed
    size would do.
    """
    *token_dims, d_model = x.shape.dims
    choices = routing.expert.shape[-1]
    expert_devices = _device_dims(x.graph, expert_dims)
    by_device = _experts_by_device(x.graph, expert_dims)
    # Along a mesh axis that splits only the tokens, nothing is exchanged.
    still_split = [d for d in token_dims if d.name.startswith(ON_AXIS) and d not in expert_devices]
    gathered = [dim for dim in token_dims if dim not in still_split]
    tokens = _merge_dims("_tokens", gathered)
    queue = _merge_dims("_queue", [*gathered, choices])

    def all_gather(y: mtf.Tensor, *merged: mtf.Dimension) -> mtf.Tensor:
        """Reshapes [*token_dims, last] to [*still_split, *merged].

        Merging the dimensions that count the experts' devices gathers their tokens.
        """
        y = mtf.transpose(y, [*still_split, *gathered, y.shape[-1]])
        return mtf.reshape(y, [*still_split, *merged])

    expert = all_gather(ops.select(routing.served, routing.expert, -1), queue)
    local_experts = mtf.reshape(
        ops.indices(x.mesh, _merge_dims("_experts", expert_dims)), by_device
    )
    rows_shape = mtf.Shape([*still_split, *expert_devices, mtf.Dimension("_rows", queue.size)])
    choice, run_lengths = _sort_by_expert(expert, local_experts, rows_shape)
    token = _token_of_choice(choice, choices)

    if context.random and experts.dropout_rate:
        # A row's place depends on the mesh, so its dropout is keyed on whose choice it holds.
        numbers = context.random.numbered(_merge_dims("_numbers", routing.expert.shape.dims))
        numbers = all_gather(mtf.reshape(numbers, routing.expert.shape), queue)
        random = context.random.keyed(gather_rows(numbers, queue, choice))
        context = replace(context, random=random)

    def multiply(rows: mtf.Tensor, matrices: mtf.Tensor) -> mtf.Tensor:
        *_, inputs, outputs = matrices.shape
        local_matrices = mtf.reshape(matrices, [*by_device, inputs, outputs])
        return product_by_runs(rows, local_matrices, run_lengths)

    all_tokens = all_gather(x, tokens, d_model)
    y = experts(gather_rows(all_tokens, tokens, token), expert_dims, multiply, context)
    gate = gather_rows(all_gather(routing.gate, queue), queue, choice)
    total = add_rows(_apply_gate(y, gate), tokens, token, all_tokens.shape)
    return mtf.transpose(mtf.reshape(total, [*still_split, *gathered, d_model]), x.shape)
