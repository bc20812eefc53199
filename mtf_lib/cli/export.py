"""`mtf export`."""

from argparse import Namespace
from collections.abc import Sequence

from mtf_lib.checkpoint.merging import merged
from mtf_lib.checkpoint.reading import Checkpoint, candidates
from mtf_lib.config.configuration import Configuration
from mtf_lib.config.frozen import weights_flags
from mtf_lib.core.layout import Placement
from mtf_lib.core.narrow_form import FLOAT32
from mtf_lib.core.variable import as_weights
from mtf_lib.core.weight_settings import WeightSettings
from mtf_lib.decoding.beam_search import LENGTH_PENALTY
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.exchange.hugging_face.family import EXPORT_ADVICE
from mtf_lib.exchange.hugging_face.image_writing import ImageExport
from mtf_lib.exchange.hugging_face.peft_writing import export_peft
from mtf_lib.exchange.hugging_face.writing import export_hugging_face
from mtf_lib.exchange.saved_arrays import export_array_model
from mtf_lib.exchange.saved_model import export_saved_model
from mtf_lib.interfaces.model import BaseModel, TokenModel
from mtf_lib.jobs.restoring import fitting_source, view_for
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


def _check_flags(options: Namespace) -> None:
    """Refuses the flags that do not go with `--format`."""
    for name, default in _SAVED_MODEL_FLAGS.items():
        if options.format != "saved_model" and getattr(options, name) != default:
            raise UserError(f"--{name} is for --format saved_model.")
    if options.format == "peft" and options.weights not in (None, FLOAT32):
        raise UserError("--weights is for the base, which --format peft leaves out.")
    if options.format == "huggingface" and options.weights in ("int8", "int4"):
        raise UserError(
            f"transformers has no format for {options.weights}. Give --weights bfloat16, "
            "or --format saved_model."
        )


def _export_saved_model(
    options: Namespace, config: Configuration, model: BaseModel, checkpoint: Checkpoint
) -> None:
    """Writes a SavedModel, which for a model of text decodes as the flags say."""
    check_count("--batch_size", options.batch_size)
    output = files.absolute(options.output)
    vocabulary = config.vocabulary()
    if not isinstance(model, TokenModel):
        for name, default in _SAVED_MODEL_FLAGS.items():
            if name != "batch_size" and getattr(options, name) != default:
                raise UserError(f"--{name} is for a model of text.")
        export_array_model(model, vocabulary, checkpoint, output, options.batch_size)
        return
    model.as_token_model("be exported as a SavedModel")
    length = config.data.sequence_length if options.input_length is None else options.input_length
    check_count("--input_length", length)
    strategy = choose_strategy(beam_size=options.beam_size, length_penalty=options.length_penalty)
    generation = Generation(options.max_new_tokens, strategy)
    export_saved_model(
        model, vocabulary, checkpoint, output, generation, options.batch_size, length
    )


def _default_format(model: BaseModel, weights: Sequence[str]) -> str:
    """Hugging Face's, unless that cannot hold a model of images or arrays."""
    if not isinstance(model, TokenModel):
        try:
            ImageExport(model, weights)
        except UserError as error:
            log.info("%s This is a SavedModel.", str(error).removesuffix(f" {EXPORT_ADVICE}"))
            return "saved_model"
    return "huggingface"


def run(options: Namespace) -> None:
    """Writes a checkpoint in the format of another program."""
    model_dir = files.absolute(options.model_dir)
    output = files.absolute(options.output)
    checkpoint = candidates(model_dir, options.checkpoint)[0]
    if files.list_folder(output):
        raise UserError(f"{output} already holds files. Choose a new or empty --output.")
    flags = weights_flags(options.weights)
    config = Configuration(
        options.gin_file, options.gin_param, flags, options.module_import, model_dir
    )
    vocabulary = config.vocabulary()
    model = config.any_model(vocabulary)
    if model.example_format.medium == "questions":
        raise UserError(f"{type(model).__name__} cannot be exported, since it reads another run.")
    variables = model_variables(model, Placement())
    fitting_source(checkpoint, variables, vocabulary, view_for(model))
    names = [name for name, x in as_weights(variables).items() if not x.adapter]
    options.format = options.format or _default_format(model, names)
    _check_flags(options)
    family = config.run.family
    with_adapters_merged = merged(
        checkpoint, scale=config.run.lora.scale if config.run.lora else None
    )
    if options.format == "peft":
        of_text = (
            model
            if isinstance(model, TokenModel)
            else model.as_token_model("be exported as an adapter")
        )
        origin = config.run.imported_from, config.run.imported_revision
        export_peft(of_text, vocabulary, variables, checkpoint, output, family, origin)
    elif options.format == "huggingface":
        dtype = options.weights or FLOAT32
        if isinstance(model, TokenModel):
            export_hugging_face(
                model, vocabulary, names, with_adapters_merged, output, family, dtype
            )
        else:
            ImageExport(model, names).write(with_adapters_merged, output, dtype)
    else:
        # Rounding a merged weight again would change results, so a narrow one keeps its adapter.
        if config.run.weights == FLOAT32:
            model = model.with_weight_settings(WeightSettings())
            checkpoint = with_adapters_merged
        _export_saved_model(options, config, model, checkpoint)
    log.info("Exported step %d to %s", checkpoint.step, output)
