"""The Universal Transformer (Dehghani et al., 2018), with Graves's adaptive halting (2016)."""

from dataclasses import dataclass, field, replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import divisor
from mtf_lib.core.variables import Constant, scope, scoped_name, weight
from mtf_lib.layers.context import Context, Report
from mtf_lib.layers.linear import linear
from mtf_lib.layers.stack import Cache, Stack, StackOutput
from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError

_LONGEST_WAVE = 10_000.0


def _coordinates(position: mtf.Tensor, step: int, features: mtf.Dimension) -> mtf.Tensor:
    """Sines in the even features and cosines in the odd ones, of the position and of the step."""

    def waves(place: tf.Tensor, feature: tf.Tensor) -> tf.Tensor:
        rate = _LONGEST_WAVE ** (-tf.cast(feature // 2 * 2, tf.float32) / features.size)
        first, second = tf.cast(place, tf.float32) * rate, step * rate
        is_even = tf.equal(feature % 2, 0)
        return tf.where(is_even, tf.sin(first) + tf.sin(second), tf.cos(first) + tf.cos(second))

    return ops.elementwise(waves, position, ops.indices(position.mesh, features), dtype=tf.float32)


@dataclass(frozen=True, kw_only=True)
class UniversalStack(Stack):
    """Applies one block `num_layers` times, with the same weights.

    Every step is computed for every token, so halting saves no time.

    Attributes:
        halting: Each token adds up a probability after each step, and keeps its state once that
            reaches `threshold`. Its result is the mean of its states, weighted by those.
        ponder_loss: The weight of the mean number of steps that the tokens take.
    """

    loop: bool = field(default=False, init=False)
    halting: bool = True
    threshold: float = 0.99
    ponder_loss: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("UniversalStack.threshold", self.threshold, below=1, positive=True)
        check_number("UniversalStack.ponder_loss", self.ponder_loss)
        if len(self._blocks) > 1:
            raise UserError("A UniversalStack takes one block.")

    def _step(self, x: mtf.Tensor, step: int, context: Context, cache: Cache) -> StackOutput:
        x += mtf.cast(_coordinates(context.tokens.position, step, x.shape[-1]), x.dtype)
        if context.cache_size is None:
            return self._rows(x, context, 1)
        with scope("block_0"):
            return self._blocks[0](x, context, cache)

    def _halting_probability(self, x: mtf.Tensor) -> mtf.Tensor:
        features = x.shape[-1]
        with scope("halting"):
            with scope("norm"):
                x = mtf.to_float(self._blocks[0].norm(x))
            logit = linear(x, "vector", [features], [])
            return mtf.sigmoid(logit + weight(x.mesh, "bias", [], Constant(0)))

    def _through_blocks(self, x: mtf.Tensor, context: Context, cache: Cache) -> StackOutput:
        states, reports, places = Cache(), list[Report](), x.shape - x.shape[-1]
        total, ponder, steps = (mtf.zeros(x.mesh, places) for _ in range(3))
        running, mean = mtf.equal(total, 0), mtf.zeros(x.mesh, x.shape)
        for step in range(self.num_layers):
            found = self._step(x, step, context, cache[len(states) :])
            states, reports = states + found.cache, [*reports, found.report]
            if not self.halting:
                x = found.value
                continue
            x, remainder = ops.select(running, found.value, x), -total + 1
            probability = self._halting_probability(x)
            goes_on = mtf.less(total + probability, self.threshold * (step + 1 < self.num_layers))
            share = ops.select(running, ops.select(goes_on, probability, remainder), 0)
            ponder += ops.select(running, ops.select(goes_on, total * 0, remainder) + 1, 0)
            steps += mtf.to_float(running)
            total, mean = total + share, mean + mtf.to_float(x) * share
            running = mtf.logical_and(running, goes_on)

        losses = {k: mtf.add_n([r.losses[k] for r in reports]) for k in reports[0].losses}
        report = replace(reports[-1], losses=losses)
        if not self.halting:
            return StackOutput(x, states, report)
        if context.training:
            report |= self._pondering(ponder, steps, context)
        return StackOutput(mtf.cast(mean, x.dtype), states, report)

    def _pondering(self, ponder: mtf.Tensor, steps: mtf.Tensor, context: Context) -> Report:
        real = mtf.broadcast(mtf.not_equal(context.tokens.segment, 0), ponder.shape)
        count = divisor(mtf.reduce_sum(mtf.to_int32(real)))
        ponder, steps = (mtf.reduce_sum(ops.select(real, x, 0)) / count for x in (ponder, steps))
        return Report(
            {scoped_name("ponder_loss"): ponder * self.ponder_loss}, {scoped_name("steps"): steps}
        )
