"""Taking tokens to their experts and back, with no limit on how many an expert gets.

Where a mesh axis splits both the tokens and the experts, the tokens are exchanged in rounds of a
fixed size. So a device's memory depends on its own tokens, and neither on the mesh nor the routing.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops, products
from mtf_lib.core.dimensions import in_order
from mtf_lib.core.grouped import product_by_runs
from mtf_lib.core.layout import ON_AXIS
from mtf_lib.core.repeat import Iteration, LoopValues, repeat
from mtf_lib.core.rows import add_rows, gather_rows
from mtf_lib.core.subgraph import Tensors
from mtf_lib.layers.context import Context
from mtf_lib.moe.dispatch import Dimensions, device_dims, merge_dims, token_of_choice
from mtf_lib.moe.exchange import Exchange
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.routing import Routing


def _experts_by_device(graph: mtf.Graph, expert_dims: Dimensions) -> list[mtf.Dimension]:
    """Cuts each of `expert_dims` into the devices that split it, and the experts on each."""
    dims = []
    for dim in expert_dims:
        devices = device_dims(graph, [dim])
        per_device = mtf.Dimension(f"_own_{dim.name}", dim.size // mtf.Shape(devices).size)
        dims += [*devices, per_device]
    return dims


def _sort_by_expert(
    expert: mtf.Tensor, local_experts: mtf.Tensor, rows_shape: mtf.Shape
) -> tuple[mtf.Tensor, mtf.Tensor]:
    """On each device, sorts the choices of that device's experts by expert.

    `expert` is each choice's expert, or -1 if it is not served, as [*devices, _queue].
    `local_experts` is the experts' numbers, split over devices as their weights are.

    Returns the index along `_queue` that each row of `rows_shape` holds, or -1 for an unused row,
    and the number of consecutive rows that each expert has.
    """
    queue = expert.shape[-1]
    lengths_shape = expert.shape - queue - local_experts.shape + local_experts.shape
    slice_shape = expert.graph.placement.slice_shape

    def matches(chosen: tf.Tensor, local: tf.Tensor) -> tf.Tensor:
        """[choices, local experts]: 1 where a choice goes to an expert."""
        return tf.cast(tf.equal(tf.reshape(chosen, [-1, 1]), tf.reshape(local, [-1])), tf.int32)

    def run_lengths(chosen: tf.Tensor, local: tf.Tensor) -> tf.Tensor:
        """How many of the choices go to each of this device's experts."""
        return tf.reshape(tf.reduce_sum(matches(chosen, local), 0), slice_shape(lengths_shape))

    def choice_in_each_row(chosen: tf.Tensor, local: tf.Tensor) -> tf.Tensor:
        """The number of the choice in each row of the sorted queue, or -1 in an empty row."""
        hits = matches(chosen, local)
        run_start = tf.cumsum(tf.reduce_sum(hits, 0), exclusive=True)
        # A choice for another device's expert gets the row -1, which the scatter passes over.
        row = tf.reduce_sum(hits * (run_start + tf.cumsum(hits, 0)), 1) - 1
        numbers = tf.math.unsorted_segment_sum(tf.range(queue.size) + 1, row, queue.size) - 1
        return tf.reshape(numbers, slice_shape(rows_shape))

    inputs = [expert, local_experts]
    return (
        ops.on_slices(choice_in_each_row, inputs, rows_shape, tf.int32, name="order"),
        ops.on_slices(run_lengths, inputs, lengths_shape, tf.int32, name="sizes"),
    )


@dataclass(frozen=True)
class _Choices:
    """The choices that each device holds. Each tensor is [*devices, _queue].

    Attributes:
        expert: Its number, or -1 for a choice that is not served.
        numbers: Under dropout, each one's number in the whole batch, which its draws are keyed on.
    """

    expert: mtf.Tensor
    numbers: mtf.Tensor | None

    @property
    def queue(self) -> mtf.Dimension:
        return self.expert.shape[-1]


