"""`mtf eval`."""

import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.cli.common import (
    chat_flags,
    configure,
    evaluation_rows,
    loaded_run,
    pair_flags,
    results_key,
    trained_run,
)
from mtf_lib.cluster.hosts import Hosts
from mtf_lib.config.configuration import Configuration
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.jobs.evaluation.harness_tasks import HarnessTasks
from mtf_lib.jobs.evaluation.watching import new_checkpoints, wait_for_a_checkpoint
from mtf_lib.jobs.metrics_log import MetricsLog, as_json
from mtf_lib.jobs.restoring import agreed_candidates
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.system import files
from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.system.stored import DamagedError

Evaluate = Callable[[Sequence[Checkpoint]], dict[str, Any]]


def _watch(model_dir: str, name: str, timeout: float, hosts: Hosts, evaluate: Evaluate) -> None:
    """Evaluates each new checkpoint of a run as it appears, until none comes for `timeout` seconds.

    It also stops when the run ends. `evaluate([checkpoint])` gives the metrics, which go in the
    subfolder `name`, since the trainer writes to `model_dir` itself.
    """
    folder = f"{model_dir}/{name}"
    files.make_folder(folder)
    with closing(MetricsLog(folder, math.inf)) as results:
        for checkpoint in new_checkpoints(model_dir, results.last_step, timeout, hosts):
            try:
                result = evaluate([checkpoint])
            except DamagedError as error:
                cause = error if checkpoint.complete else "The trainer has deleted it."
                log.warning("Passed over step %d. %s", checkpoint.step, cause)
                continue
            if hosts.is_leader:
                results.add(
                    {"step": result.pop("step")} | {f"eval_{k}": x for k, x in result.items()}
                )
                results.flush()


def _run_tasks(options: Namespace, config: Configuration) -> None:
    """Prints a line of metrics for each task of lm-evaluation-harness."""
    if options.data or options.watch or options.stride:
        raise UserError("--tasks bring their own data, and take no --data, --watch or --stride.")
    if options.max_new_tokens is not None or options.beam_size > 1 or options.no_decode:
        raise UserError("--tasks say how they are decoded, and take no flag for that.")
    names = [name for listed in options.tasks for name in listed.split(",") if name]
    tasks = HarnessTasks(names, options.include_path, options.num_fewshot, options.limit)
    with loaded_run(options, config) as loaded:
        for result in tasks.results(loaded, options.chat):
            if loaded.runner.hosts.is_leader:
                print(as_json(result | {"step": loaded.step}), flush=True)


def run(options: Namespace) -> None:
    """Prints a line of metrics for one checkpoint, or with `--watch` for each."""
    strategy = choose_strategy(beam_size=options.beam_size, length_penalty=options.length_penalty)
    generation = None if options.no_decode else Generation(options.max_new_tokens, strategy)
    if options.watch:
        check_number("--watch_timeout", options.watch_timeout)
        if options.checkpoint != "latest":
            raise UserError("--watch evaluates every checkpoint, so it takes no --checkpoint.")
        wait_for_a_checkpoint(files.absolute(options.model_dir), options.watch_timeout)
    model_dir = trained_run(options)
    flags = pair_flags(options) | chat_flags(options) | {"Data.eval_stride": options.stride}
    config = configure(options, flags, model_dir)
    if options.tasks:
        _run_tasks(options, config)
        return
    if options.chat or options.include_path or (options.limit, options.num_fewshot) != (None, None):
        raise UserError("--chat, --include_path, --limit and --num_fewshot are for --tasks.")
    with loaded_run(options, config) as loaded:
        runner = loaded.runner
        rows = evaluation_rows(options, config.data, loaded.vocabulary, loaded.examples)
        evaluator = loaded.evaluator(rows, generation)

        def evaluate(choices: Sequence[Checkpoint]) -> dict[str, Any]:
            """Evaluates the first intact one of `choices`. Prints and returns its metrics."""
            checkpoint = loaded.restore(evaluator.variables, choices)
            result = evaluator() | {"step": checkpoint.step}
            if runner.hosts.is_leader:
                print(as_json(result), flush=True)
            return result

        if options.watch:
            name = f"eval-{rows.digest}"
            has_changes = options.gin_file or options.gin_param or options.weights
            if has_changes or generation != Generation():
                name += f"-{results_key(options, generation)}"
            _watch(model_dir, name, options.watch_timeout, runner.hosts, evaluate)
        else:
            evaluate(agreed_candidates(runner, model_dir, options.checkpoint))
