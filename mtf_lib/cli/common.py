"""What every command that runs a model does first."""

import dataclasses
import gzip
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.cluster.settings import Cluster
from mtf_lib.config.configuration import Configuration
from mtf_lib.core.layout import DeviceMesh, Placement
from mtf_lib.runners.base import Runner
from mtf_lib.runners.choice import started
from mtf_lib.system import files
from mtf_lib.system.checks import as_list
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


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


def field_names(options: Namespace) -> list[str] | None:
    if options.fields is None:
        return None
    return [name.strip() for name in options.fields.split(",") if name.strip()]


def pair_flags(options: Namespace) -> dict[str, Any]:
    return {"Data.fields": field_names(options), "Data.truncate": options.truncate}


def trained_run(options: Namespace) -> str:
    model_dir = files.absolute(options.model_dir)
    candidates(model_dir, options.checkpoint)
    return model_dir


@contextmanager
def started_runner(
    options: Namespace,
    config: Configuration,
    place: Callable[[DeviceMesh], Placement] | None = None,
) -> Iterator[Runner]:
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Cluster)}
    cluster = Cluster(**{name: value for name, value in given.items() if value is not None})
    with started(options.runner, config.mesh, place or config.placement, cluster) as runner:
        placement = runner.placement
        log.info("Mesh %s (%s), layout %s", placement.mesh, runner.describe(), placement.layout)
        yield runner


def check_alone(options: Namespace, job: str) -> None:
    """For work that uses no device, which every host would repeat."""
    if options.coordinator:
        raise UserError(f"{job} runs in one process, so it is not launched on several hosts.")


@contextmanager
def _writing(path: str) -> Iterator[Callable[[str], Any]]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(files.gfile.GFile(files.absolute(path), "wb"))
            file.write(b"")  # Opens it, so that a bad path is reported before the work.
            if path.lower().endswith(".gz"):
                file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file, mtime=0))
            yield lambda text: file.write(text.encode())
    except files.STORAGE_ERRORS as error:
        raise UserError(f"Cannot write {path}: {files.reason(error)}.") from error


def write_file(path: str, content: str) -> None:
    with _writing(path) as write:
        write(content)


@contextmanager
def results_file(options: Namespace, runner: Runner) -> Iterator[Callable[[str], None]]:
    """Writes lines to `--output` or to standard output, on the leading host."""
    if not runner.hosts.leads:
        yield lambda _: None
    elif options.output is None:
        yield lambda line: print(line, flush=True)
    elif files.absolute(options.output) in map(files.absolute, as_list("--input", options.input)):
        raise UserError(f"--output would overwrite {options.output}.")
    else:
        with _writing(options.output) as write:
            yield lambda line: write(line + "\n")
