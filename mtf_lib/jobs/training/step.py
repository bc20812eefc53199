"""What one step of training computes."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import eight_bit, ops, stacking
from mtf_lib.core.layout import Placement
from mtf_lib.core.microbatches import Batch, summed_over_microbatches
from mtf_lib.core.patterns import matching, named_by
from mtf_lib.core.products import Precision
from mtf_lib.core.random import RandomStream
from mtf_lib.core.stacking import CannotLoop
from mtf_lib.core.step import Step, StepGraph, building
from mtf_lib.core.variable import Role
from mtf_lib.interfaces.loss import Loss
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.interfaces.objective import logged_means
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.steps import batch_inputs
from mtf_lib.layers.repetition import with_automatic_loops
from mtf_lib.optim.adafactor import Adafactor
from mtf_lib.optim.base import CheckedOptimizer, Clock, Optimizer
from mtf_lib.optim.gradients import Gradients, apply_gradients, clip, global_norm
from mtf_lib.optim.guard import SkipSteps
from mtf_lib.optim.schedules import Schedule
from mtf_lib.system.checks import as_list
from mtf_lib.system.errors import UserError
from mtf_lib.system.own_settings import is_ours
from mtf_lib.system.settings import Count, InstanceOf, NonNegative, OneOf, Settings

# The groups of tensors that are added up over the microbatches. A key is a group and a name.
_GRADIENT = "gradient"
_OUTPUT = "output"
_NEW_STATE = "new state"
_MINIMIZED = "minimized"
_Sums = dict[tuple[str, str], mtf.Tensor]


@dataclass(frozen=True)
class Update(Settings):
    """How gradients become new weights.

    Attributes:
        optimizer: Turns each weight's gradient into its change.
        schedule: Gives the learning rate of each step.
        clip_norm: Scale the gradients down to this global norm. None for no limit.
        skip: Pass over bad steps. Without it, a non-finite one ends the run.
        frozen: Patterns, such as 'encoder/*', of the variables that stay as they are.
        microbatches: Compute the batch in this many parts, one after the other, to save memory.
        products: 'int8' or 'fp8' rounds the products with hidden matrices to 8 bits.
        fast_float32: Let a GPU multiply float32 as TF32, and a TPU as bfloat16. Routers do not.
        bfloat16_sums: Let up to 8 devices add up in bfloat16, which halves their traffic.
    """

    optimizer: CheckedOptimizer = Adafactor()
    schedule: Annotated[Schedule, InstanceOf(Schedule)] = Schedule()
    _: KW_ONLY
    clip_norm: NonNegative | None = None
    skip: Annotated[SkipSteps, InstanceOf(SkipSteps)] | None = None
    frozen: str | Sequence[str] = ()
    microbatches: Count = 1
    products: Annotated[str, OneOf(*eight_bit.FORMATS)] | None = None
    fast_float32: bool = False
    bfloat16_sums: bool = False


def frozen_names(patterns: str | Sequence[str], names: Collection[str]) -> set[str]:
    """Which of `names` the patterns of `--freeze` name. A pattern need not name any of them."""
    return {x for pattern in as_list("--freeze", patterns) for x in named_by(pattern, names)}


def _named_variables(setting: str, patterns: str | Sequence[str], graph: StepGraph) -> set[str]:
    """The names of the graph's variables that the glob `patterns` match.

    `setting` names the option in errors. A stack, one variable that holds a weight of all the
    layers in a loop, must be matched for all of those layers or for none.
    """
    stacks = {x.name: set(stacking.members(x.name)) for x in graph.all_variables}
    matched = matching(setting, patterns, sorted(set().union(*stacks.values())))
    for members in stacks.values():
        if members & matched and members - matched:
            raise CannotLoop(
                f"{setting} names '{min(members & matched)}' but not '{min(members - matched)}', "
                "and a loop treats its layers alike. Set Stack.loop = False, and use no pipeline."
            )
    return {name for name, members in stacks.items() if members <= matched}


@dataclass
class _Differentiation:
    """Computes one microbatch's share of all that a training step needs.

    Attributes:
        optimizers: Filled with the optimizer of each weight that gets a gradient.
    """

    model: BaseModel
    objective: LoadedObjective
    update: Update
    graph: StepGraph
    optimizers: dict[str, Optimizer] = field(default_factory=dict)

    def _share_of(self, x: mtf.Tensor) -> mtf.Tensor:
        """A microbatch's part of a value that is averaged over the microbatches."""
        count = self.update.microbatches
        return x if count == 1 else x * (1 / count)

    def _weights_trained_by(self, loss: Loss, frozen: set[str]) -> list[mtf.Variable]:
        """The weights that are not `frozen`, and that the loss names, if it names any."""
        weights = [x for x in self.graph.trainable_variables if x.name not in frozen]
        if not weights:
            raise UserError("--freeze leaves no weight to train.")
        if loss.variables is None:
            return weights
        named = _named_variables("Loss.variables", loss.variables, self.graph)
        return [x for x in weights if x.name in named]

    def _add_gradients(self, sums: _Sums, loss: Loss, frozen: set[str]) -> mtf.Tensor:
        """Adds one loss's gradients to `sums`, and returns the scalar that was differentiated.

        Weights named in `frozen` get none. It also notes which optimizer updates each weight.
        """
        minimized = self._share_of(loss.with_auxiliary_terms())
        optimizer = loss.optimizer or self.update.optimizer
        weights = self._weights_trained_by(loss, frozen)
        gradients = mtf.gradients([minimized], [weight.value for weight in weights])
        for weight, gradient in zip(weights, gradients, strict=True):
            if gradient is None:
                continue
            if self.optimizers.setdefault(weight.name, optimizer) != optimizer:
                raise UserError(
                    f"Two losses with different optimizers train '{weight.name}'. Name each "
                    "one's weights in Loss.variables."
                )
            key = _GRADIENT, weight.name
            sums[key] = sums[key] + gradient if key in sums else gradient
        return minimized

    def _outputs(self, losses: Mapping[str, Loss]) -> dict[str, mtf.Tensor]:
        """A microbatch's metrics for the logs, in a form that can be summed over microbatches.

        `nats` is the first loss summed over its targets, and `tokens` is their number.
        """
        means = logged_means(losses)
        del means["loss"]
        main = next(iter(losses.values())).mean
        figures: dict[str, mtf.Tensor] = {}
        for loss in losses.values():
            figures |= {**loss.report.losses, **loss.report.metrics}
        figures |= {name: mean.value for name, mean in means.items()}
        shares = {name: self._share_of(mtf.to_float(x)) for name, x in figures.items()}
        return {"nats": main.total, "tokens": main.count, **shares}

    def _new_state(self, losses: Mapping[str, Loss], frozen: set[str]) -> dict[str, mtf.Tensor]:
        """The new values of variables that no gradient trains, such as moving averages."""
        values: dict[str, mtf.Tensor] = {}
        for loss in losses.values():
            values |= loss.report.updates
        values |= self.graph.take_assignments()
        values = {name: x for name, x in values.items() if name not in frozen}
        for name, x in values.items():
            if self.update.microbatches > 1 and not x.dtype.is_floating:
                raise UserError(
                    f"Update.microbatches averages what each assigns to '{name}', which is no "
                    "float."
                )
        return {name: self._share_of(x) for name, x in values.items()}

    def __call__(self, batch: Batch) -> _Sums:
        """Adds one microbatch's forward and backward pass to the graph.

        Returns its gradients, metrics, new values of untrained state and total loss, keyed by
        (group, name), for the caller to sum over the microbatches.
        """
        graph = self.graph
        losses = self.objective.losses(self.model, batch, graph.random)
        frozen = _named_variables("--freeze", self.update.frozen, graph)
        declared = {x.name: graph.described(x) for x in graph.all_variables}
        frozen |= {name for name, x in declared.items() if x.role is Role.FROZEN}
        members = {member.name: member for x in declared.values() for member in x.members}
        graph.weight_settings.check_patterns(members)
        frozen |= graph.weight_settings.base_names(declared)
        sums: _Sums = {}
        minimized = [self._add_gradients(sums, loss, frozen) for loss in losses.values()]
        sums[_MINIMIZED, ""] = mtf.add_n(minimized)
        sums |= {(_OUTPUT, name): x for name, x in self._outputs(losses).items()}
        sums |= {(_NEW_STATE, name): x for name, x in self._new_state(losses, frozen).items()}
        return sums


