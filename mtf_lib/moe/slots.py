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
    """Lines the choices along the last axis up at their experts.

    Returns two tensors of [..., choices, experts]: 1 where a choice is in an expert's queue, and
    how many earlier choices are in that queue.
    """
    in_queue = tf.one_hot(tf.where(wanted, expert, -1), num_experts, dtype=tf.int32)
    return in_queue, tf.cumsum(in_queue, -2, exclusive=True)


def _slot_if_room(place: tf.Tensor, wanted: tf.Tensor, capacity: int | None) -> tf.Tensor:
    """A choice's place in its queue is its slot, if the expert has that many."""
    return tf.where(wanted & (place < capacity), place, NO_SLOT)


def _first_come_first_served(
    expert: tf.Tensor, wanted: tf.Tensor, num_experts: int, capacity: int | None
) -> tf.Tensor:
    """The slots of choices that queue in the order of the last axis."""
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
    """Runs `assign(expert, wanted, *more)` on slices. Without a capacity there is no queue."""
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
    """Gives slots to all first choices in token order, then to the second choices, and so on.

    With `one_per_token`, a token that has a slot asks for no other.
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
    """Gives slots to all of a token's choices before the next's, so none depends on a later one."""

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
    """Gives slots to the choices with the highest `priority` first, wherever they stand."""

    def assign(expert: tf.Tensor, wanted: tf.Tensor, priority: tf.Tensor) -> tf.Tensor:
        priority = _flatten_choices(priority)
        order = tf.math.top_k(priority, priority.shape[-1]).indices
        sorted_expert = tf.gather(_flatten_choices(expert), order, batch_dims=1)
        sorted_wanted = tf.gather(_flatten_choices(wanted), order, batch_dims=1)
        sorted_slots = _first_come_first_served(sorted_expert, sorted_wanted, num_experts, capacity)
        slots = tf.gather(sorted_slots, descending_ranks(priority), batch_dims=1)
        return tf.reshape(slots, expert.shape)

    return _assign_on_each_device(assign, capacity, expert, wanted, priority)