@dataclass(frozen=True)
class _Dispatch:
    """One layer's experts, as the devices hold them."""

    experts: Experts
    expert_dims: Dimensions
    context: Context

    def sorted_outputs(
        self, x: mtf.Tensor, choices: _Choices, per_token: mtf.Dimension
    ) -> tuple[mtf.Tensor, mtf.Tensor]:
        """Applies each device's experts to the choices that it holds, in one grouped product.

        `x` is [*devices, tokens, d_model], and each token has the choices `per_token`. Returns the
        outputs, [*more devices, _rows, d_model], and the choice that each row holds.
        """
        *holders, tokens, _d_model = x.shape.dims
        by_device = _experts_by_device(x.graph, self.expert_dims)
        numbers = ops.indices(x.mesh, merge_dims("_experts", self.expert_dims))
        devices = dict.fromkeys([*holders, *device_dims(x.graph, self.expert_dims)])
        rows_shape = mtf.Shape([*devices, mtf.Dimension("_rows", choices.queue.size)])
        choice, lengths = _sort_by_expert(
            choices.expert, mtf.reshape(numbers, by_device), rows_shape
        )
        context = self.context
        if context.random and choices.numbers:
            key = gather_rows(choices.numbers, choices.queue, choice)
            context = replace(context, random=context.random.keyed(key))

        def multiply(rows: mtf.Tensor, matrices: mtf.Tensor) -> mtf.Tensor:
            *_, inputs, outputs = matrices.shape
            local_matrices = mtf.reshape(matrices, [*by_device, inputs, outputs])
            if not products.sums_widely(rows, mtf.Shape([inputs])):
                return product_by_runs(rows, local_matrices, lengths)
            return mtf.cast(product_by_runs(rows, local_matrices, lengths, tf.float32), rows.dtype)

        rows = gather_rows(x, tokens, token_of_choice(choice, per_token))
        return self.experts(rows, self.expert_dims, multiply, context), choice

    def _destination(self, expert: mtf.Tensor, devices: Dimensions) -> mtf.Tensor:
        """For each expert's number, the place among `devices` of the one that has it. -1 stays."""
        by_device = _experts_by_device(expert.graph, self.expert_dims)

        def place(number: tf.Tensor) -> tf.Tensor:
            found = tf.zeros_like(number)
            for dim in devices:
                stride = math.prod(inner.size for inner in by_device[by_device.index(dim) + 1 :])
                found = found * dim.size + number // stride % dim.size
            return tf.where(number < 0, -1, found)

        return ops.elementwise(place, expert)

    def in_rounds(
        self, x: mtf.Tensor, choices: _Choices, gate: mtf.Tensor, devices: Dimensions
    ) -> mtf.Tensor:
        """The gated sums for `x`, [*holders, tokens, d_model], whose experts are on `devices`."""
        exchange = Exchange(self._destination(choices.expert, devices), devices)
        tokens = x.shape[-2]
        per_token = mtf.Dimension("_choices", choices.queue.size // tokens.size)

        def one_round(number: mtf.Tensor) -> mtf.Tensor:
            choice = exchange.choices_in_round(number)
            token = token_of_choice(choice, per_token)

            def send(values: mtf.Tensor) -> mtf.Tensor:
                return exchange.send(gather_rows(values, choices.queue, choice))

            rows = exchange.send(gather_rows(x, tokens, token))
            # An empty slot arrives as 0.
            arrived = _Choices(
                send(choices.expert + 1) - 1, choices.numbers and send(choices.numbers)
            )
            y, source = self.sorted_outputs(rows, arrived, mtf.Dimension("_choices", 1))
            outputs = exchange.send_back(add_rows(y, arrived.queue, source, rows.shape))
            gated = mtf.to_float(outputs) * gather_rows(gate, choices.queue, choice)
            return add_rows(gated, tokens, token, x.shape)

        def later_round(iteration: Iteration, _: Tensors) -> LoopValues:
            return LoopValues(summed=[one_round(iteration.index + 1)])

        first = mtf.constant(x.mesh, 0, dtype=tf.int32)
        if exchange.rounds == 1:
            return one_round(first)
        # The first round stands outside the loop, so that its gradient need compute nothing again.
        # A choice draws the same dropout in whichever round it travels.
        random = self.context.random
        with random.rehearsing() if random else nullcontext():
            total = one_round(first)
        later = mtf.Dimension("_later_rounds", exchange.rounds - 1)
        limit = mtf.maximum(exchange.rounds_needed - 1, 0)
        return total + repeat(x.mesh, later, later_round, limit=limit).summed[0]


def dropless(
    x: mtf.Tensor, routing: Routing, experts: Experts, expert_dims: Dimensions, context: Context
) -> mtf.Tensor:
    """Sends tokens to their experts with no capacity limit, and sums each one's gated outputs.

    `x` and the result are tokens in routing groups, [*groups, _group, d_model].
    """
    *token_dims, d_model = x.shape.dims
    per_token = routing.expert.shape[-1]
    holders = [dim for dim in token_dims if dim.name.startswith(ON_AXIS)]
    tokens = merge_dims("_tokens", token_dims[len(holders) :])
    queue = merge_dims("_queue", [tokens, per_token])

    def in_queue(y: mtf.Tensor) -> mtf.Tensor:
        return mtf.reshape(in_order(y, mtf.Shape([*token_dims, per_token])), [*holders, queue])

    numbers = None
    if context.random and experts.dropout_rate:
        numbers = context.random.numbered(merge_dims("_numbers", routing.expert.shape.dims))
        numbers = mtf.reshape(numbers, [*holders, queue])
    choices = _Choices(in_queue(ops.select(routing.served, routing.expert, -1)), numbers)
    gate = in_queue(routing.gate)
    rows = mtf.reshape(x, [*holders, tokens, d_model])
    dispatch = _Dispatch(experts, expert_dims, context)
    exchanging = [dim for dim in holders if dim in device_dims(x.graph, expert_dims)]
    if exchanging:
        total = dispatch.in_rounds(rows, choices, gate, exchanging)
    else:
        y, choice = dispatch.sorted_outputs(rows, choices, per_token)
        gated = mtf.to_float(y) * gather_rows(gate, queue, choice)
        total = add_rows(gated, tokens, token_of_choice(choice, per_token), rows.shape)
    return mtf.reshape(mtf.cast(total, x.dtype), x.shape)