def _group(sums: _Sums, wanted: str) -> dict[str, mtf.Tensor]:
    """The tensors of the group `wanted`, such as the gradients, from sums keyed (group, name)."""
    return {name: x for (group, name), x in sums.items() if group == wanted}


def _optimized(
    gradients: Gradients, optimizers: Mapping[str, Optimizer], clock: Clock
) -> dict[str, mtf.Tensor]:
    """New values for the weights and their slots, each from the weight's own optimizer.

    Slots are optimizer state. `clock` holds the step number and the learning rate.
    """
    updates: dict[str, mtf.Tensor] = {}
    for optimizer in {id(x): x for x in optimizers.values()}.values():
        its_gradients = {x: dx for x, dx in gradients.items() if optimizers[x.name] is optimizer}
        its_updates = apply_gradients(optimizer, its_gradients, clock)
        if updates.keys() & its_updates.keys():
            raise UserError(
                f"Two losses cannot each have a {type(optimizer).__name__} of their own."
            )
        updates |= its_updates
    return updates


def training_step(
    model: BaseModel,
    update: Update,
    placement: Placement,
    rows: int,
    length: int,
    target_length: int | None = None,
    objective: LoadedObjective = LoadedObjective(),
) -> Step:
    """Builds the graph that updates a model from one batch, of `rows` examples of `length` tokens.

    `update` holds the optimizer and its schedule, and `placement` the mesh and the layout. Beside
    the batch, the step takes `seed`, `step`, which counts the updates so far, and `total_steps`.
    """
    lengths = length, target_length
    build = functools.partial(_build_step, model, update, placement, rows, lengths, objective)
    return with_automatic_loops(build, is_safe=objective.is_ours and is_ours((model, update)))


