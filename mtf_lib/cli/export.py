"""`mtf export`."""

from argparse import Namespace

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.config.configuration import Configuration
from mtf_lib.core.layout import Placement
from mtf_lib.decoding.beam_search import LENGTH_PENALTY
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.exchange.hugging_face.writing import export_hugging_face
from mtf_lib.exchange.saved_model import export_saved_model
from mtf_lib.jobs.restoring import fitting_source
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.steps import model_variables
from mtf_lib.system import files
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_SAVED_MODEL_FLAGS = {
    "input_length": None,
    "batch_size": 1,
    "max_new_tokens": None,
    "beam_size": 1,
    "length_penalty": LENGTH_PENALTY,
}


def run(options: Namespace) -> None:
    """Writes a checkpoint in the format of another program."""
    for name, default in _SAVED_MODEL_FLAGS.items():
        if options.format == "huggingface" and getattr(options, name) != default:
            raise UserError(f"--{name} is for --format saved_model.")
    model_dir = files.absolute(options.model_dir)
    output = files.absolute(options.output)
    checkpoint = candidates(model_dir, options.checkpoint)[0]
    if files.list_folder(output):
        raise UserError(f"{output} already holds files. Choose a new or empty --output.")
    config = Configuration(
        options.gin_file, options.gin_param, None, options.module_import, model_dir
    )
    vocabulary = config.vocabulary()
    model = config.model(vocabulary)
    variables = model_variables(model, Placement())
    fitting_source(checkpoint, variables, vocabulary)
    if options.format == "huggingface":
        export_hugging_face(model, vocabulary, variables, checkpoint, output)
    else:
        length = (
            config.data.sequence_length if options.input_length is None else options.input_length
        )
        check_count("--input_length", length)
        check_count("--batch_size", options.batch_size)
        strategy = choose_strategy(
            beam_size=options.beam_size, length_penalty=options.length_penalty
        )
        generation = Generation(options.max_new_tokens, strategy)
        export_saved_model(
            model, vocabulary, checkpoint, output, generation, options.batch_size, length
        )
    log.info("Exported step %d to %s", checkpoint.step, output)
