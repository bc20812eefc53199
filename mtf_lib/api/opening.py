"""Opening a saved run from Python."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.cluster.settings import Cluster
from mtf_lib.config.configuration import Configuration
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.runners.choice import start_runner
from mtf_lib.system import files
from mtf_lib.system.checks import as_list


@contextmanager
def opened_run(
    model_dir: str | os.PathLike[str],
    checkpoint: str | int,
    gin_params: str | Sequence[str],
    flags: Mapping[str, Any],
    runner: str | None,
    batch_size: int | None,
) -> Iterator[LoadedRun]:
    """A run's model on its devices. Entering this replaces gin's bindings with the run's.

    `gin_params` and `flags` go over its settings. With no `batch_size`, it keeps its own.
    """
    folder = files.absolute(os.fspath(model_dir))
    choices = candidates(folder, str(checkpoint))
    config = Configuration((), as_list("gin_params", gin_params), flags, base=folder)
    vocabulary = config.vocabulary()
    model = config.any_model(vocabulary)
    data = config.data.in_microbatches(config.update.microbatches)
    data = replace(data, batch_size=batch_size or data.batch_size)
    with start_runner(runner, config.mesh, config.placement, Cluster()) as devices:
        seed = config.run.seed
        yield LoadedRun(
            devices, model, vocabulary, data, seed=seed, find_checkpoints=lambda: choices
        )
