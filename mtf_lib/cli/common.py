"""What every command that runs a model does first."""

import dataclasses
import functools
import hashlib
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.cli.flags.shared import OBJECTIVES
from mtf_lib.cluster.settings import Cluster
from mtf_lib.config import parsing
from mtf_lib.config.configuration import Configuration
from mtf_lib.config.frozen import weights_flags
from mtf_lib.core.layout import DeviceMesh, Placement
from mtf_lib.data.chat.sources import read_template
from mtf_lib.data.examples.base import Examples
from mtf_lib.data.readers.sources import absolute_pattern
from mtf_lib.data.rows import Rows
from mtf_lib.data.settings import Data
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.jobs.reading_rules import rules_for
from mtf_lib.jobs.restoring import agreed_candidates
from mtf_lib.jobs.training.config_file import read_config
from mtf_lib.runners.base import Runner
from mtf_lib.runners.choice import start_runner
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_LORA_DEFAULTS = "parts/lora.gin"
_SHIPPED_MODELS = ("models/", "presets/", "large/")


def _place_after(gin_files: Sequence[str], kinds: tuple[str, ...]) -> int:
    """The index after the last shipped file whose name starts with one of `kinds`, or else 0."""
    names = map(parsing.shipped_name, gin_files)
    return max((n for n, name in enumerate(names, 1) if name.startswith(kinds)), default=0)


def with_lora_defaults(options: Namespace, saved_run: str | None) -> Namespace:
    """A command's options, with what `--lora` stands for among its gin files and bindings.

    LoRA's optimizer and rate come after any shipped model, and before the user's own files. If the
    run in the folder `saved_run` has LoRA, it has them, and needs them only to follow such a model.
    """
    if options.lora is None:
        return options
    gin_files = list(options.gin_file)
    place = _place_after(gin_files, _SHIPPED_MODELS)
    has_lora = saved_run and "Run.lora = @" in (read_config(saved_run) or "")
    if place or not has_lora:
        gin_files.insert(place, _LORA_DEFAULTS)
    bindings = [*options.gin_param, "Run.lora = @LoRA()", f"LoRA.rank = {options.lora}"]
    return Namespace(**vars(options) | {"gin_file": gin_files, "gin_param": bindings})


def with_objective_defaults(options: Namespace, saved_run: str | None) -> Namespace:
    """A command's options, with the gin file that `--objective` stands for.

    It comes after any shipped model and LoRA's defaults, and before the user's own files. If the
    run in the folder `saved_run` has that objective, it needs the file only to follow those.
    """
    if options.objective is None:
        return options
    file = f"objectives/{options.objective}.gin"
    gin_files = list(options.gin_file)
    place = _place_after(gin_files, (*_SHIPPED_MODELS, _LORA_DEFAULTS))
    saved = (read_config(saved_run) or "") if saved_run else ""
    if place or f"Run.objective = @{OBJECTIVES[options.objective]}()" not in saved:
        gin_files.insert(place, file)
    return Namespace(**vars(options) | {"gin_file": gin_files})


def chat_flags(options: Namespace) -> dict[str, Any]:
    """The bindings for the flags that say how to render conversations, and what counts of them."""
    template = read_template(options.chat_template) if options.chat_template else None
    return {"Data.chat_template": template, "Data.chat_loss": getattr(options, "chat_loss", None)}


def shared_bindings(options: Namespace) -> dict[str, Any]:
    """The bindings for the flags that every command with a model has."""
    flags = {"Run.mesh": options.mesh, "Run.layout": options.layout, "Run.seed": options.seed}
    return flags | {"Data.vocab": options.vocab} | weights_flags(options.weights)


def results_key(options: Namespace, *settings: Any) -> str:
    """A short name for results that these `settings` and the command's changes to the run give."""
    changes = list(map(parsing.text_of, options.gin_file)), options.gin_param
    key = *settings, *changes, *filter(None, [options.weights])
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:8]


