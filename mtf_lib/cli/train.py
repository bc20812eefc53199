"""`mtf train`."""

import functools
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from mtf_lib.checkpoint.reading import candidates, checkpoints
from mtf_lib.cli.common import (
    chat_flags,
    configure,
    pair_flags,
    started_runner,
    with_lora_defaults,
    with_objective_defaults,
)
from mtf_lib.cluster.hardware import format_bytes
from mtf_lib.config.configuration import Configuration
from mtf_lib.core.layout import DeviceMesh, Placement
from mtf_lib.data.images.rows import listed
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.training.loop import Callback
from mtf_lib.jobs.training.setup import TrainingJob
from mtf_lib.jobs.training.tracking import Tracker
from mtf_lib.planning import machines
from mtf_lib.planning.advice import suggestion
from mtf_lib.planning.job import Job
from mtf_lib.planning.search import best_layouts
from mtf_lib.planning.tables import duration
from mtf_lib.runners.base import Runner
from mtf_lib.system import files
from mtf_lib.system.checks import as_list
from mtf_lib.system.errors import StepDoesNotFit, UserError
from mtf_lib.system.progress import log


def _take_classes(config: Configuration, objective: LoadedObjective) -> None:
    """Binds a new classifier's class labels in `config`, from its teacher or its data, if needed.

    If they differ from those of `--init_from`, the output layer is marked to be reinitialized.
    """
    model = config.any_model(config.sized_vocabulary())
    before = model.example_format
    teachers = [run.model.example_format for run in objective.open_frozen_runs()]
    suggested = teachers[0].class_names if teachers else ()
    classes = before.classes_for_a_new_run(config.data, config.inherits_classes, suggested)
    if classes is None:
        return
    config.set_classes(model, classes)
    names = config.any_model(config.sized_vocabulary()).example_format.class_names
    log.info("%d classes: %s", len(names), listed(names))
    if config.inherits_classes and names != before.class_names:
        renewed = [*as_list("Training.reinitialize", config.plan.reinitialize), "labels*"]
        config.plan = replace(config.plan, reinitialize=renewed)


def _chosen_placement(
    options: Namespace, config: Configuration, objective: LoadedObjective, mesh: DeviceMesh
) -> Placement:
    """The mesh and layout that `--layout auto` finds, for as many devices as `mesh` has.

    Any settings that it chooses beside them are bound in `config`.
    """
    model = config.any_model(config.sized_vocabulary())
    job = Job(model, config.update, config.data, objective, decodes=config.plan.eval_decode)
    hardware = machines.local_hardware(mesh.size, options.runner, on_tpu=bool(options.tpu))
    best, *others = best_layouts(job, hardware)
    if best.bytes > hardware.chip.memory:
        raise UserError(
            f"No layout fits {hardware.name}: the best needs about {format_bytes(best.bytes)} of "
            f"{format_bytes(hardware.chip.memory)}. {suggestion(job, best, best.bytes, hardware)}"
        )
    for x in best, *others:
        title = "Chose" if x is best else "Runner-up"
        figures = f"about {duration(x.seconds)} a step and {format_bytes(x.bytes)}"
        flags = f"--mesh {x.placement.mesh} --layout {x.placement.layout} {x.savings}"
        log.info("%s: %s (%s)", title, flags.strip(), figures)
    config.bind(best.savings.bindings)
    return best.placement


def _with_remedy(error: StepDoesNotFit, training: TrainingJob, runner: Runner) -> UserError:
    """The error of a job that is too large, with settings under which it should fit."""
    job = Job(training.model, training.update, training.data, training.objective)
    hardware = machines.local_hardware(error.devices)
    hardware = replace(hardware, devices=runner.placement.mesh.size)
    found = job.estimate(runner.placement, hardware)
    return UserError(f"{error.problem} {suggestion(job, found, error.needed, hardware)}")


def _warn_of_inherited_encoding(options: Namespace, config: Configuration) -> None:
    """Warns if new files get the run's encoding. Most codecs decode any bytes without an error."""
    if config.data.encoding and not options.encoding and (options.data or options.eval_data):
        log.warning(
            "The data is read as %s, the run's encoding. If it has another, give --encoding.",
            config.data.encoding,
        )


