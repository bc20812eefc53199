"""The Universal Transformer (Dehghani et al., 2018), with Graves's adaptive halting (2016)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import divisor
from mtf_lib.core.variables import Constant, scope, scoped_name, weight
from mtf_lib.layers.block import Cache, StackOutput
from mtf_lib.layers.context import Context, Report
from mtf_lib.layers.depth_gates import GATES, DepthGate
from mtf_lib.layers.linear import linear
from mtf_lib.layers.pooling import pooled
from mtf_lib.layers.stack import Stack
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import NonNegative, Number, OneOf

_MAX_TIMESCALE = 10_000.0


def _coordinate_embedding(position: mtf.Tensor, step: int, d_model: mtf.Dimension) -> mtf.Tensor:
    """The Universal Transformer's encoding of a token's position and of the depth `step`.

    It is the sum of their sinusoids, [..., d_model]: sines in even features, cosines in odd.
    """

    def embed(positions: tf.Tensor, feature: tf.Tensor) -> tf.Tensor:
        frequency = _MAX_TIMESCALE ** (-tf.cast(feature // 2 * 2, tf.float32) / d_model.size)
        position_angle = tf.cast(positions, tf.float32) * frequency
        step_angle = step * frequency
        sines = tf.sin(position_angle) + tf.sin(step_angle)
        cosines = tf.cos(position_angle) + tf.cos(step_angle)
        return tf.where(tf.equal(feature % 2, 0), sines, cosines)

    return ops.elementwise(embed, position, ops.indices(position.mesh, d_model), dtype=tf.float32)


def _merge_step_reports(reports: Sequence[Report]) -> Report:
    """One report for all steps: the sum of each loss, and the last step's metrics and updates."""
    last = reports[-1]
    losses = {name: mtf.add_n([x.losses[name] for x in reports]) for name in last.losses}
    return replace(last, losses=losses)


class _Halting:
    """What adaptive halting keeps for each token, from step to step.

    Attributes:
        running: Whether the token has yet to halt.
        total: The sum of the weights of its states so far, which is 1 once it has halted.
        mean: The weighted sum of those states, [..., d_model].
        steps: How many steps it has taken.
        ponder_cost: That number plus its last state's weight, through which it has a gradient.
    """

    def __init__(self, x: mtf.Tensor, accumulates: bool) -> None:
        """Starts with every token of `x`, [..., d_model], still running, and all sums at zero.

        Unless it `accumulates`, a new state's weight also fades the earlier ones out.
        """
        self._accumulates = accumulates
        per_token = x.shape - x.shape[-1]
        self.total = mtf.zeros(x.mesh, per_token)
        self.ponder_cost = mtf.zeros(x.mesh, per_token)
        self.steps = mtf.zeros(x.mesh, per_token)
        self.running = mtf.equal(self.total, 0)
        self.mean = mtf.zeros(x.mesh, x.shape)

    def add_step(self, x: mtf.Tensor, probability: mtf.Tensor, threshold: float) -> None:
        """Adds one step of adaptive computation time (Graves, 2016) to the running sums.

        Each running token's state in `x` is weighted by its halting `probability`. A token whose
        summed probabilities reach `threshold` halts, and takes the remainder to 1 as its weight.
        """
        remainder = -self.total + 1
        goes_on = mtf.less(self.total + probability, threshold)
        share = ops.select(self.running, ops.select(goes_on, probability, remainder), 0)
        cost = ops.select(goes_on, self.total * 0, remainder) + 1
        self.ponder_cost += ops.select(self.running, cost, 0)
        self.steps += mtf.to_float(self.running)
        self.total += share
        if not self._accumulates:
            self.mean -= self.mean * share
        self.mean += mtf.to_float(x) * share
        self.running = mtf.logical_and(self.running, goes_on)


