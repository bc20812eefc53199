"""The sublayer that stands in for a feed-forward one."""

from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.layout import GROUPS, ON_AXIS
from mtf_lib.core.variables import scope, scoped_name
from mtf_lib.layers.context import Context, Output, Report, State, Sublayer
from mtf_lib.layers.stack import check_output, check_sublayer
from mtf_lib.moe import balance, dispatch
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.moe.routing import Router, Routing, RoutingInput
from mtf_lib.system.checks import check_count, check_number, check_part
from mtf_lib.system.errors import UserError

MAX_EXPERTS = 2**16


@dataclass(frozen=True)
class MixtureOfExperts:
    """A token that no expert serves gives zeros, and so keeps only its residual.

    Attributes:
        capacity_factor: In training, each expert has `factor * group / num_experts` slots for
            each group, and at least `min_capacity`. None is dropless.
        eval_capacity_factor: The same in evaluation, where a group is never more than a row.
            Decoding is dropless, and refuses a router that needs a capacity.
        group_size: The most tokens in a group. It is whole rows, or an equal part of a row.
        shared: A sublayer that every token passes through as well.
    """

    num_experts: int
    experts: Experts
    router: Router = TopK()
    _: KW_ONLY
    capacity_factor: float | None = 1.25
    eval_capacity_factor: float | None = None
    min_capacity: int = 4
    group_size: int = 1024
    shared: Sublayer | None = None

    def __post_init__(self) -> None:
        check_count("num_experts", self.num_experts, most=MAX_EXPERTS)
        check_part("MixtureOfExperts.experts", self.experts, Experts)
        check_part("MixtureOfExperts.router", self.router, Router)
        if self.shared is not None:
            check_sublayer("MixtureOfExperts.shared", self.shared)
        for setting in "min_capacity", "group_size":
            check_count(f"MixtureOfExperts.{setting}", getattr(self, setting))
        for setting in "capacity_factor", "eval_capacity_factor":
            if getattr(self, setting) is not None:
                check_number(f"MixtureOfExperts.{setting}", getattr(self, setting), positive=True)
        self.router.expert_dimensions(self.num_experts)

    @property
    def depends_on_padding(self) -> bool:
        """Whether, outside training, a row's result depends on how far it is padded."""
        own = self.router.needs_capacity or self.eval_capacity_factor is not None
        return own or getattr(self.shared, "depends_on_padding", False)

    def _capacity_factor(self, context: Context) -> float | None:
        decoding = context.cache_size is not None
        factor = self.capacity_factor if context.training else self.eval_capacity_factor
        if not self.router.needs_capacity:
            return None if decoding else factor
        factor = factor or self.capacity_factor
        if decoding or factor is None:
            cannot = "decode one token at a time" if decoding else "be dropless"
            raise UserError(
                f"The router {type(self.router).__name__} fills a capacity from a whole group of "
                f"tokens, so it cannot {cannot}."
            )
        return factor

    def _groups(self, x: mtf.Tensor, context: Context) -> list[mtf.Dimension]:
        """[*groups, group]. The mesh decides where groups are held, but not what they hold."""
        batch, length = x.shape[0], mtf.Shape(x.shape.dims[1:-1]).size
        size = ops.largest_divisor(length, self.group_size)
        if context.training and size == length:
            size *= ops.largest_divisor(batch.size, self.group_size // length)
        count, placement, dims = batch.size * length // size, x.graph.placement, []
        for axis in placement.axes(batch.name):
            ways = placement.mesh.ways([axis])
            if count % ways:  # Too few groups to go round, so these devices all get them.
                break
            dims.append(mtf.Dimension(ON_AXIS + axis, ways))
            count //= ways
        return [*dims, mtf.Dimension(GROUPS, count), mtf.Dimension("_group", size)]

    def route(self, x: mtf.Tensor, context: Context) -> tuple[mtf.Tensor, RoutingInput, Routing]:
        """`x` in groups, what the router was asked, and what it decided."""
        groups = self._groups(x, context)
        segment = mtf.broadcast(context.tokens.segment, x.shape.dims[:-1])
        real = mtf.not_equal(mtf.reshape(segment, groups), 0)
        everyone = mtf.Dimension("_experts", self.num_experts)
        request = RoutingInput(
            real, everyone, self._capacity_factor(context), self.min_capacity, context
        )
        grouped = mtf.reshape(x, [*groups, x.shape[-1]])
        with scope("router"), x.graph.declaring(prunable=False):
            return grouped, request, self.router(mtf.cast(grouped, tf.float32), request)

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        grid = self.router.expert_dimensions(self.num_experts)
        x.graph.placement.check_shapes([grid])
        grouped, request, routing = self.route(x, context)
        send = dispatch.with_capacity if routing.capacity else dispatch.dropless
        y = send(grouped, routing, self.experts, grid, context)
        if routing.addend is not None:
            y += mtf.cast(routing.addend, y.dtype)
        y = mtf.reshape(y, x.shape)
        report = _report(request, routing) if context.training else Report()
        if self.shared is None:
            return Output(y, report=report)
        with scope("shared"):
            shared = self.shared(x, context, state)
        check_output("shared", shared, x)
        return Output(y + shared.value, shared.state, report | shared.report)


def _report(request: RoutingInput, routing: Routing) -> Report:
    real, p = request.real, routing.probabilities
    served = mtf.reduce_sum(mtf.cast(routing.served, tf.float32), output_shape=real.shape)
    entropy = mtf.reduce_sum(
        -p * mtf.log(ops.select(mtf.greater(p, 0), p, 1)), output_shape=real.shape
    )
    metrics = {
        "dropped": balance.mean_where(mtf.cast(mtf.equal(served, 0), tf.float32), real),
        "experts_per_token": balance.mean_where(served, real),
        "entropy": balance.mean_where(entropy, real),
        "load": balance.normalized(balance.tally(routing.expert, routing.served, request.experts)),
    }
    if routing.asked is not None:
        asked = mtf.reduce_sum(mtf.to_float(real) * routing.asked)
        granted = mtf.reduce_sum(ops.select(real, served, 0))
        metrics["dropped_choices"] = (asked - granted) / mtf.maximum(asked, 1.0)
    losses, metrics = (
        {scoped_name(k): x for k, x in named.items()} for named in (routing.losses, metrics)
    )
    return Report(losses, metrics, routing.updates)
