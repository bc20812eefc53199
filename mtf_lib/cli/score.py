"""`mtf score`."""

from argparse import Namespace

from mtf_lib.cli.common import configure, pair_flags, results_file, started_runner, trained_run
from mtf_lib.data.readers.sources import open_source
from mtf_lib.jobs.evaluation.scoring import Scorer
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.restoring import agreed_candidates, restore_first


def run(options: Namespace) -> None:
    model_dir = trained_run(options)
    config = configure(options, pair_flags(options), model_dir)
    data, vocabulary = config.data, config.vocabulary()
    # The fields that a preprocessor was given need not be a pair.
    fields = data.listed("fields") if options.fields or not data.preprocessor else []
    source = open_source([options.input], "validation", fields)
    with started_runner(options, config) as runner:
        scorer = Scorer(
            runner, config.model(vocabulary), vocabulary, source, data.batch_size, data.truncate
        )
        choices = agreed_candidates(runner, model_dir, options.checkpoint)
        restore_first(runner, choices, scorer.step.variables, vocabulary)
        with results_file(options, runner) as write:
            for result in scorer:
                write(as_json(result))
