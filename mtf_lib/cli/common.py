"""What every command that runs a model does first."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.config.configuration import Configuration
from mtf_lib.core import files
from mtf_lib.core.progress import log
from mtf_lib.runners.base import Runner
from mtf_lib.runners.xla.runner import start


def configure(
    options: Namespace, flags: Mapping[str, Any], base: str | None, new_job: bool = False
) -> Configuration:
    shared = {"Run.mesh": options.mesh, "Run.layout": options.layout, "Run.seed": options.seed}
    shared["Data.vocab"] = options.vocab
    return Configuration(
        options.gin_file,
        options.gin_param,
        {**shared, **flags},
        options.module_import,
        base,
        new_job,
    )


def trained_run(options: Namespace) -> str:
    model_dir = files.absolute(options.model_dir)
    candidates(model_dir, options.checkpoint)
    return model_dir


def start_runner(options: Namespace, config: Configuration) -> Runner:
    runner = start(config.mesh, config.placement)
    placement = runner.placement
    log.info("Mesh %s (%s), layout %s", placement.mesh, runner.describe(), placement.layout)
    return runner
