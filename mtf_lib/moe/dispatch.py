"""Taking tokens to their experts and back, in buffers of fixed capacity.

This module and `dropless.py` map `x` of [*groups, _group, d_model] to the same shape, and give each
token the gated sum of the outputs of the experts that serve it. Both number the choices along one
dimension, `_queue`, token by token, and note for each row of an expert's input which choice it
holds, or -1 for none.

Only these modules and the layer's grouping look at the mesh, and only to decide what to send.
"""

from collections.abc import Sequence

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.layout import ON_AXIS, SENT
from mtf_lib.core.rows import add_rows, gather_rows
from mtf_lib.layers.context import Context
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.routing import Routing

Dimensions = Sequence[mtf.Dimension]


def device_dims(graph: mtf.Graph, dims: Dimensions) -> list[mtf.Dimension]:
    """For each mesh axis that splits one of `dims`, a dimension with one entry for each device."""
    placement = graph.placement
    axes = [axis for dim in dims for axis in placement.axes(dim.name)]
    return [mtf.Dimension(ON_AXIS + axis, placement.mesh.ways([axis])) for axis in axes]


def merge_dims(name: str, dims: Dimensions) -> mtf.Dimension:
    """One dimension that is as large as all of `dims` together."""
    return mtf.Dimension(name, mtf.Shape(dims).size)


def token_of_choice(choice: mtf.Tensor, choices: mtf.Dimension) -> mtf.Tensor:
    """Converts an index into the flattened [tokens, choices] to its token's index. -1 stays -1."""
    return ops.elementwise(lambda number: number // choices.size, choice)


def _choice_in_each_slot(
    routing: Routing, queue: mtf.Dimension, all_experts: mtf.Dimension, slots: mtf.Dimension
) -> mtf.Tensor:
    """Inverts a routing: for each slot of each expert's buffer, which choice of a token fills it.

    The result is [all_experts, *groups, slots], with -1 in an empty slot. Its entries index
    `queue`, a group's [tokens, choices] flattened.
    """
    *groups, _group, _choices = routing.expert.shape.dims
    all_slots = merge_dims("_places", [all_experts, slots])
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
    queue = merge_dims("_queue", [group, choices])
    slots = mtf.Dimension("_slots", routing.capacity)
    choice = _choice_in_each_slot(routing, queue, merge_dims("_experts", expert_dims), slots)
    token = token_of_choice(choice, choices)

    # A mesh axis that splits the experts cannot split the groups too, so these get another name.
    expert_devices = device_dims(x.graph, expert_dims)
    senders = [
        mtf.Dimension(SENT + dim.name, dim.size) if dim in expert_devices else dim for dim in groups
    ]
    buffers = gather_rows(x, group, token)
    at_experts = mtf.reshape(buffers, [*expert_dims, *senders, slots, d_model])
    outputs = mtf.reshape(experts(at_experts, expert_dims, None, context), buffers.shape)
    gate = gather_rows(mtf.reshape(routing.gate, [*groups, queue]), queue, choice)
    return mtf.cast(add_rows(mtf.to_float(outputs) * gate, group, token, x.shape), x.dtype)
