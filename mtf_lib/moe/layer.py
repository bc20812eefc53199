"""The sublayer that stands in for a feed-forward one."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.layout import GROUPS, ON_AXIS
from mtf_lib.core.variables import scope, scoped_name
from mtf_lib.layers.attention.recording import is_recording, record
from mtf_lib.layers.context import Context, Output, Report, State, Sublayer
from mtf_lib.layers.sublayer_checks import IS_SUBLAYER, check_output
from mtf_lib.moe import balance, dispatch
from mtf_lib.moe.choices import one_hot
from mtf_lib.moe.dropless import dropless
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.moe.routing import Router, Routing, RoutingInput
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, InstanceOf, KnownAs, Positive, Settings, Whole

MAX_EXPERTS = 2**16


@dataclass(frozen=True)
class MixtureOfExperts(Settings):
    """Sends each token to a few of many feed-forward networks, and adds up their gated outputs.

    A token that no expert serves gives zeros, and so keeps only its residual.

    Attributes:
        num_experts: How many there are.
        experts: The network that each of them is.
        router: Chooses the experts of each token.
        capacity_factor: In training, each expert has `factor * group / num_experts` slots for
            each group, and at least `min_capacity`. None is dropless.
        eval_capacity_factor: The same in evaluation, where a group is never more than a row.
            Decoding is dropless, and refuses a router that needs a capacity.
        min_capacity: The fewest slots that an expert has for a group.
        group_size: The most tokens in a group. It is whole rows, or an equal part of a row.
        shared: A sublayer that every token passes through as well.
    """

    num_experts: Annotated[int, Whole(most=MAX_EXPERTS), KnownAs("num_experts")]
    experts: Annotated[Experts, InstanceOf(Experts)]
    router: Annotated[Router, InstanceOf(Router)] = TopK()
    _: KW_ONLY
    capacity_factor: Positive | None = 1.25
    eval_capacity_factor: Positive | None = None
    min_capacity: Count = 4
    group_size: Count = 1024
    shared: Annotated[Sublayer, IS_SUBLAYER] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.router.expert_dimensions(self.num_experts)  # Refuses a number that it cannot use.

    @property
    def depends_on_padding(self) -> bool:
        """Whether, outside training, a row's result depends on how far it is padded."""
        has_capacity = self.router.needs_capacity or self.eval_capacity_factor is not None
        return has_capacity or getattr(self.shared, "depends_on_padding", False)

    def _capacity_factor(self, context: Context) -> float | None:
        """The experts' capacity factor in training, evaluation or decoding. None means no limit.

        Decoding never has a limit. Raises if the router needs a capacity and cannot have one.
        """
        decoding = context.cache_size is not None
        factor = self.capacity_factor if context.training else self.eval_capacity_factor
        if not self.router.needs_capacity:
            return None if decoding else factor
        factor = factor or self.capacity_factor
        if decoding or factor is None:
            impossible = "decode one token at a time" if decoding else "be dropless"
            raise UserError(
                f"The router {type(self.router).__name__} fills a capacity from a whole group of "
                f"tokens, so it cannot {impossible}."
            )
        return factor

    def _group_dims(self, x: mtf.Tensor, context: Context) -> tuple[list[mtf.Dimension], int]:
        """The dimensions [*groups, _group] that cut the tokens of `x` into routing groups.

        A group's tokens compete for the experts' capacity. It is an equal part of a row, or in
        training perhaps several whole rows, with at most `group_size` tokens. Leading dimensions
        spread the groups over devices, but the mesh never changes which tokens a group holds.
        Also returns the number of pieces that each group is cut into.
        """
        batch, *row_dims, _d_model = x.shape
        row_length = mtf.Shape(row_dims).size
        size = ops.largest_divisor(row_length, self.group_size)
        if context.training and size == row_length:
            rows_per_group = ops.largest_divisor(batch.size, self.group_size // row_length)
            size *= rows_per_group
        num_groups = batch.size * row_length // size
        placement = x.graph.placement
        pieces = 1
        ways = placement.ways(batch.name)
        may_cut = self.router.takes_pieces and self._capacity_factor(context) is None
        if may_cut and batch.size % ways == 0:
            pieces = ways // math.gcd(num_groups, ways)
        num_groups *= pieces
        device_dims = []
        for axis in placement.axes(batch.name):
            devices = placement.mesh.ways([axis])
            if num_groups % devices:  # Too few groups to go round, so these devices all get them.
                break
            device_dims.append(mtf.Dimension(ON_AXIS + axis, devices))
            num_groups //= devices
        groups = [*device_dims, mtf.Dimension(GROUPS, num_groups)]
        return [*groups, mtf.Dimension("_group", size // pieces)], pieces

    def route(self, x: mtf.Tensor, context: Context) -> tuple[mtf.Tensor, RoutingInput, Routing]:
        """Cuts the tokens of `x` into groups, and has the router choose their experts.

        Returns `x` as [*groups, _group, d_model], the router's other input (padding and capacity),
        and its decision: the expert, gate and buffer slot of each token's choices.
        """
        *token_dims, d_model = x.shape
        group_dims, pieces = self._group_dims(x, context)
        segment = mtf.broadcast(context.tokens.segment, token_dims)
        request = RoutingInput(
            is_real=mtf.not_equal(mtf.reshape(segment, group_dims), 0),
            experts=mtf.Dimension("_experts", self.num_experts),
            capacity_factor=self._capacity_factor(context),
            min_capacity=self.min_capacity,
            context=context,
            pieces=pieces,
        )
        grouped = mtf.reshape(x, [*group_dims, d_model])
        with scope("router"), x.graph.declaring(prunable=False, stays_precise=True):
            routing = self.router(mtf.cast(grouped, tf.float32), request)
        return grouped, request, routing

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Routes each token of [batch, ..., d_model] to experts, and sums their gated outputs.

        The output of `shared`, a sublayer for all tokens, is added if there is one, and `state` is
        its decoding state. Training also reports the router's losses and metrics.
        """
        expert_dims = self.router.expert_dimensions(self.num_experts)
        x.graph.placement.check_shapes([expert_dims])
        grouped, request, routing = self.route(x, context)
        if is_recording():
            record(self, _gates_by_expert(routing, request.experts, x.shape - x.shape[-1]))
        apply_experts = dispatch.with_capacity if routing.capacity else dropless
        y = apply_experts(grouped, routing, self.experts, expert_dims, context)
        if routing.addend is not None:
            y += mtf.cast(routing.addend, y.dtype)
        y = mtf.reshape(y, x.shape)
        report = _routing_report(request, routing) if context.training else Report()
        if self.shared is None:
            return Output(y, report=report)
        with scope("shared"):
            shared = self.shared(x, context, state)
        check_output("shared", shared, x)
        return Output(y + shared.value, shared.state, report | shared.report)


def _gates_by_expert(routing: Routing, experts: mtf.Dimension, tokens: mtf.Shape) -> mtf.Tensor:
    """[*tokens, experts]: the weight of each expert's output for each token."""
    gates = one_hot(routing.expert, experts) * ops.select(routing.served, routing.gate, 0)
    by_expert = mtf.reduce_sum(gates, reduced_dim=routing.expert.shape[-1])
    return mtf.reshape(by_expert, tokens + experts)


def _routing_metrics(request: RoutingInput, routing: Routing) -> dict[str, mtf.Tensor]:
    """Metrics of expert routing, over the tokens that are not padding.

    `dropped` is the share of tokens that no expert serves, `entropy` is that of the router's
    probabilities, and `load` is each expert's share of the served choices. `dropped_choices` is the
    share of the choices asked for that found their expert full.
    """
    is_real = request.is_real
    num_served = mtf.reduce_sum(mtf.cast(routing.served, tf.float32), output_shape=is_real.shape)
    is_dropped = mtf.cast(mtf.equal(num_served, 0), tf.float32)
    probabilities = routing.probabilities
    # A probability of 0 adds nothing to the entropy, but its logarithm would make that NaN.
    logarithms = mtf.log(ops.select(mtf.greater(probabilities, 0), probabilities, 1))
    entropy = mtf.reduce_sum(-probabilities * logarithms, output_shape=is_real.shape)
    load = balance.expert_load(routing.expert, routing.served, request.experts)
    metrics = {
        "dropped": balance.mean_where(is_dropped, is_real),
        "experts_per_token": balance.mean_where(num_served, is_real),
        "entropy": balance.mean_where(entropy, is_real),
        "load": balance.divide_by_sum(load),
    }
    if routing.asked is not None:
        asked = mtf.reduce_sum(mtf.to_float(is_real) * routing.asked)
        granted = mtf.reduce_sum(ops.select(is_real, num_served, 0))
        metrics["dropped_choices"] = (asked - granted) / mtf.maximum(asked, 1.0)
    return metrics


def _routing_report(request: RoutingInput, routing: Routing) -> Report:
    """The router's losses and updates and the metrics of routing, under the layer's scope."""
    metrics = _routing_metrics(request, routing)
    return Report(
        losses={scoped_name(name): loss for name, loss in routing.losses.items()},
        metrics={scoped_name(name): metric for name, metric in metrics.items()},
        updates=routing.updates,
    )
