"""Sending each choice of a token to the device of its expert, a fixed number of them at a time."""

import math

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.layout import SENT
from mtf_lib.moe.dispatch import Dimensions

# A round has room for this many times a device's even share, so that one round is usually enough.
_SLACK = 1.5
_LEAST_SLOTS = 8


class _LargestAnywhere(mtf.Operation):
    """The largest entry of a tensor on any device of the mesh, as a scalar that all agree on."""

    def __init__(self, x: mtf.Tensor) -> None:
        super().__init__([x], name="largest_anywhere")
        self._outputs = [mtf.Tensor(self, mtf.Shape([]), x.dtype)]

    def lower(self, lowering: mtf.Lowering) -> None:
        """Reduces over every axis. In a pipeline, even a tensor that is not split may differ."""
        mesh_impl = lowering.mesh_impl(self)
        mesh = mesh_impl.placement.mesh
        axes = [mesh_impl.mesh_axis((name,)) for name, size in mesh.axes if size > 1]
        largest = mesh_impl.slicewise(tf.reduce_max, lowering.tensors[self.inputs[0]])
        lowering.set_tensor_lowering(self.outputs[0], mesh_impl.allreduce(largest, axes, "MAX"))


class Exchange:
    """An all-to-all in rounds. In each, a device has a few slots for every other.

    Attributes:
        rounds: The most rounds that any routing can need.
        rounds_needed: An int32 scalar: how many this one needs.
    """

    def __init__(self, destination: mtf.Tensor, devices: Dimensions) -> None:
        """Sorts each device's choices by where they go.

        `destination` is [*holders, _queue]: each choice's place among the `devices` that exchange,
        or -1 if it is not served. `holders` have an entry for each device, and include `devices`.
        """
        *self._holders, queue = destination.shape.dims
        self._devices = list(devices)
        self._others = [dim for dim in self._holders if dim not in devices]
        self._targets = [mtf.Dimension(f"_to{dim.name}", dim.size) for dim in devices]
        self._senders = [mtf.Dimension(SENT + dim.name, dim.size) for dim in devices]
        count = mtf.Shape(self._devices).size
        slots = min(max(math.ceil(_SLACK * queue.size / count), _LEAST_SLOTS), queue.size)
        self._slots = mtf.Dimension("_slots", slots)
        self._received = mtf.Dimension("_received", count * slots)
        self.rounds = math.ceil(queue.size / slots)

        def in_sending_order(place: tf.Tensor) -> tf.Tensor:
            flat = tf.reshape(tf.where(place < 0, count, place), [-1])
            return tf.reshape(tf.argsort(flat, stable=True), place.shape)

        def lengths(place: tf.Tensor) -> tf.Tensor:
            sums = tf.math.unsorted_segment_sum(tf.ones_like(place), place, count)
            return tf.reshape(sums, [*place.shape[:-1], count])

        by_target = mtf.Shape([*self._holders, mtf.Dimension("_targets", count)])
        self._order = ops.on_slices(
            in_sending_order, [destination], destination.shape, tf.int32, name="order"
        )
        self._lengths = ops.on_slices(lengths, [destination], by_target, tf.int32, name="sizes")
        longest = _LargestAnywhere(self._lengths).outputs[0]
        self.rounds_needed = ops.elementwise(lambda n: (n + slots - 1) // slots, longest)

    def choices_in_round(self, number: mtf.Tensor) -> mtf.Tensor:
        """Each slot's choice in that round, or -1: [*others, *targets, *devices, _slots]."""
        shape = mtf.Shape([*self._others, *self._targets, *self._devices, self._slots])
        slice_shape = number.graph.placement.slice_shape(shape)

        def local(order: tf.Tensor, lengths: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
            lengths = tf.reshape(lengths, [-1, 1])
            rank = number * self._slots.size + tf.range(self._slots.size)
            is_filled = rank < lengths
            place = tf.where(is_filled, tf.cumsum(lengths, exclusive=True) + rank, 0)
            choice = tf.where(is_filled, tf.gather(tf.reshape(order, [-1]), place), -1)
            return tf.reshape(choice, slice_shape)

        inputs = [self._order, self._lengths, number]
        return ops.on_slices(local, inputs, shape, tf.int32, name="slots")

    def send(self, slots: mtf.Tensor) -> mtf.Tensor:
        """Takes the values in a round's slots to [*others, *devices, _received, ...]."""
        rest = slots.shape.dims[slots.shape.dims.index(self._slots) + 1 :]
        leading = [*self._others, *self._devices]
        arrived = mtf.reshape(slots, [*leading, *self._senders, self._slots, *rest])
        return mtf.reshape(arrived, [*leading, self._received, *rest])

    def send_back(self, received: mtf.Tensor) -> mtf.Tensor:
        """The inverse of `send`, for rows of [..., _received, d_model]."""
        row = [self._slots, received.shape[-1]]
        leaving = mtf.reshape(received, [*self._others, *self._devices, *self._senders, *row])
        return mtf.reshape(leaving, [*self._others, *self._targets, *self._devices, *row])
