"""Sets a training run up: afresh, from another run's weights, or from where it stopped."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from mtf_lib.checkpoint.objective_state import read_state
from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.roles import Roles
from mtf_lib.checkpoint.writing import CheckpointWriter, Retention
from mtf_lib.cluster.signals import StopRequest
from mtf_lib.core.step import Step
from mtf_lib.core.variable import Role, Variable, narrow_forms
from mtf_lib.data.rows import Rows
from mtf_lib.data.settings import Data
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.interfaces.objective import REFERENCE
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.loaded_run import AnyEvaluator, LoadedRun
from mtf_lib.jobs.reading_rules import latest_progress, rules_for
from mtf_lib.jobs.restoring import restore_frozen
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.steps import model_variables, parameter_count
from mtf_lib.jobs.training import lora_base
from mtf_lib.jobs.training.batches import TrainingBatches
from mtf_lib.jobs.training.first_weights import FirstWeights
from mtf_lib.jobs.training.loop import Callback, TrainingLoop
from mtf_lib.jobs.training.ownership import check_may_train_in
from mtf_lib.jobs.training.pictures import Pictures
from mtf_lib.jobs.training.pipelines import report_pipelines
from mtf_lib.jobs.training.plan import Training
from mtf_lib.jobs.training.run_folder import RunFolder
from mtf_lib.jobs.training.saving import BackgroundSaver
from mtf_lib.jobs.training.step import Update, frozen_names, training_step
from mtf_lib.runners.base import Runner
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, summarize_names

_LENGTH_UNIT = 8


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """All the settings of one launch of training.

    Attributes:
        recipe: The bindings that the model and the update were made from, if those tell all. The
            lowered step is then kept for later launches.
    """

    model: BaseModel
    vocabulary: Vocabulary
    data: Data = Data()
    update: Update = Update()
    plan: Training = Training()
    retention: Retention = Retention()
    seed: int = 0
    objective: LoadedObjective = LoadedObjective()
    callbacks: Sequence[Callback] = ()
    recipe: str | None = None

    def train(
        self,
        runner: Runner,
        model_dir: str,
        config: str | None = None,
        read_rows: Callable[[int], tuple[Rows, Rows | None]] | None = None,
    ) -> Progress:
        """Starts or resumes the run in `model_dir`, trains to `plan.steps`, and gives its progress.

        `config` is the text to save as `config.gin`. `read_rows` gives the rows to train and to
        evaluate on, in the place of what `data` names; it takes the version of the rules for
        parsing and tokenizing, since a resumed run may need an older one.
        """
        if runner.hosts.is_leader:  # Before the data is read, which may take long.
            check_may_train_in(model_dir, saves_config=config is not None)
        self._check_settings()
        self._check_same_objective(model_dir)
        objective = self.objective.of(self.model)
        # On policy, the data may show that shorter rows will do.
        step = None if objective.on_policy else self._build_step(runner, self.data)
        so_far = latest_progress(model_dir)
        if step and (so_far.step if so_far else 0) < self.plan.steps:
            runner.expect(step)
        examples = self.objective.examples(self.model)
        read_rows = read_rows or functools.partial(
            self.data.training_rows, self.vocabulary, examples
        )
        rules = rules_for(model_dir, read_rows)
        rows, held_out = read_rows(rules)
        data = self._with_needed_length(rows, runner)
        run = LoadedRun(
            runner,
            self.model,
            self.vocabulary,
            data,
            microbatches=self.update.microbatches,
            seed=self.seed,
            objective=self.objective,
        )
        run.total_steps = self.plan.steps
        batch_size = self.data.batch_size
        objective.prepare(run, batch_size)
        step = step or self._build_step(runner, data)
        evaluator = self._evaluator(run, held_out)
        pictures = Pictures.of(run, held_out or rows, self.plan.pictures, f"{model_dir}/samples")
        shared = replace(self.plan, init_from=None), self.retention, self.seed, batch_size
        runner.hosts.check_alike({"training data": rows.fingerprint, "training settings": shared})
        saved = {name: x for name, x in step.variables.items() if x.role is not Role.FROZEN}
        log.info("Model: %s parameters", f"{parameter_count(saved):,}")
        base = {name: saved[name] for name in sorted(self.model.weight_settings.base_names(saved))}
        changing = {name: x for name, x in saved.items() if name not in base}
        self._report_untrained(changing, step.updated)
        self._report_weight_settings(saved, changing)
        report_pipelines(step)

        with RunFolder(model_dir, runner.hosts, config) as folder, StopRequest() as stop:
            first = FirstWeights(
                self.model, self.vocabulary, self.plan, self.seed, self.objective.reference_is_base
            )
            resumed = first.resume(runner, saved, model_dir)
            if resumed and (state := read_state(resumed)):
                objective.restore_state(run, state)
                del state  # A replay may take much of the memory.
            origin = None if resumed else first.start(runner, saved)
            needed = {**step.variables, **(evaluator.variables if evaluator else {})}
            for frozen_run in self.objective.open_frozen_runs():
                restore_frozen(runner, frozen_run, needed)
            progress = replace(
                self._first_progress(resumed, rows),
                reading_rules=rules,
                chat_date=self.vocabulary.chat_date,
                objective=self._objective_name,
            )
            folder.begin(resumed.progress if resumed else None, self.vocabulary)
            progress = lora_base.with_base(progress, runner, model_dir, base, origin)
            roles = replace(self._roles(saved, runner), in_base=list(base))
            writer = CheckpointWriter(model_dir, self.retention, runner.hosts, roles)
            return TrainingLoop(
                run=run,
                batches=TrainingBatches(run, objective, step, rows, batch_size, self.plan.steps),
                plan=self.plan,
                retention=self.retention,
                evaluator=evaluator,
                folder=folder,
                saver=BackgroundSaver(runner, writer, changing, resumed.step if resumed else None),
                progress=progress,
                stop=stop,
                callbacks=self.callbacks,
                pictures=pictures,
            ).train()

    def _check_settings(self) -> None:
        """Refuses settings that do not go together, before any long work."""
        if self.plan.reinitialize and not self.plan.init_from:
            raise UserError("Training.reinitialize needs --init_from: all else starts afresh.")
        if self.update.schedule.ignores_decay_fraction:
            log.warning("Schedule.decay_fraction has no effect on single_cycle_cos_decay.")
        for frozen in self.objective.open_frozen_runs():
            is_shared = frozen.name not in self.objective.of(self.model).own_vocabularies
            if is_shared and frozen.vocabulary.fingerprint != self.vocabulary.fingerprint:
                raise UserError(
                    f"The {frozen.name}'s vocabulary is {frozen.vocabulary.fingerprint}, and this "
                    f"run's is {self.vocabulary.fingerprint}. Leave --vocab out, to share it."
                )

    @property
    def _objective_name(self) -> str:
        """The name of the objective's class, or '' for the model's own."""
        return type(self.objective.chosen).__name__ if self.objective.chosen else ""

    def _check_same_objective(self, model_dir: str) -> None:
        """Refuses to take up, in mid-run, an objective whose reference is the run's first model."""
        objective = self.objective.of(self.model)
        if not objective.uses_reference or REFERENCE in objective.frozen_models:
            return
        progress = latest_progress(model_dir)
        if progress and progress.step and progress.objective != self._objective_name:
            raise UserError(
                f"{model_dir} has been trained by another objective, so its first weights are the "
                f"wrong reference for {self._objective_name}. Give it as --init_from of a new "
                "--model_dir."
            )

    def _with_needed_length(self, rows: Rows, runner: Runner) -> Data:
        """The data's settings, with no longer rows than `rows` need, if that changes no result."""
        if not rows.needed_length or self.model.as_token_model("").depends_on_padding:
            return self.data
        unit = _LENGTH_UNIT * runner.placement.ways("length")
        length = min(-(-rows.needed_length // unit) * unit, self.data.sequence_length)
        return replace(self.data, sequence_length=length)

    def _build_step(self, runner: Runner, data: Data) -> Step:
        """The training step, once the layout is known to name only dimensions that it has."""
        shape = data.batch_size, data.sequence_length, data.target_length
        step = training_step(self.model, self.update, runner.placement, *shape, self.objective)
        if self.recipe and not self.objective.frozen_runs:
            facts = self.recipe, self.model, self.update, self.objective.chosen, shape
            step = replace(step, recipe=repr(facts))
        runner.placement.check_names(step.graph.dimension_names)
        return step

    def _roles(self, saved: Mapping[str, Variable], runner: Runner) -> Roles:
        """Labels the `saved` variables that only training needs, so that inference can skip them.

        They are the optimizer's state, and variables that the objective adds to the model's.
        """
        variables = list(saved.values())
        if self.objective.chosen and not self.model.may_skip_variables:
            of_model = model_variables(self.model, runner.placement)
            variables = [replace(x, training_only=x.name not in of_model) for x in variables]
        return Roles.of(variables, self.model.weight_settings)

    def _evaluator(self, run: LoadedRun, held_out: Rows | None) -> AnyEvaluator | None:
        """The evaluator of the held-out rows. With none, the settings must not need one."""
        if held_out:
            return run.evaluator(held_out, Generation() if self.plan.eval_decode else None)
        if self.plan.patience:
            raise UserError("Early stopping (--patience) needs --eval_data or --holdout.")
        if self.plan.eval_decode:
            raise UserError("--eval_decode needs --eval_data or --holdout.")
        return None

    def _report_untrained(self, variables: Mapping[str, Variable], updated: set[str]) -> None:
        """Logs the weights that are frozen, and warns of those that no gradient reaches.

        `updated` names the variables that the training step assigns to.
        """
        untrained = {k: x for k, x in variables.items() if x.trainable and k not in updated}
        names = frozen_names(self.update.frozen, variables)
        frozen = {name: x for name, x in untrained.items() if name in names}
        if frozen:
            log.info(
                "Frozen: %s parameters, in %s",
                f"{parameter_count(frozen):,}",
                summarize_names(frozen),
            )
        cut_off = [name for name in untrained if name not in frozen]
        if cut_off:
            log.warning(
                "No gradient reaches %s, so training leaves that as it is. If this is meant, name "
                "it in --freeze.",
                summarize_names(cut_off),
            )

    def _report_weight_settings(
        self, variables: Mapping[str, Variable], changing: Mapping[str, Variable]
    ) -> None:
        """Logs how many of the `variables` are narrow, and under LoRA how many are `changing`."""
        settings = self.model.weight_settings
        narrow = sum(form.size for form in narrow_forms(variables).values())
        if narrow:
            log.info("Held in %s: %s parameters", settings.format, f"{narrow:,}")
        if not settings.lora:
            return
        log.info(
            "LoRA of rank %d trains %s of them",
            settings.lora.rank,
            f"{parameter_count(changing):,}",
        )
        if getattr(self.update.optimizer, "scale_by_weight", False):
            log.warning(
                "This optimizer's steps follow a weight's size, so adapters that start at zero "
                "will barely move. Include parts/lora.gin last, or set Update.optimizer."
            )

    def _first_progress(self, resumed: Checkpoint | None, rows: Rows) -> Progress:
        """The step and data position to start from: those of the checkpoint `resumed`, or zero.

        It warns if the total of steps or the data has changed. New data is read from its start.
        """
        stream = f"{rows.fingerprint}-{self.seed}"
        total = self.plan.steps
        frozen_runs = {x.name: x.record for x in self.objective.open_frozen_runs()}
        progress = resumed.progress if resumed else Progress(self.vocabulary.fingerprint)
        total_has_changed = progress.step and progress.total_steps != total
        if resumed and progress.step >= total:
            log.info("The run is already at step %d. Raise --steps to train further", progress.step)
        elif total_has_changed and self.update.schedule.depends_on_total:
            log.warning(
                "The total went from %d steps to %d, and the learning rate depends on it.",
                progress.total_steps,
                total,
            )
        if progress.data != stream:
            if progress.rows:
                log.warning("The data, seed or sequence length is new, so a new epoch begins.")
            progress = replace(progress, data=stream, rows=0)
        return replace(progress, total_steps=total, frozen_runs=frozen_runs)
