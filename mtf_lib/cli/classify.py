"""`mtf classify`."""

import itertools
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

from mtf_lib.cli.common import configure, data_for, loaded_run, pair_flags, trained_run
from mtf_lib.cli.results import results_file
from mtf_lib.config.configuration import Configuration
from mtf_lib.data.examples.images import ImageExamples
from mtf_lib.data.images.sources import open_images
from mtf_lib.data.readers.formats import prompts_in
from mtf_lib.data.readers.sources import input_files
from mtf_lib.data.reading import Reading
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.sampling.arrays import LONE_PREDICTION
from mtf_lib.jobs.sampling.classes import probabilities
from mtf_lib.jobs.sampling.requests import AlignedRequest, Generation
from mtf_lib.system import text_files
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError

Record = dict[str, Any]


def _record(options: Namespace, subject: str, logits: np.ndarray, names: tuple[str, ...]) -> Record:
    """The likeliest classes of `subject`, an image's place or a text, as `--json` prints them."""
    likeliest = list(probabilities(logits, names).items())[: options.top_k]
    classes = [{"label": name, "probability": share} for name, share in likeliest]
    record = {"input": subject, "output": classes[0]["label"], "classes": classes}
    return record | ({"logits": logits.tolist()} if options.logits else {})


def _lines(options: Namespace, record: Record) -> list[str]:
    """A record as JSON, or as columns. A text's words have a line each, and an empty one after."""
    if options.json or options.logits:
        return [as_json(record)]
    if "words" in record:
        return [line for word in record["words"] for line in _lines(options, word)] + [""]
    columns = [f"{x['label']}\t{x['probability']:.4f}" for x in record["classes"]]
    return ["\t".join([record["input"].replace("\t", " ").replace("\n", " "), *columns])]


def _classify_images(options: Namespace, config: Configuration, examples: ImageExamples) -> None:
    """Writes the likeliest classes of each image of `--input`."""
    if not options.input:
        raise UserError("This model classifies images. Give them as --input.")
    unlabelled = examples.only(examples.arrays[:1])
    rows = unlabelled.rows_of(open_images(options.input, "validation"), "--input")
    with loaded_run(options, config) as loaded, results_file(options, loaded.runner) as write:
        batches = loaded.predictor(len(rows))(rows)
        results = itertools.chain.from_iterable(x[LONE_PREDICTION] for x in batches)
        for row, logits in enumerate(results):
            record = _record(options, rows.where(row), logits, examples.class_names)
            write(*_lines(options, record))


def _texts(options: Namespace, reading: Reading) -> Iterator[str]:
    """The texts of `--prompt`, or those in the files of `--input`, read as `reading` says."""
    for number, prompt in enumerate(options.prompt or [], 1):
        text_files.check_text("--prompt", prompt, number)
        yield prompt
    for pattern in options.input or []:
        for path in list(input_files(pattern)) or [pattern]:
            yield from prompts_in(path, reading)


def _classify_texts(options: Namespace, config: Configuration) -> None:
    """Writes the likeliest classes of each text, or of each of its words."""
    data = data_for(options, config.data, options.input)
    with loaded_run(options, config, data) as loaded, results_file(options, loaded.runner) as write:
        examples = loaded.model.example_format
        sampler = loaded.sampler(Generation(truncate=options.truncate))
        requests = sampler.decode(_texts(options, data.reading()), loaded.seed)
        for request in cast(Iterable[AlignedRequest], requests):
            parts = [_record(options, *x, examples.class_names) for x in request.class_logits()]
            if examples.traits()["label_each"] == "word":
                labels = " ".join(part["output"] for part in parts)
                parts = [{"input": request.text, "output": labels, "words": parts}]
            for line in _lines(options, *parts):
                write(line)


def run(options: Namespace) -> None:
    """Writes the likeliest classes of images or of texts, with their probabilities."""
    check_count("--top_k", options.top_k)
    if bool(options.input) == bool(options.prompt):
        raise UserError("Give either --input or --prompt.")
    model_dir = trained_run(options)
    config = configure(options, pair_flags(options), model_dir)
    model = config.any_model(config.vocabulary())
    examples = model.example_format
    if model.classifies_images:
        _classify_images(options, config, cast(ImageExamples, examples))
    elif examples.medium == "text" and examples.class_names:
        _classify_texts(options, config)
    else:
        raise UserError(
            f"This {type(model).__name__} does not classify images or texts. See mtf sample."
        )
