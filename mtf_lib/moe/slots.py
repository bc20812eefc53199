"""Giving choices their slots in the experts' buffers. Ties go to the earlier token.

The functions named `assign_...` differ in the order in which choices queue. Each takes:

    expert: The expert of each choice, [*groups, _group, _choices].
    wanted: Whether the choice is made at all. It is broadcast to that shape.
    capacity: The slots that each expert has for each group. None serves every choice.

They return each choice's slot, or NO_SLOT if it is not wanted or its expert is full.
"""

from collections.abc import Callable

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.moe.routing import NO_SLOT


def descending_ranks(keys: tf.Tensor) -> tf.Tensor:
    """Each entry's place when the last axis is sorted from the highest down."""
    size = keys.shape[-1]
    order = tf.math.top_k(keys, size).indices
    # Sorting a permutation upwards gives its inverse.
    return tf.math.top_k(-order, size).indices


def _queues(expert: tf.Tensor, wanted: tf.Tensor, num_experts: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Queues tokens at their chosen experts, in the order of the last axis of `expert`.

    A choice counts only where `wanted` is true. Returns two tensors of [..., choices, experts]: 1
    where a choice is in an expert's queue, and how many earlier choices are in that queue.
    """
    in_queue = tf.one_hot(tf.where(wanted, expert, -1), num_experts, dtype=tf.int32)
    return in_queue, tf.cumsum(in_queue, -2, exclusive=True)


def _slot_if_room(place: tf.Tensor, wanted: tf.Tensor, capacity: int | None) -> tf.Tensor:
    """A choice's slot in its expert's buffer: its `place` in the queue, if below `capacity`.

    A choice that is past the capacity, or not `wanted`, gets NO_SLOT.
    """
    return tf.where(wanted & (place < capacity), place, NO_SLOT)


def _first_come_first_served(
    expert: tf.Tensor, wanted: tf.Tensor, num_experts: int, capacity: int | None
) -> tf.Tensor:
    """Gives each choice the next free slot in its expert's buffer, in the order of the last axis.

    A choice that is not `wanted`, or whose expert has filled its `capacity`, gets NO_SLOT.
    """
    in_queue, ahead = _queues(expert, wanted, num_experts)
    return _slot_if_room(tf.reduce_sum(in_queue * ahead, -1), wanted, capacity)


def _flatten_choices(part: tf.Tensor) -> tf.Tensor:
    """Reshapes [*groups, tokens, choices] to [groups, tokens * choices]."""
    *_, tokens, choices = part.shape
    return tf.reshape(part, [-1, tokens * choices])


def _assign_on_each_device(
    assign: Callable[..., tf.Tensor],
    capacity: int | None,
    expert: mtf.Tensor,
    wanted: mtf.Tensor,
    *more: mtf.Tensor,
) -> mtf.Tensor:
    """Gives out experts' buffer slots by `assign(expert, wanted, *more)` on each device's slice.

    `wanted` is first broadcast to the shape of `expert`. With no `capacity`, `assign` is skipped:
    each wanted choice gets slot 0, which only marks it as served, and the others NO_SLOT.
    """
    wanted = ops.elementwise(
        lambda like, part: tf.broadcast_to(part, like.shape), expert, wanted, dtype=tf.bool
    )
    if capacity is None:
        return ops.elementwise(lambda part: tf.where(part, 0, NO_SLOT), wanted, dtype=tf.int32)
    return ops.on_slices(assign, [expert, wanted, *more], expert.shape, tf.int32, name="slots")


def assign_by_rank(
    expert: mtf.Tensor,
    wanted: mtf.Tensor,
    num_experts: int,
    capacity: int | None,
    one_per_token: bool = False,
) -> mtf.Tensor:
    """Gives experts' buffer slots to all first choices in token order, then to second ones, etc.

    `expert` and the result are [*groups, _group, _choices]. A choice gets NO_SLOT if it is not
    `wanted`, or its expert has `capacity` tokens of the group already. With `one_per_token` and a
    capacity, a token that has a slot asks for no other.
    """

    def assign(expert: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        slots = []
        queue_lengths = 0
        still_asking = True
        by_rank = zip(tf.unstack(expert, axis=-1), tf.unstack(wanted, axis=-1), strict=True)
        for choice, is_wanted in by_rank:
            is_wanted &= still_asking
            in_queue, ahead = _queues(choice, is_wanted, num_experts)
            place = tf.reduce_sum(in_queue * (ahead + queue_lengths), -1)
            slot = _slot_if_room(place, is_wanted, capacity)
            slots.append(slot)
            queue_lengths += tf.reduce_sum(in_queue, -2, keepdims=True)
            if one_per_token:
                still_asking = is_wanted & tf.equal(slot, NO_SLOT)
        return tf.stack(slots, -1)

    return _assign_on_each_device(assign, capacity, expert, wanted)


def assign_by_token(
    expert: mtf.Tensor, wanted: mtf.Tensor, num_experts: int, capacity: int | None
) -> mtf.Tensor:
    """Gives experts' buffer slots token by token, so no token's slots depend on a later token.

    `expert` and the result are [*groups, _group, _choices]. A choice gets NO_SLOT if it is not
    `wanted`, or its expert has `capacity` tokens of the group already.
    """

    def assign(expert: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        slots = _first_come_first_served(
            _flatten_choices(expert), _flatten_choices(wanted), num_experts, capacity
        )
        return tf.reshape(slots, expert.shape)

    return _assign_on_each_device(assign, capacity, expert, wanted)


def assign_by_priority(
    expert: mtf.Tensor,
    wanted: mtf.Tensor,
    priority: mtf.Tensor,
    num_experts: int,
    capacity: int | None,
) -> mtf.Tensor:
    """Gives experts' buffer slots to the choices of highest `priority` first, in each group.

    `expert`, `priority` and the result are [*groups, _group, _choices]. A choice gets NO_SLOT if it
    is not `wanted`, or its expert has `capacity` tokens of the group already.
    """

    def assign(expert: tf.Tensor, wanted: tf.Tensor, priority: tf.Tensor) -> tf.Tensor:
        priority = _flatten_choices(priority)
        order = tf.math.top_k(priority, priority.shape[-1]).indices
        sorted_expert = tf.gather(_flatten_choices(expert), order, batch_dims=1)
        sorted_wanted = tf.gather(_flatten_choices(wanted), order, batch_dims=1)
        sorted_slots = _first_come_first_served(sorted_expert, sorted_wanted, num_experts, capacity)
        slots = tf.gather(sorted_slots, descending_ranks(priority), batch_dims=1)
        return tf.reshape(slots, expert.shape)

    return _assign_on_each_device(assign, capacity, expert, wanted, priority)
