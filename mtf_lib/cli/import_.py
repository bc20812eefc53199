"""`mtf import`."""

from argparse import Namespace
from pathlib import Path

from mtf_lib.exchange.hugging_face.folder import CONFIG
from mtf_lib.exchange.hugging_face.hub import download
from mtf_lib.exchange.hugging_face.reading import open_hugging_face
from mtf_lib.exchange.importing import ForeignModel, import_model, recipe_configuration
from mtf_lib.exchange.mesh_tensorflow.reading import (
    OPERATIVE_CONFIG,
    checkpoint_prefix,
    open_mesh_checkpoint,
)
from mtf_lib.jobs.training.ownership import check_unused
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


def _open_model(options: Namespace) -> ForeignModel:
    """Opens what `--from` names: a Hugging Face folder, a Mesh TensorFlow run, or a hub model."""
    name = options.origin
    path = files.absolute(name)
    if options.revision and (files.exists(path) or checkpoint_prefix(path)):
        raise UserError(f"{name} is not on the hub, so it takes no --revision.")
    if not files.is_remote(path) and Path(path, CONFIG).exists():
        return open_hugging_face(Path(path), name, options.vocab, options.extra_ids)
    prefix = checkpoint_prefix(path)
    if prefix:
        return open_mesh_checkpoint(prefix, options.vocab, options.extra_ids)
    if files.exists(path):
        raise UserError(
            f"{name} is neither a local Hugging Face folder, with a {CONFIG}, nor a Mesh "
            f"TensorFlow checkpoint, with an {OPERATIVE_CONFIG}."
        )
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"{name} does not exist.")
    folder = download(name, options.revision)
    return open_hugging_face(folder, name, options.vocab, options.extra_ids)


def run(options: Namespace) -> None:
    """Writes the model that `--from` names as a new run in `--model_dir`."""
    model_dir = files.absolute(options.model_dir)
    if files.is_same_file(options.origin, model_dir):
        raise UserError(f"{model_dir} is the model to import. Choose another --model_dir.")
    check_unused(model_dir)
    foreign = _open_model(options)
    config = recipe_configuration(
        foreign.recipe, options.gin_file, options.gin_param, options.module_import
    )
    parameters = import_model(foreign, config, model_dir)
    log.info("Imported %s parameters. The run is in %s", f"{parameters:,}", model_dir)
