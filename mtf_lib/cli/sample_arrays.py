"""`mtf sample`, for a model of arrays."""

from argparse import Namespace

from mtf_lib.cli.common import loaded_run
from mtf_lib.cli.results import results_file
from mtf_lib.cli.sample_images import check_no_image_flags
from mtf_lib.config.configuration import Configuration
from mtf_lib.data.arrays import npz_rows
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.system.errors import UserError


def predict(options: Namespace, config: Configuration, generation: Generation) -> None:
    """Writes what a model of arrays predicts for each example of `--input`, as a line of JSON."""
    check_no_image_flags(options)
    if generation != Generation() or options.prompt or options.interactive:
        raise UserError("A model of arrays takes no prompt, and no setting of decoding.")
    if options.input is None:
        name = type(config.any_model(config.vocabulary())).__name__
        raise UserError(f"{name} is a model of arrays, so give it --input FILE.npz.")
    with loaded_run(options, config) as loaded:
        predictor = loaded.predictor()
        rows = npz_rows([options.input], predictor.features)
        with results_file(options, loaded.runner) as write:
            for results in predictor(rows):
                for values in zip(*(x.tolist() for x in results.values()), strict=True):
                    write(as_json(dict(zip(results, values, strict=True))))