def configure(
    options: Namespace,
    flags: Mapping[str, Any],
    base: str | None,
    new_job: bool = False,
    start: tuple[Sequence[str], Sequence[str]] = ((), ()),
) -> Configuration:
    """A command's settings: those of the run `base`, its gin options, and the bindings `flags`.

    `base` is a model directory. With `new_job`, its data, objective and training length are
    dropped. `start` has gin files and bindings that come first, in the place of a `base`.
    """
    return Configuration(
        options.gin_file,
        options.gin_param,
        {**shared_bindings(options), **flags},
        options.module_import,
        base,
        new_job,
        start,
    )


def field_names(options: Namespace) -> list[str] | None:
    """The names that `--fields` lists. None if it is not given."""
    if options.fields is None:
        return None
    return [name.strip() for name in options.fields.split(",") if name.strip()]


def pair_flags(options: Namespace) -> dict[str, Any]:
    """The bindings for the flags that say how to read and cut data."""
    names = "encoding", "sheet", "quotes", "truncate"
    flags = {f"Data.{name}": getattr(options, name) for name in names}
    return flags | {"Data.fields": field_names(options)}


def data_for(options: Namespace, data: Data, patterns: Sequence[str] | None) -> Data:
    """The settings to read the files `patterns` with.

    A run's saved encoding, sheet and quotes describe its own files, and apply to no others.
    """
    run_patterns = map(absolute_pattern, data.listed("train") + data.listed("evaluation"))
    if not patterns or set(map(absolute_pattern, patterns)) <= set(run_patterns):
        return data
    text = " ".join([*options.gin_param, *map(parsing.text_of, options.gin_file)])
    names = [name for name in ("encoding", "sheet", "quotes") if f"Data.{name}" not in text]
    return dataclasses.replace(data, **{name: getattr(options, name) for name in names})


def evaluation_rows(
    options: Namespace, data: Data, vocabulary: Vocabulary, examples: Examples
) -> Rows:
    """The tokenized rows to evaluate on: those of `--data`, or else the run's own evaluation data.

    The latter is read as it was in training. `examples` is the model's example format.
    """
    if options.data:
        data = dataclasses.replace(data_for(options, data, options.data), evaluation=options.data)
        return data.evaluation_rows(vocabulary, examples)
    read = functools.partial(data.evaluation_rows, vocabulary, examples)
    return read(rules_for(files.absolute(options.model_dir), lambda rules: (None, read(rules))))


def trained_run(options: Namespace) -> str:
    """The whole path of `--model_dir`, once it is known to have the checkpoint asked for."""
    model_dir = files.absolute(options.model_dir)
    candidates(model_dir, options.checkpoint)
    return model_dir


def cluster_of(options: Namespace) -> Cluster:
    """The job's other hosts or its TPU, as the flags name them."""
    given = {
        field.name: getattr(options, field.name, None) for field in dataclasses.fields(Cluster)
    }
    return Cluster(**{name: value for name, value in given.items() if value is not None})


@contextmanager
def started_runner(
    options: Namespace,
    config: Configuration,
    place: Callable[[DeviceMesh], Placement] | None = None,
) -> Iterator[Runner]:
    """Starts the devices that the flags describe. `place` chooses a layout for their mesh."""
    cluster = cluster_of(options)
    with start_runner(options.runner, config.mesh, place or config.placement, cluster) as runner:
        placement = runner.placement
        log.info("Mesh %s (%s), layout %s", placement.mesh, runner.describe(), placement.layout)
        yield runner


@contextmanager
def loaded_run(
    options: Namespace, config: Configuration, data: Data | None = None
) -> Iterator[LoadedRun]:
    """The run of `--model_dir` on its devices. `data` takes the place of its own such settings."""
    model_dir = files.absolute(options.model_dir)
    vocabulary = config.vocabulary()
    model = config.any_model(vocabulary)
    with started_runner(options, config) as runner:
        find = functools.partial(agreed_candidates, runner, model_dir, options.checkpoint)
        yield LoadedRun(
            runner,
            model,
            vocabulary,
            data or config.data,
            microbatches=config.update.microbatches,
            seed=config.run.seed,
            objective=config.loaded_objective(model_dir),
            find_checkpoints=functools.cache(find),  # One command uses one checkpoint.
        )


def check_alone(options: Namespace, job: str) -> None:
    """Refuses several hosts for a `job` that uses no device, which each would only repeat."""
    if options.coordinator:
        raise UserError(f"{job} runs in one process, so it is not launched on several hosts.")
