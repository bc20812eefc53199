"""`mtf inspect --data`."""

from argparse import Namespace
from dataclasses import replace
from typing import cast

from mtf_lib.cli.common import (
    chat_flags,
    configure,
    data_for,
    pair_flags,
    trained_run,
    with_objective_defaults,
)
from mtf_lib.data.examples.text import TextExamples
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.system.checks import check_count
from mtf_lib.system.progress import log
from mtf_lib.tools.data_preview import LOSS_CLOSES, LOSS_OPENS, as_record, as_text

_DEFAULT_EXAMPLES = 5
MAX_EXAMPLES = 10_000


def show_data(options: Namespace) -> None:
    """Prints the first examples of some data, as the model would be given them."""
    count = _DEFAULT_EXAMPLES if options.examples is None else options.examples
    check_count("--examples", count, most=MAX_EXAMPLES)
    model_dir = trained_run(options) if options.model_dir else None
    # Without a run, a vocabulary may have to be trained on this data.
    flags = pair_flags(options) | ({} if model_dir else {"Data.train": options.data or None})
    config = configure(
        with_objective_defaults(options, model_dir), flags | chat_flags(options), model_dir
    )
    vocabulary = config.vocabulary()
    example_format = cast(
        TextExamples, config.loaded_objective(None).examples(config.model(vocabulary))
    )
    data = data_for(options, config.data, options.data)
    if options.data:
        data = replace(data, train=options.data, tasks=())

    examples = list(data.first_examples(vocabulary, example_format, count))
    if not options.json:
        log.info("The loss counts what stands between %s and %s", LOSS_OPENS, LOSS_CLOSES)
    if example_format.preview_note:
        log.info(example_format.preview_note)
    for number, (task, example) in enumerate(examples, 1):
        record = as_record(example, example_format, vocabulary) | ({"task": task} if task else {})
        title = f"Example {number}" + (f", of {task}" if task else "")
        print(as_json(record) if options.json else f"{title}\n{as_text(record)}\n")