@dataclass(frozen=True, kw_only=True)
class UniversalStack(Stack):
    """Applies one block `num_layers` times, with the same weights.

    Every step is computed for every token, so halting saves no time.

    Attributes:
        halting: Each token adds up a probability after each step, and keeps its state once that
            reaches `threshold`. Its result is the mean of its states, weighted by those.
        threshold: A token halts once its probabilities of halting add up to this.
        ponder_loss: The weight of the mean number of steps that the tokens take.
        halting_kind: With 'accumulated' the result is that mean. With the others, each step moves
            it towards the new state by that state's weight. The probability is then each token's
            own ('basic'), the mean of its example's ('global'), or uniform noise ('random').
        gate: Stands between one step and the next: 'highway', 'skip', 'gru', 'lstm', or 'depth'
            for a learned mean of all the steps so far.
    """

    loop: bool = field(default=False, init=False)
    halting: bool = True
    threshold: Annotated[float, Number(below=1, positive=True)] = 0.99
    ponder_loss: NonNegative = 0.01
    halting_kind: Annotated[str, OneOf("accumulated", "basic", "global", "random")] = "accumulated"
    gate: Annotated[str, OneOf(*GATES)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._cycle) > 1:
            raise UserError("A UniversalStack takes one block.")
        if self._leading:
            raise UserError("A UniversalStack repeats one block, so it takes no first_blocks.")

    def _apply_blocks(self, x: mtf.Tensor, context: Context, cache: Cache) -> StackOutput:
        """Applies the one block `num_layers` times, each time with the next part of `cache`.

        With `halting`, a token stops changing once it has halted, and its result is the weighted
        mean of its states.
        """
        new_cache: Cache = ()
        reports = []
        halting = _Halting(x, accumulates=self.halting_kind == "accumulated")
        (block,) = self._cycle
        gate = DepthGate(self.gate, x, block.named_norm, self.num_layers) if self.gate else None
        for step in range(self.num_layers):
            output = self._apply_step(x, step, context, cache[len(new_cache) :])
            new_cache += output.cache
            reports.append(output.report)
            new_x = gate(x, output.value) if gate else output.value
            if self.halting:
                x = ops.select(halting.running, new_x, x)
                is_last = step == self.num_layers - 1
                threshold = 0.0 if is_last else self.threshold  # Every token halts in the end.
                halting.add_step(x, self._halting_probability(x, context), threshold)
            else:
                x = new_x

        report = _merge_step_reports(reports)
        if not self.halting:
            return StackOutput(x, new_cache, report)
        if context.training:
            report |= self._ponder_report(halting, context)
        return StackOutput(mtf.cast(halting.mean, x.dtype), new_cache, report)

    def _apply_step(self, x: mtf.Tensor, step: int, context: Context, cache: Cache) -> StackOutput:
        """Adds sinusoids of the token's position and of `step` to `x`, then applies the block."""
        coordinates = _coordinate_embedding(context.tokens.position, step, x.shape[-1])
        return self._apply_layers(x + mtf.cast(coordinates, x.dtype), context, cache, count=1)

    def _halting_probability(self, x: mtf.Tensor, context: Context) -> mtf.Tensor:
        """For each token of `x`, the probability that its state is final, in float32."""
        (block,) = self._cycle
        per_token = x.shape - x.shape[-1]
        with scope("halting"):
            if self.halting_kind == "random":
                if context.random:
                    return context.random.uniform("probability", per_token.dims)
                return mtf.constant(x.mesh, 0.5, per_token)
            normalized = mtf.to_float(block.named_norm(x))
            logit = linear(normalized, "vector", [x.shape[-1]], [])
            probability = mtf.sigmoid(logit + weight(x.mesh, "bias", [], Constant(0)))
        if self.halting_kind != "global":
            return probability
        if context.causal:
            raise UserError(
                "UniversalStack.halting_kind = 'global' reads later tokens, so it is only for an "
                "encoder. Set encoder/UniversalStack.halting_kind."
            )
        return pooled(probability, context)

    def _ponder_report(self, halting: _Halting, context: Context) -> Report:
        """Reports the ponder loss, which penalizes halting late, and the mean number of steps.

        Both are means over the tokens that are not padding.
        """
        is_real = mtf.broadcast(mtf.not_equal(context.tokens.segment, 0), halting.steps.shape)
        count = divisor(mtf.reduce_sum(mtf.to_int32(is_real)))

        def mean(x: mtf.Tensor) -> mtf.Tensor:
            return mtf.reduce_sum(ops.select(is_real, x, 0)) / count

        return Report(
            losses={scoped_name("ponder_loss"): mean(halting.ponder_cost) * self.ponder_loss},
            metrics={scoped_name("steps"): mean(halting.steps)},
        )
