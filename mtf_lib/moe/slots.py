"""Choosing experts, and queueing for their slots. Ties go to the lower expert or earlier token."""

from collections.abc import Callable, Sequence

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.moe.routing import NO_SLOT, choices_dimension


def best(scores: mtf.Tensor, count: int) -> mtf.Tensor:
    """The indices of the `count` highest along the last dimension, the highest first."""
    last = scores.shape[-1]

    def local(part: tf.Tensor) -> tf.Tensor:
        found = []
        for _ in range(count):
            found.append(tf.argmax(part, -1, tf.int32)[..., None])
            part = tf.where(tf.equal(tf.range(last.size), found[-1]), float("-inf"), part)
        return tf.concat(found, -1)

    shape = scores.shape - last + choices_dimension(count)
    return ops.on_slices(local, [scores], shape, tf.int32, name="best", whole=[last])


def indicator(index: mtf.Tensor, dim: mtf.Dimension) -> mtf.Tensor:
    """Float32 with the dimensions of `index` and then `dim`: 1 where they agree."""
    return ops.on_slices(
        lambda part: tf.one_hot(part, dim.size), [index], index.shape + dim, tf.float32, name="is"
    )


def chosen(values: mtf.Tensor, index: mtf.Tensor) -> mtf.Tensor:
    """The entries of the last dimension of `values` that `index` names."""
    picked = ops.select(mtf.cast(indicator(index, values.shape[-1]), tf.bool), values, 0)
    return mtf.reduce_sum(picked, output_shape=index.shape)


def nth(x: mtf.Tensor, rank: int) -> mtf.Tensor:
    """One of each token's choices."""
    choices = x.shape[-1]
    return mtf.reshape(mtf.slice(x, rank, 1, choices.name), x.shape - choices)


def stacked(choices: Sequence[mtf.Tensor]) -> mtf.Tensor:
    return mtf.stack(list(choices), choices_dimension(0).name, choices[0].shape.ndims)


def ranks(keys: tf.Tensor) -> tf.Tensor:
    """Each entry's place when the last dimension is sorted from the highest down."""
    size = keys.shape[-1]
    return tf.math.top_k(-tf.math.top_k(keys, size).indices, size).indices


def queue(expert: tf.Tensor, wanted: tf.Tensor, experts: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Along the last dimension: who stands in each expert's queue, and how many stand before."""
    stands = tf.one_hot(tf.where(wanted, expert, -1), experts, dtype=tf.int32)
    return stands, tf.cumsum(stands, -2, exclusive=True)


def _assign(
    local: Callable[..., tf.Tensor],
    capacity: int | None,
    expert: mtf.Tensor,
    wanted: mtf.Tensor,
    *more: mtf.Tensor,
) -> mtf.Tensor:
    wanted = ops.elementwise(
        lambda x, y: tf.broadcast_to(y, x.shape), expert, wanted, dtype=tf.bool
    )
    if capacity is None:
        return ops.elementwise(lambda x: tf.where(x, 0, NO_SLOT), wanted, dtype=tf.int32)
    return ops.on_slices(local, [expert, wanted, *more], expert.shape, tf.int32, name="slots")


def _if_room(place: tf.Tensor, wanted: tf.Tensor, capacity: int | None) -> tf.Tensor:
    return tf.where(wanted & (place < capacity), place, NO_SLOT)


def rank_by_rank(
    expert: mtf.Tensor,
    wanted: mtf.Tensor,
    experts: int,
    capacity: int | None,
    one_each: bool = False,
) -> mtf.Tensor:
    """Slots go to all first choices in token order, then to the second choices, and so on.

    With `one_each`, a token that has a slot asks for no other.
    """

    def local(choices: tf.Tensor, wishes: tf.Tensor) -> tf.Tensor:
        slots, taken, waiting = [], 0, True
        for choice, wish in zip(
            tf.unstack(choices, axis=-1), tf.unstack(wishes, axis=-1), strict=True
        ):
            wish &= waiting
            stands, before = queue(choice, wish, experts)
            slots.append(_if_room(tf.reduce_sum(stands * (before + taken), -1), wish, capacity))
            taken += tf.reduce_sum(stands, -2, keepdims=True)
            if one_each:
                waiting = wish & tf.equal(slots[-1], NO_SLOT)
        return tf.stack(slots, -1)

    return _assign(local, capacity, expert, wanted)


def _in_order(choice: tf.Tensor, wish: tf.Tensor, experts: int, capacity: int | None) -> tf.Tensor:
    stands, before = queue(choice, wish, experts)
    return _if_room(tf.reduce_sum(stands * before, -1), wish, capacity)


def _flat(part: tf.Tensor) -> tf.Tensor:
    return tf.reshape(part, [-1, part.shape[-2] * part.shape[-1]])


def token_by_token(
    expert: mtf.Tensor, wanted: mtf.Tensor, experts: int, capacity: int | None
) -> mtf.Tensor:
    """Slots go to all of a token's choices before the next token's, so none depends on a later."""

    def local(choices: tf.Tensor, wishes: tf.Tensor) -> tf.Tensor:
        return tf.reshape(
            _in_order(_flat(choices), _flat(wishes), experts, capacity), choices.shape
        )

    return _assign(local, capacity, expert, wanted)


def by_priority(
    expert: mtf.Tensor, wanted: mtf.Tensor, priority: mtf.Tensor, experts: int, capacity: int | None
) -> mtf.Tensor:
    """A full expert keeps the choices with the highest `priority`."""

    def local(choices: tf.Tensor, wishes: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        keys = _flat(keys)
        order = tf.math.top_k(keys, keys.shape[-1]).indices
        choice, wish = (tf.gather(_flat(x), order, batch_dims=1) for x in (choices, wishes))
        slots = tf.gather(_in_order(choice, wish, experts, capacity), ranks(keys), batch_dims=1)
        return tf.reshape(slots, choices.shape)

    return _assign(local, capacity, expert, wanted, priority)
