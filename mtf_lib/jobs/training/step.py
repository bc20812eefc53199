"""What one step of training computes."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops, stacking
from mtf_lib.core.layout import Placement
from mtf_lib.core.microbatches import Batch, summed_over_microbatches
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import Step, StepGraph, building
from mtf_lib.core.variables import matching, named_by
from mtf_lib.jobs.training.distillation import Teacher
from mtf_lib.models.any_model import AnyModel, batch_inputs
from mtf_lib.models.array_model import Model, training_loss
from mtf_lib.optim.adafactor import Adafactor
from mtf_lib.optim.base import Clock, Optimizer
from mtf_lib.optim.gradients import Gradients, apply_gradients, clip, global_norm
from mtf_lib.optim.guard import SkipSteps
from mtf_lib.optim.schedules import Schedule
from mtf_lib.system.checks import as_list, check_count, check_method, check_number, check_part
from mtf_lib.system.errors import UserError

_CHANGE_ARGUMENTS = ("weight", "gradient", "slots", "clock")


@dataclass(frozen=True)
class Update:
    """How gradients become new weights.

    Attributes:
        clip_norm: Scale the gradients down to this global norm. None for no limit.
        skip: Pass over bad steps. Without it, a non-finite one ends the run.
        frozen: Patterns, such as 'encoder/*', of the variables that stay as they are.
        microbatches: Compute the batch in this many parts, one after the other, to save memory.
    """

    optimizer: Optimizer = Adafactor()
    schedule: Schedule = Schedule()
    _: KW_ONLY
    clip_norm: float | None = None
    skip: SkipSteps | None = None
    frozen: str | Sequence[str] = ()
    microbatches: int = 1

    def __post_init__(self) -> None:
        check_method("Update.optimizer", self.optimizer, "change", *_CHANGE_ARGUMENTS)
        check_part("Update.schedule", self.schedule, Schedule)
        check_part("Update.skip", self.skip or SkipSteps(), SkipSteps)
        check_number("Update.clip_norm", self.clip_norm or 0)
        check_count("Update.microbatches", self.microbatches)


def frozen_names(patterns: str | Sequence[str], names: Collection[str]) -> set[str]:
    """Those of a model's variables that `patterns` name. One may also name a teacher's."""
    return {x for pattern in as_list("--freeze", patterns) for x in named_by(pattern, names)}


def _frozen(patterns: str | Sequence[str], graph: StepGraph) -> set[str]:
    stacks = {x.name: set(stacking.members(x.name)) for x in graph.all_variables}
    matched = matching("--freeze", patterns, sorted(set().union(*stacks.values())))
    for members in stacks.values():
        if members & matched and members - matched:
            raise UserError(
                f"--freeze names '{min(members & matched)}' but not '{min(members - matched)}', "
                "and a loop treats its layers alike. Set Stack.loop = False."
            )
    return {
        name
        for name, members in stacks.items()
        if members <= matched or graph.described(graph.name_to_variable[name]).frozen_model
    }


def _share_of(name: str, value: mtf.Tensor, share: float) -> mtf.Tensor:
    if share == 1:
        return value
    if not value.dtype.is_floating:
        raise UserError(
            f"Update.microbatches averages what each assigns to '{name}', which is no float."
        )
    return value * share


def _differentiated(
    model: AnyModel, update: Update, teacher: Teacher | None, graph: StepGraph, batch: Batch
) -> dict[tuple[str, str], mtf.Tensor]:
    """A microbatch's share of the gradients, the outputs, and the new values of variables."""
    if teacher:
        loss = teacher.loss(model, batch)
    elif isinstance(model, Model):
        loss = training_loss(model, batch)
    else:
        loss = model.loss(batch, graph.random)
    frozen, report, share = _frozen(update.frozen, graph), loss.report, 1 / update.microbatches
    weights = [weight for weight in graph.trainable_variables if weight.name not in frozen]
    if not weights:
        raise UserError("--freeze leaves no weight to train.")
    objective = loss.objective * share
    found = mtf.gradients([objective], [weight.value for weight in weights])
    moved = {**report.updates, **graph.take_assignments()}
    figures = {
        name: mtf.to_float(x) * share for name, x in {**report.losses, **report.metrics}.items()
    }
    groups = {
        "gradient": {w.name: g for w, g in zip(weights, found, strict=True) if g is not None},
        "output": {"nats": loss.nats, "tokens": loss.tokens, "objective": objective, **figures},
        "update": {
            name: _share_of(name, x, share) for name, x in moved.items() if name not in frozen
        },
    }
    return {(kind, name): x for kind, group in groups.items() for name, x in group.items()}


def training_step(
    model: AnyModel,
    update: Update,
    placement: Placement,
    rows: int,
    length: int,
    target_length: int | None = None,
    teacher: Teacher | None = None,
) -> Step:
    """Takes a batch, `seed`, `step` (the updates so far) and `total_steps`."""
    with building(placement) as graph:
        seed, step, total = (graph.input(name) for name in ("seed", "step", "total_steps"))
        graph.random = RandomStream(seed, step)
        sums = summed_over_microbatches(
            update.microbatches,
            batch_inputs(graph, model.form, rows, length, target_length),
            functools.partial(_differentiated, model, update, teacher, graph),
        )
        by_name, outputs, moved = (
            {name: x for (kind, name), x in sums.items() if kind == wanted}
            for wanted in ("gradient", "output", "update")
        )
        if not by_name:
            raise UserError("The loss depends on no weight that can be trained.")
        gradients: Gradients = {graph.name_to_variable[name]: x for name, x in by_name.items()}
        norm, objective = global_norm(gradients), outputs.pop("objective")
        if update.clip_norm:
            gradients = clip(gradients, norm, update.clip_norm)

        step, total = mtf.cast(step, tf.float32), mtf.cast(total, tf.float32)
        clock = Clock(step, ops.elementwise(update.schedule, step, total))
        updates = apply_gradients(update.optimizer, gradients, clock) | moved
        outputs |= {"gradient_norm": norm, "learning_rate": clock.learning_rate}
        if update.skip:
            outputs["skipped"], updates = update.skip(updates, objective, norm)
        return graph.finish("training", outputs, updates)