def _build_step(
    model: BaseModel,
    update: Update,
    placement: Placement,
    rows: int,
    lengths: tuple[int, int | None],
    objective: LoadedObjective,
) -> Step:
    """One attempt at what `training_step` describes."""
    with building(placement, model.weight_settings) as graph:
        graph.precision = Precision(update.fast_float32, update.bfloat16_sums, update.products)
        seed = graph.input("seed")
        step = graph.input("step")
        total_steps = graph.input("total_steps")
        graph.random = RandomStream(seed, step)
        features = objective.examples(model).features(*lengths)
        batch = batch_inputs(graph, [*features, *objective.extra_features(model)], rows)

        differentiation = _Differentiation(model, objective, update, graph)
        sums = summed_over_microbatches(update.microbatches, batch, differentiation)
        by_name = _group(sums, _GRADIENT)
        if not by_name:
            raise UserError("The loss depends on no weight that can be trained.")
        gradients: Gradients = {graph.name_to_variable[name]: x for name, x in by_name.items()}
        norm = global_norm(gradients)
        if update.clip_norm:
            gradients = clip(gradients, norm, update.clip_norm)

        step = mtf.to_float(step)
        rate = ops.elementwise(update.schedule, step, mtf.to_float(total_steps))
        clock = Clock(step, rate, model.width_ratio)
        updates = _optimized(gradients, differentiation.optimizers, clock)
        updates |= _group(sums, _NEW_STATE)
        outputs = _group(sums, _OUTPUT)
        outputs |= {"gradient_norm": norm, "learning_rate": clock.learning_rate}
        if update.skip:
            outputs["skipped"], updates = update.skip(updates, sums[_MINIMIZED, ""], norm)
        return graph.finish("training", outputs, updates)
