"""`mtf sweep`."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mtf_lib.cli import train
from mtf_lib.cli.common import check_alone, shared_bindings
from mtf_lib.cluster.lease import Lease
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.system import files
from mtf_lib.system.allocator import release_garbage
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.tools.sweep.page import sweep_page
from mtf_lib.tools.sweep.search import MAX_TRIALS, Goal, Search
from mtf_lib.tools.sweep.space import as_bindings
from mtf_lib.tools.sweep.trials import SweepFolder, Trial

# The flags that decide what a trial's result means.
_SHARED_FLAGS = (
    *("vary", "metric", "maximize", "seed", "gin_file", "gin_param", "data", "eval_data"),
    *("holdout", "vocab", "steps", "eval_every", "init_from", "teacher", "objective", "lora"),
    *("environment", "freeze", "weights", "reward", "max_new_tokens", "patience", "eval_decode"),
    *("fields", "encoding", "sheet", "quotes", "truncate", "chat_template", "chat_loss"),
)


def _check_free(options: Namespace, varied: Iterable[str]) -> None:
    """Refuses to vary a setting that a flag binds, since the flag would win in every trial."""
    bound = shared_bindings(options) | train.flag_bindings(options) | {"LoRA.rank": options.lora}
    for name in varied:
        if bound.get(name) is not None:
            raise UserError(f"--vary names {name}, which a flag sets too. Leave that flag out.")


def run(options: Namespace) -> None:
    """Trains a run for each trial, and prints the best one as JSON."""
    check_alone(options, "mtf sweep")
    check_count("--trials", options.trials, most=MAX_TRIALS)
    folder = SweepFolder(files.absolute(options.model_dir))
    goal = Goal(options.metric, options.maximize)
    search = Search(folder, options.vary, goal, options.seed or 0)
    _check_free(options, search.names)

    def train_trial(
        model_dir: str, bindings: Sequence[str], should_stop: Callable[[Mapping[str, Any]], bool]
    ) -> None:
        own = {"model_dir": model_dir, "gin_param": [*options.gin_param, *bindings]}
        release_garbage()
        train.run(Namespace(**vars(options) | own), [lambda line, _: should_stop(line)])

    def report(trials: Sequence[Trial]) -> None:
        files.write_atomically(f"{folder.path}/results.html", sweep_page(trials, goal))
        for best in goal.ranked(trials)[:1]:
            lines = [f"# The bindings of trial {best.number}.", *as_bindings(best.values), ""]
            files.write_atomically(f"{folder.path}/best.gin", "\n".join(lines))

    folder.check_is_ours()
    with Lease(folder.path):
        folder.begin({name: getattr(options, name) for name in _SHARED_FLAGS})
        search.run(options.trials, train_trial, report)
    best, *_ = goal.ranked(folder.trials())
    found = {goal.metric: goal.of(best), "run": folder.run_of(best.number)}
    print(as_json({**found, "bindings": as_bindings(best.values)}), flush=True)
    log.info("All the results are in %s/results.html", folder.path)
