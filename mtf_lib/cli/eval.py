"""`mtf eval`."""

from argparse import Namespace

from mtf_lib.cli.common import configure, start_runner, trained_run
from mtf_lib.jobs.evaluation import Evaluator
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.restoring import agreed_candidates, restore_first


def run(options: Namespace) -> None:
    model_dir = trained_run(options)
    config = configure(options, {"Data.evaluation": options.data}, model_dir)
    runner = start_runner(options, config)
    vocabulary = config.vocabulary()
    rows = config.data.evaluation_rows(vocabulary)
    evaluator = Evaluator(runner, config.model(vocabulary), rows, config.data.batch_size)
    choices = agreed_candidates(runner, model_dir, options.checkpoint)
    checkpoint = restore_first(runner, choices, evaluator.step.variables, vocabulary)
    result = evaluator()
    if runner.hosts.leads:
        print(as_json(result | {"step": checkpoint.step}), flush=True)
