"""Sets a training run up: afresh, from another run's weights, or from where it stopped."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.reading import Checkpoint, begun_checkpoints, checkpoints
from mtf_lib.checkpoint.roles import Roles
from mtf_lib.checkpoint.writing import CheckpointWriter, Retention, set_aside
from mtf_lib.cluster.signals import StopRequest
from mtf_lib.core.variable import Role, Variable
from mtf_lib.core.variables import matching
from mtf_lib.data.reading import RULES
from mtf_lib.data.rows import Rows
from mtf_lib.data.settings import Data
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.jobs.evaluation.evaluator import evaluator_for
from mtf_lib.jobs.reading_rules import rules_for
from mtf_lib.jobs.restoring import agreed_candidates, everything, restore_first
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.steps import parameter_count
from mtf_lib.jobs.training.distillation import Teacher
from mtf_lib.jobs.training.loop import Training, TrainingLoop
from mtf_lib.jobs.training.ownership import check_may_train_in
from mtf_lib.jobs.training.run_folder import RunFolder
from mtf_lib.jobs.training.saving import BackgroundSaver
from mtf_lib.jobs.training.step import Update, frozen_names, training_step
from mtf_lib.jobs.training.warm_start import warm_start
from mtf_lib.models.any_model import AnyModel
from mtf_lib.models.array_model import Model
from mtf_lib.runners.base import Runner
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, summary


@dataclass(frozen=True)
class TrainingJob:
    model: AnyModel
    vocabulary: Vocabulary
    data: Data = Data()
    update: Update = Update()
    plan: Training = Training()
    retention: Retention = Retention()
    seed: int = 0
    teacher: Teacher | None = None
    # The settings that the model and the update were made from, if those tell all.
    recipe: str | None = None

    def train(
        self,
        runner: Runner,
        model_dir: str,
        config: str | None = None,
        given: Callable[[int], tuple[Rows, Rows | None]] | None = None,
    ) -> Progress:
        """Trains up to `plan.steps`. `config` is saved with the run.

        `given` reads the rows to train and to evaluate on, in the place of what `data` names. It
        takes the version of the reading rules.
        """
        data = self.data
        if runner.hosts.leads:  # Before the data is read, which may take long.
            check_may_train_in(model_dir, saves_config=config is not None)
        if self.plan.reinitialize and not self.plan.init_from:
            raise UserError("Training.reinitialize needs --init_from: all else starts afresh.")
        if self.update.schedule.passes_over_decay_fraction:
            log.warning("Schedule.decay_fraction has no effect on single_cycle_cos_decay.")
        if self.teacher and self.teacher.vocabulary.fingerprint != self.vocabulary.fingerprint:
            raise UserError(
                f"The teacher's vocabulary is {self.teacher.vocabulary.fingerprint}, and the "
                f"student's is {self.vocabulary.fingerprint}. Leave --vocab out, to share it."
            )
        shape = data.batch_size, data.sequence_length, data.target_length
        step = training_step(self.model, self.update, runner.placement, *shape, self.teacher)
        if self.recipe and not self.teacher:
            step = replace(step, recipe=repr((self.recipe, self.model, self.update, shape)))
        runner.placement.check_names(step.graph.dimension_names)
        read = given or functools.partial(data.training_rows, self.vocabulary, self.model.form)
        rules = RULES if isinstance(self.model, Model) else rules_for(model_dir, read)
        rows, held_out = read(rules)
        if self.plan.patience and not held_out:
            raise UserError("Early stopping (--patience) needs --eval_data or --holdout.")
        if self.plan.eval_decode and not held_out:
            raise UserError("--eval_decode needs --eval_data or --holdout.")
        evaluator, generation = None, Generation() if self.plan.eval_decode else None
        if held_out:
            microbatch = data.in_microbatches(self.update.microbatches)
            evaluator = evaluator_for(
                runner, self.model, self.vocabulary, microbatch, held_out, generation
            )
        schedule = replace(self.plan, init_from=None), self.retention, self.seed, data.batch_size
        runner.hosts.check_alike({"training data": rows.fingerprint, "training settings": schedule})
        own = {name: x for name, x in step.variables.items() if x.role is not Role.FROZEN}
        log.info("Model: %s parameters", f"{parameter_count(own):,}")
        self._report_untrained(own, step.updated)

        with RunFolder(model_dir, runner.hosts, config) as folder, StopRequest() as stop:
            resumed = self._resume(runner, own, model_dir)
            if resumed is None:
                self._start(runner, own)
            if self.teacher:
                self.teacher.restore(
                    runner, {k: x for k, x in step.variables.items() if k not in own}
                )
            progress = replace(self._carry_over(resumed, rows), reading_rules=rules)
            folder.begin(resumed.progress if resumed else None, self.vocabulary)
            writer = CheckpointWriter(
                model_dir, self.retention, runner.hosts, Roles.of(own.values())
            )
            return TrainingLoop(
                runner,
                step,
                rows,
                data.batch_size,
                self.seed,
                self.plan,
                self.retention,
                evaluator,
                folder,
                BackgroundSaver(runner, writer, resumed.step if resumed else None, own),
                progress,
                "examples" if self.model.form.labels_examples else "tokens",
            ).run(stop)

    def _report_untrained(self, variables: Mapping[str, Variable], updated: set[str]) -> None:
        still = {name: x for name, x in variables.items() if x.trainable and name not in updated}
        names = frozen_names(self.update.frozen, variables)
        if frozen := {name: x for name, x in still.items() if name in names}:
            log.info(
                "Frozen: %s parameters, in %s", f"{parameter_count(frozen):,}", summary(frozen)
            )
        if cut_off := [name for name in still if name not in frozen]:
            log.warning(
                "No gradient reaches %s, so training leaves that as it is. If this is meant, name "
                "it in --freeze.",
                summary(cut_off),
            )

    def _resume(
        self, runner: Runner, variables: Mapping[str, Variable], model_dir: str
    ) -> Checkpoint | None:
        if not runner.hosts.exchange("restore", bool(checkpoints(model_dir)))[0]:
            return None
        choices = agreed_candidates(runner, model_dir)
        resumed, source = restore_first(runner, choices, variables, self.vocabulary, everything)
        if source.fresh:
            runner.initialize([variables[name] for name in source.fresh], self.seed)
        if runner.hosts.leads:
            for damaged in choices[: choices.index(resumed)]:
                set_aside(damaged)
            for unmarked in (x for x in begun_checkpoints(model_dir) if x.has_lost_marker):
                set_aside(unmarked)
        return resumed

    def _start(self, runner: Runner, variables: Mapping[str, Variable]) -> None:
        fresh = dict(variables)
        if self.plan.init_from:
            weights = {
                name: fresh.pop(name)
                for name in variables
                if variables[name].role is not Role.OPTIMIZER
            }
            choices = agreed_candidates(runner, files.absolute(self.plan.init_from))
            renewed = matching("Training.reinitialize", self.plan.reinitialize, list(weights))
            view = functools.partial(warm_start, reinitialized=renewed)
            _, source = restore_first(runner, choices, weights, self.vocabulary, view)
            fresh |= {name: x for name, x in weights.items() if name in source.fresh}
        if fresh:
            runner.initialize(list(fresh.values()), self.seed)

    def _carry_over(self, resumed: Checkpoint | None, rows: Rows) -> Progress:
        stream, total = f"{rows.fingerprint}-{self.seed}", self.plan.steps
        if resumed is None:
            return Progress(self.vocabulary.fingerprint, total_steps=total, data=stream)
        progress = resumed.progress
        if progress.step >= total:
            log.info("The run is already at step %d. Raise --steps to train further", progress.step)
        elif (
            progress.step
            and progress.total_steps != total
            and self.update.schedule.depends_on_total
        ):
            log.warning(
                "The total went from %d steps to %d, and the learning rate depends on it.",
                progress.total_steps,
                total,
            )
        if progress.data != stream:
            if progress.rows:
                log.warning("The data, seed or sequence length is new, so a new epoch begins.")
            progress = replace(progress, data=stream, rows=0)
        return replace(progress, total_steps=total)
