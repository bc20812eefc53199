"""`mtf inspect`."""

import math
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from tabulate import tabulate

from mtf_lib.checkpoint.reading import Checkpoint, candidates, checkpoints
from mtf_lib.cli.common import check_alone, configure, loaded_run, trained_run
from mtf_lib.cli.inspect_data import show_data
from mtf_lib.cli.results import check_page, write_file
from mtf_lib.config.describing import FROM_PYTHON
from mtf_lib.core.layout import Placement
from mtf_lib.core.patterns import matching
from mtf_lib.core.variable import Variable, as_weights
from mtf_lib.decoding.choice import Sampling
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.steps import model_variables
from mtf_lib.jobs.training.config_file import read_config
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, progress_bar
from mtf_lib.tools.attention_maps import MapReader, row_lengths, row_of_texts
from mtf_lib.tools.inside_page import as_page
from mtf_lib.tools.statistics import statistics

FORMAT_VERSION = 1


def _attention(options: Namespace, model_dir: str) -> None:
    """Writes the attention maps of `--prompt`, as an HTML page or as JSON.

    Without `--target`, a model that maps inputs to target texts first decodes one greedily.
    """
    for name in "prompt", "target":
        text_files.check_text(f"--{name}", getattr(options, name) or "", 1)
    config = configure(options, {}, model_dir)
    model = config.model(config.vocabulary())
    examples = model.example_format
    target = options.target
    with loaded_run(options, config) as loaded:
        runner = loaded.runner
        loaded.load(loaded.model_variables)
        if target is None and examples.targets_are_text and not examples.continues_prompt:
            (target,) = loaded.sampler(Generation(None, Sampling(0), "error"))([options.prompt], 0)
        row = row_of_texts(model, loaded.vocabulary, options.prompt, target or "")
        reader = MapReader(runner.placement, model, loaded.vocabulary, row_lengths(row))
        maps = reader.maps(row, runner.run(reader.step, reader.batch(row)))
        if not runner.hosts.is_leader:
            return
    if options.html:
        title = f"{options.prompt} → {target}" if target else options.prompt
        write_file(options.html, as_page(title, maps))
        log.info("The page is %s", options.html)
    if options.json:
        for attention_map in maps.attention:
            print(as_json(asdict(attention_map) | {"weights": attention_map.weights.tolist()}))


def _described_variables(options: Namespace, model_dir: str, config: str) -> dict[str, Variable]:
    """The variables of the model that a run's `config` describes. Empty if it cannot be made."""
    if not config:
        return {}
    try:
        settings = configure(options, {}, model_dir)
        model = settings.any_model(settings.vocabulary())
    except UserError as error:
        if FROM_PYTHON not in config:
            raise
        log.warning("The names of dimensions are left out. %s", error)
        return {}
    objective = settings.loaded_objective(model_dir)
    return as_weights(model_variables(model, Placement(), objective))


def _description(options: Namespace, checkpoint: Checkpoint) -> dict[str, Any]:
    """A checkpoint's settings, and statistics of each of its variables, for JSON."""
    shapes = checkpoint.shapes
    text = read_config(checkpoint.model_dir) or ""
    known = _described_variables(options, checkpoint.model_dir, text)
    state = set(checkpoint.roles.optimizer)
    weights = [name for name in known or shapes if name in shapes and name not in state]
    names = sorted(matching("--variables", options.variables, list(shapes))) or weights
    trained = [name for name in weights if not known or known[name].trainable]
    return {
        "format_version": FORMAT_VERSION,
        "step": checkpoint.step,
        "checkpoints": [x.step for x in checkpoints(checkpoint.model_dir)],
        "vocabulary": checkpoint.progress.vocabulary,
        "parameters": sum(math.prod(shapes[name]) for name in trained),
        "variables": [
            {"name": name, "shape": list(shapes[name])}
            | {"dimensions": known[name].shape.dimension_names if name in known else None}
            | statistics(checkpoint, name, shapes[name])
            for name in progress_bar("Reading", iterable=names, unit=" variables", leave=False)
        ],
        "config": text,
    }


def _as_text(description: dict[str, Any]) -> str:
    """A checkpoint's description for a terminal: its settings, and a table of its variables."""

    def shape(variable: dict[str, Any]) -> str:
        """A variable's sizes, each after its dimension's name if that is known."""
        if not variable["dimensions"]:
            return ", ".join(map(str, variable["shape"]))
        named_sizes = zip(variable["dimensions"], variable["shape"], strict=False)
        return ", ".join(f"{name.lstrip('_')}={size}" for name, size in named_sizes)

    figures = "size", "mean", "stddev", "min", "max", "zeros"
    rows = [[x["name"], shape(x), *(x[name] for name in figures)] for x in description["variables"]]
    table = tabulate(rows, ["variable", "shape", *figures], floatfmt=".3g", intfmt=",")
    saved_steps = ", ".join(map(str, description["checkpoints"]))
    return (
        f"{description['config']}\n{table}\n\n{description['parameters']:,} parameters at step "
        f"{description['step']}. The run has the steps {saved_steps}."
    ).lstrip()


def run(options: Namespace) -> None:
    """Shows a run's settings and weights, its attention for a prompt, or examples of data."""
    if options.data is not None:
        if options.prompt is not None or options.html or options.variables:
            raise UserError("--data shows examples, so leave --prompt, --html and --variables out.")
        check_alone(options, "`mtf inspect --data`")
        return show_data(options)
    if options.model_dir is None:
        raise UserError("Give the --model_dir to look into, or the --data.")
    reading = "fields", "encoding", "sheet", "quotes", "truncate"
    for name in "examples", "objective", "chat_template", "chat_loss", *reading:
        if getattr(options, name) is not None:
            raise UserError(f"--{name} is for --data.")
    check_page(options.html)
    if options.prompt is None and (options.html or options.target is not None):
        raise UserError("Attention maps need an input. Give it as --prompt.")
    if options.prompt is not None and not (options.html or options.json):
        raise UserError("For the attention maps of --prompt, give --html FILE or --json.")
    model_dir = trained_run(options)
    if options.prompt is not None:
        _attention(options, model_dir)
    else:
        check_alone(options, "`mtf inspect` without --prompt")
        description = _description(options, candidates(model_dir, options.checkpoint)[0])
        print(as_json(description) if options.json else _as_text(description))