def _reward_flags(options: Namespace) -> dict[str, Any]:
    """The bindings for GRPO's flags. A `--reward` that is a folder names a reward model."""
    flags = {"GRPO.max_new_tokens": options.max_new_tokens}
    if not options.reward:
        return flags
    functions = [name for name in options.reward if not files.is_folder(files.absolute(name))]
    models = [files.absolute(name) for name in options.reward if name not in functions]
    if len(models) > 1:
        raise UserError("--reward takes any number of functions, but only one reward model.")
    return flags | {"GRPO.rewards": functions, "GRPO.reward_model": models[0] if models else ""}


def flag_bindings(options: Namespace) -> dict[str, Any]:
    """The gin bindings that the flags stand for. None is a flag that is not given."""
    flags = {
        "Data.train": options.data,
        "Data.evaluation": options.eval_data,
        "Data.holdout": options.holdout,
        "Environment.name": options.environment,
        "Training.init_from": files.absolute(options.init_from) if options.init_from else None,
        "Training.profile": options.profile,
        "Update.frozen": options.freeze,
        "Distillation.teacher": files.absolute(options.teacher) if options.teacher else None,
    }
    if options.holdout and not options.eval_data:
        flags["Data.evaluation"] = []
    for name in "steps", "log_every", "eval_every", "save_every", "patience", "eval_decode":
        flags[f"Training.{name}"] = getattr(options, name)
    return flags | pair_flags(options) | chat_flags(options) | _reward_flags(options)


def _resumed_settings(options: Namespace, model_dir: str) -> Configuration:
    """The run's saved settings, with the command's over them."""
    config = configure(options, flag_bindings(options), model_dir)
    if config.is_from_python and not (config.data.train or config.data.tasks):
        raise UserError(f"{model_dir} was trained from Python, on data in memory. Give --data.")
    _warn_of_inherited_encoding(options, config)
    return config


def _new_settings(options: Namespace) -> Configuration:
    """The command's settings, over the model and the optimizer of `--init_from`, if given."""
    init_from = files.absolute(options.init_from) if options.init_from else None
    if init_from:
        candidates(init_from)
    return configure(options, flag_bindings(options), init_from, new_job=bool(init_from))


def run(options: Namespace, callbacks: Sequence[Callback] = ()) -> None:
    """Trains a new run, or goes on with the one in `--model_dir`."""
    model_dir = files.absolute(options.model_dir)
    # A launch that saved nothing leaves no settings behind for the next one to trip over.
    is_resumed = bool(checkpoints(model_dir))
    options = with_lora_defaults(options, model_dir if is_resumed else None)
    options = with_objective_defaults(options, model_dir if is_resumed else None)
    trackers = [Tracker(service, model_dir) for service in dict.fromkeys(options.track)]
    config = _resumed_settings(options, model_dir) if is_resumed else _new_settings(options)
    medium = config.any_model(config.sized_vocabulary()).example_format.medium
    if options.environment and medium != "episodes":
        raise UserError(
            "--environment is for a policy, such as --gin_file "
            "models/feed_forward_categorical_policy.gin."
        )
    is_on_policy = config.objective and config.objective.on_policy and medium == "text"
    if (options.reward or options.max_new_tokens is not None) and not is_on_policy:
        raise UserError("--reward and --max_new_tokens are for --objective grpo.")
    config.bind_objective_rate()
    config.pin_teacher(model_dir)
    config.narrow_only_untrained(is_asked_for=bool(options.weights))
    objective = config.loaded_objective(model_dir)
    objective.open_frozen_runs()
    if not is_resumed:
        _take_classes(config, objective)

    choose = functools.partial(_chosen_placement, options, config, objective)
    with started_runner(options, config, choose if config.chooses_layout else None) as runner:
        vocabulary = config.vocabulary()
        model = config.any_model(vocabulary)
        text = config.text(runner.placement)
        job = TrainingJob(
            model=model,
            vocabulary=vocabulary,
            data=config.data,
            update=config.update,
            plan=config.plan,
            retention=config.retention,
            seed=config.run.seed,
            objective=objective,
            recipe=config.recipe(),
            callbacks=[*trackers, *callbacks],
        )
        if options.objective:
            log.info("Learning rate: %g", config.update.schedule.scale)
        with ExitStack() as stack:
            for tracker in trackers:
                stack.enter_context(tracker)
            try:
                progress = job.train(runner, model_dir, text)
            except StepDoesNotFit as error:
                if error.step_name != "training":
                    raise
                raise _with_remedy(error, job, runner) from error
        skipped = f" ({progress.skipped_steps} skipped)" if progress.skipped_steps else ""
        log.info("Trained %d steps%s. The run is in %s", progress.step, skipped, model_dir)
