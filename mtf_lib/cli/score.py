"""`mtf score`."""

from argparse import Namespace
from dataclasses import replace

from mtf_lib.cli.common import configure, data_for, loaded_run, pair_flags, trained_run
from mtf_lib.cli.results import results_file
from mtf_lib.data.readers.sources import open_source
from mtf_lib.data.reading import IdMeanings
from mtf_lib.jobs.metrics_log import as_json


def run(options: Namespace) -> None:
    """Writes the log-probability of each pair's target, as a line of JSON."""
    model_dir = trained_run(options)
    config = configure(options, pair_flags(options), model_dir)
    vocabulary = config.vocabulary()
    ids = IdMeanings(vocabulary, config.model(vocabulary).example_format.class_names)
    data = data_for(options, config.data, [options.input])
    if data.preprocessor and not options.fields:  # The fields that it was given need not be a pair.
        data = replace(data, fields=())
    source = open_source([options.input], "validation", replace(data.reading(), ids=ids))

    with loaded_run(options, config, data) as loaded:
        scorer = loaded.scorer(source)
        with results_file(options, loaded.runner) as write:
            for result in scorer:
                write(as_json(result))
