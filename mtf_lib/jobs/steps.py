"""What one step of training, and one of evaluation, computes."""

from dataclasses import dataclass

from mtf_lib.core import ops
from mtf_lib.core.compat import mtf, tf
from mtf_lib.core.errors import check_number, check_part
from mtf_lib.core.layout import Placement
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import Step, StepGraph, building
from mtf_lib.data.rows import FEATURES
from mtf_lib.models.language_model import LanguageModel
from mtf_lib.optim.adafactor import Adafactor
from mtf_lib.optim.base import Clock, Optimizer, apply_gradients, clip, global_norm
from mtf_lib.optim.guard import SkipSteps
from mtf_lib.optim.schedules import Schedule


@dataclass(frozen=True)
class Update:
    """How gradients become new weights.

    Attributes:
        clip_norm: Scale the gradients down to this global norm. None for no limit.
        skip: Pass over bad steps. Without it, a non-finite one ends the run.
    """

    optimizer: Optimizer = Adafactor()
    schedule: Schedule = Schedule()
    clip_norm: float | None = None
    skip: SkipSteps | None = None

    def __post_init__(self) -> None:
        check_part("Update.optimizer", self.optimizer, "change")
        check_part("Update.schedule", self.schedule, "depends_on_total")
        check_part("Update.skip", self.skip or SkipSteps())
        check_number("Update.clip_norm", self.clip_norm or 0)


def _batch(graph: StepGraph, rows: int, length: int) -> dict[str, mtf.Tensor]:
    dims = [mtf.Dimension("batch", rows), mtf.Dimension("length", length)]
    return {name: graph.input(name, dims) for name in FEATURES}


def training_step(
    model: LanguageModel, update: Update, placement: Placement, rows: int, length: int
) -> Step:
    """Takes a batch, `seed`, `step` (the updates so far) and `total_steps`."""
    with building(placement) as graph:
        seed, step, total = (graph.input(name) for name in ("seed", "step", "total_steps"))
        loss = model.loss(_batch(graph, rows, length), RandomStream(seed, step))

        weights = graph.trainable_variables
        found = mtf.gradients([loss.objective], [weight.value for weight in weights])
        gradients = {w: g for w, g in zip(weights, found, strict=True) if g is not None}
        norm = global_norm(gradients)
        if update.clip_norm:
            gradients = clip(gradients, norm, update.clip_norm)

        step, total = mtf.cast(step, tf.float32), mtf.cast(total, tf.float32)
        clock = Clock(step, ops.elementwise(update.schedule, step, total))
        updates = apply_gradients(update.optimizer, gradients, clock)
        updates |= loss.report.updates

        outputs = {"nats": loss.nats, "tokens": loss.tokens}
        outputs |= {"gradient_norm": norm, "learning_rate": clock.learning_rate}
        outputs |= {**loss.report.losses, **loss.report.metrics}
        if update.skip:
            outputs["skipped"], updates = update.skip(updates, loss.objective, norm)
        return graph.finish("training", outputs, updates)


def evaluation_step(model: LanguageModel, placement: Placement, rows: int, length: int) -> Step:
    with building(placement) as graph:
        loss = model.loss(_batch(graph, rows, length))
        return graph.finish("evaluation", {"nats": loss.nats, "tokens": loss.tokens})
