"""`mtf classify`."""

import itertools
from argparse import Namespace
from typing import cast

import numpy as np

from mtf_lib.cli.common import configure, loaded_run, trained_run
from mtf_lib.cli.results import results_file
from mtf_lib.data.examples.images import ImageExamples
from mtf_lib.data.images.sources import open_images
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.sampling.arrays import LONE_PREDICTION
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError


def _line(options: Namespace, where: str, logits: np.ndarray, names: tuple[str, ...]) -> str:
    """The line of output for the image at `where`: its likeliest classes, as text or JSON."""
    weights = np.exp(logits.astype(np.float64) - logits.max())
    best = np.argsort(-logits, kind="stable")[: options.top_k]
    likeliest = [(names[n], float(weights[n] / weights.sum())) for n in best]
    if not (options.json or options.logits):
        return "\t".join([where, *(f"{name}\t{share:.4f}" for name, share in likeliest)])
    classes = [{"label": name, "probability": share} for name, share in likeliest]
    best_name, _ = likeliest[0]
    record = {"input": where, "output": best_name, "classes": classes}
    return as_json(record | ({"logits": logits.tolist()} if options.logits else {}))


def run(options: Namespace) -> None:
    """Writes the likeliest classes of each image of `--input`."""
    check_count("--top_k", options.top_k)
    model_dir = trained_run(options)
    config = configure(options, {}, model_dir)
    model = config.any_model(config.vocabulary())
    if not model.classifies_images:
        raise UserError(f"This {type(model).__name__} does not classify images. See mtf sample.")
    examples = cast(ImageExamples, model.example_format)
    unlabelled = examples.only(examples.arrays[:1])
    rows = unlabelled.rows_of(open_images(options.input, "validation"), "--input")
    with loaded_run(options, config) as loaded, results_file(options, loaded.runner) as write:
        batches = loaded.predictor(len(rows))(rows)
        results = itertools.chain.from_iterable(x[LONE_PREDICTION] for x in batches)
        for row, logits in enumerate(results):
            write(_line(options, rows.where(row), logits, examples.class_names))
