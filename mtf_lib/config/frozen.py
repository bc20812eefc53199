"""Opening the runs whose models an objective reads."""

import functools
import os
from typing import Any

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.compat.gin import PrivateBindings
from mtf_lib.interfaces.frozen import FrozenRun
from mtf_lib.interfaces.objective import Objective
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.reading_rules import latest_progress
from mtf_lib.jobs.training.config_file import CONFIG_FILE
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


def _requested(objective: Objective, name: str) -> tuple[str, str]:
    """The run folder and the checkpoint that an objective asks for as its frozen model `name`.

    A frozen model, such as a teacher, is only read. The checkpoint is 'latest', 'best' or a step.
    """
    given: Any = objective.frozen_models[name]
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    folder, which = given if is_pair else (given, "latest")
    if not (str(name).isidentifier() and isinstance(folder, str | os.PathLike)):
        raise UserError(
            f"{type(objective).__name__}.frozen_models is a dict such as "
            f"{{'reference': 'runs/base'}}, and cannot hold {name!r}: {given!r}."
        )
    return os.fspath(folder), str(which)


def run_and_checkpoint(objective: Objective, name: str, model_dir: str | None) -> tuple[str, str]:
    """The absolute folder and the checkpoint of an objective's frozen model, such as a teacher.

    If the run in `model_dir` has already trained with the same request for `name`, it gets the
    folder and step that it had then, whatever the current folder or the latest checkpoint is now.
    """
    folder, which = _requested(objective, name)
    progress = latest_progress(model_dir) if model_dir else None
    record = progress.frozen_runs.get(name) if progress else None
    if not record or record["requested"] != [folder, which]:
        return files.absolute(folder), which
    has_moved = not files.exists(record["folder"])
    return files.absolute(folder) if has_moved else record["folder"], str(record["step"])


def weights_flags(weights: str | None) -> dict[str, str]:
    """The gin bindings that hold all of a run's matrices in the format `weights`, if given."""
    if not weights:
        return {}
    return {
        "Run.weights": weights,
        "Run.narrow_variables": "*",
        "Run.frozen_model_weights": weights,
    }


def _open_run(
    objective: Objective, name: str, model_dir: str | None, weights: str | None
) -> FrozenRun:
    """Builds the objective's frozen model `name`, such as a teacher, and finds its checkpoint.

    `model_dir` is the run being trained, which may have recorded the checkpoint to use. A format
    in `weights` takes the place of the frozen run's own.
    """
    # Importing this gives gin our names, which a program that needs no gin is spared.
    from mtf_lib.config.configuration import Configuration

    folder, which = run_and_checkpoint(objective, name, model_dir)
    checkpoint = candidates(folder, which)[0]
    if not files.exists(f"{folder}/{CONFIG_FILE}"):
        raise UserError(f"The {name} {folder} has no {CONFIG_FILE} to describe its model.")
    bindings = PrivateBindings()
    with bindings.active():
        config = Configuration(flags=weights_flags(weights), base=folder)
        if weights:
            log.info("The %s's weights are held in %s", name, weights)
        vocabulary = config.vocabulary()
        model = config.any_model(vocabulary)
    requested = _requested(objective, name)
    return FrozenRun(name, model, vocabulary, checkpoint, requested, bindings.active)


def load_objective(
    objective: Objective | None, model_dir: str | None, weights: str | None = None
) -> LoadedObjective:
    """Pairs an objective with functions that open its frozen models, such as a teacher, on demand.

    None stands for the model's own objective. `model_dir` is the run being trained, which may have
    recorded the frozen checkpoints to use. `weights` is a format to hold their matrices in.
    """
    if objective is None:
        return LoadedObjective()
    runs = {}
    for name in objective.frozen_models:
        open_run = functools.partial(_open_run, objective, name, model_dir, weights)
        runs[name] = functools.cache(open_run)
    return LoadedObjective(objective, runs)
