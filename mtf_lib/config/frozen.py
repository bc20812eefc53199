"""Opening the runs whose models an objective reads."""

import functools
import os
from collections.abc import Callable
from typing import Any

from mtf_lib.checkpoint.reading import candidates, checkpoints
from mtf_lib.compat.gin import PrivateBindings
from mtf_lib.core.lora import LoRA
from mtf_lib.core.narrow_form import FLOAT32
from mtf_lib.interfaces.frozen import FrozenRun
from mtf_lib.interfaces.objective import REFERENCE, Objective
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


def _recorded(model_dir: str | None, name: str) -> dict[str, Any] | None:
    """What the run in `model_dir` has recorded of its frozen model `name`, if anything."""
    progress = latest_progress(model_dir) if model_dir else None
    return progress.frozen_runs.get(name) if progress else None


def _pinned(requested: tuple[str, str], name: str, model_dir: str | None) -> tuple[str, str]:
    """The absolute folder and the checkpoint that a request for the frozen model `name` stands for.

    If the run in `model_dir` has already trained with the same request, it gets the folder and step
    that it had then, whatever the current folder or the latest checkpoint is now.
    """
    folder, which = requested
    record = _recorded(model_dir, name)
    if not record or record["requested"] != [folder, which]:
        return files.absolute(folder), which
    has_moved = not files.exists(record["folder"])
    return files.absolute(folder) if has_moved else record["folder"], str(record["step"])


def run_and_checkpoint(objective: Objective, name: str, model_dir: str | None) -> tuple[str, str]:
    """The absolute folder and the checkpoint of an objective's frozen model, such as a teacher."""
    return _pinned(_requested(objective, name), name, model_dir)


def _starting_run(
    objective: Objective, init_from: str | None, model_dir: str | None
) -> tuple[str, str]:
    """The request for the model that a run has begun as: its `init_from`, now or at its start."""
    record = _recorded(model_dir, REFERENCE)
    if init_from:
        return os.fspath(init_from), "latest"
    if record:
        return tuple(record["requested"])
    name = type(objective).__name__
    raise UserError(
        f"{name} compares the model with the one that it began as. Give that as --init_from of a "
        f"new --model_dir, or train with --lora, or set {name}.reference."
    )


def _may_merge_adapters(init_from: str | None, model_dir: str | None, weights: str | None) -> bool:
    """Whether a LoRA run's base can be the model that it begins as.

    A narrow base cannot take in the adapters of `init_from`, since rounding would lose them.
    """
    progress = latest_progress(model_dir) if model_dir else None
    if progress:
        return REFERENCE not in progress.frozen_runs
    saved = checkpoints(files.absolute(os.fspath(init_from))) if init_from else []
    if not (saved and saved[-1].roles.adapters):
        return True
    return weights == FLOAT32 if weights else not saved[-1].narrow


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
    request: Callable[[], tuple[str, str]], name: str, model_dir: str | None, weights: str | None
) -> FrozenRun:
    """Builds the objective's frozen model `name`, such as a teacher, and finds its checkpoint.

    `request` gives the folder and the checkpoint that are asked for. `model_dir` is the run being
    trained, which may have recorded the checkpoint to use. A format in `weights` takes the place of
    the frozen run's own.
    """
    # Importing this gives gin our names, which a program that needs no gin is spared.
    from mtf_lib.config.configuration import Configuration

    requested = request()
    folder, which = _pinned(requested, name, model_dir)
    try:
        checkpoint = candidates(folder, which)[0]
    except UserError as error:
        raise UserError(f"The {name} cannot be opened. {error}") from error
    if not files.exists(f"{folder}/{CONFIG_FILE}"):
        raise UserError(f"The {name} {folder} has no {CONFIG_FILE} to describe its model.")
    bindings = PrivateBindings()
    with bindings.active():
        config = Configuration(flags=weights_flags(weights), base=folder)
        if weights:
            log.info("The %s's weights are held in %s", name, weights)
        vocabulary = config.vocabulary()
        model = config.any_model(vocabulary)
    return FrozenRun(name, model, vocabulary, checkpoint, requested, bindings.active)


def open_frozen_run(name: str, folder: str, weights: str | None = None) -> FrozenRun:
    """The latest checkpoint of the run in `folder`, as a frozen model beside another."""
    return _open_run(lambda: (folder, "latest"), name, None, weights)


def load_objective(
    objective: Objective | None,
    model_dir: str | None,
    weights: str | None = None,
    init_from: str | None = None,
    lora: LoRA | None = None,
) -> LoadedObjective:
    """Pairs an objective with functions that open its frozen models, such as a teacher, on demand.

    None stands for the model's own objective. `model_dir` is the run being trained, which may have
    recorded the frozen checkpoints to use. `weights` is a format to hold their matrices in.
    `init_from` and `lora` are the run's, and decide what its reference is.
    """
    if objective is None:
        return LoadedObjective()
    requests: dict[str, Callable[[], tuple[str, str]]] = {
        name: functools.partial(_requested, objective, name) for name in objective.frozen_models
    }
    needs_start = objective.uses_reference and REFERENCE not in requests
    is_base = needs_start and bool(lora and not lora.also_train)
    is_base = is_base and _may_merge_adapters(init_from, model_dir, weights)
    if needs_start and not is_base:
        requests[REFERENCE] = functools.partial(_starting_run, objective, init_from, model_dir)
    runs = {
        name: functools.cache(functools.partial(_open_run, request, name, model_dir, weights))
        for name, request in requests.items()
    }
    return LoadedObjective(objective, runs, is_base)
