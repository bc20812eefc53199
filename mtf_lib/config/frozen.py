"""Opening the runs whose models an objective reads."""

import functools
import os
from typing import Any

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.compat.gin import PrivateBindings
from mtf_lib.interfaces.frozen import FrozenRun
from mtf_lib.interfaces.objective import Objective
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.training.config_file import CONFIG_FILE
from mtf_lib.system import files
from mtf_lib.system.errors import UserError


def run_and_checkpoint(objective: Objective, name: str) -> tuple[str, str]:
    """The model directory of one of an objective's frozen models, and which of its checkpoints."""
    given: Any = objective.frozen_models[name]
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    folder, which = given if is_pair else (given, "latest")
    if not (str(name).isidentifier() and isinstance(folder, str | os.PathLike)):
        raise UserError(
            f"{type(objective).__name__}.frozen_models is a dict such as "
            f"{{'reference': 'runs/base'}}, and cannot hold {name!r}: {given!r}."
        )
    return files.absolute(os.fspath(folder)), str(which)


def _open_run(name: str, folder: str, which: str) -> FrozenRun:
    """A run's model, built from its own saved settings, and the checkpoint `which` of it."""
    # Importing this gives gin our names, which a program that needs no gin is spared.
    from mtf_lib.config.configuration import Configuration

    checkpoint = candidates(folder, which)[0]
    if not files.exists(f"{folder}/{CONFIG_FILE}"):
        raise UserError(f"The {name} {folder} has no {CONFIG_FILE} to describe its model.")
    bindings = PrivateBindings()
    with bindings.active():
        config = Configuration(base=folder)
        vocabulary = config.vocabulary()
        model = config.any_model(vocabulary)
    return FrozenRun(name, model, vocabulary, checkpoint, bindings.active)


def load_objective(objective: Objective | None) -> LoadedObjective:
    """An objective with its frozen runs, each of which is opened when it is first needed."""
    if objective is None:
        return LoadedObjective()
    runs = {}
    for name in objective.frozen_models:
        open_run = functools.partial(_open_run, name, *run_and_checkpoint(objective, name))
        runs[name] = functools.cache(open_run)
    return LoadedObjective(objective, runs)
