"""`mtf import`."""

import posixpath
from argparse import Namespace
from pathlib import Path

from mtf_lib.exchange.hugging_face.folder import ADAPTER_CONFIG, CONFIG, read_json
from mtf_lib.exchange.hugging_face.hub import (
    ADAPTER_ADVICE,
    download,
    download_adapter,
    is_hub_name,
)
from mtf_lib.exchange.hugging_face.peft_reading import PeftAdapter, with_adapter
from mtf_lib.exchange.hugging_face.reading import open_hugging_face
from mtf_lib.exchange.importing import ForeignModel, import_model, recipe_configuration
from mtf_lib.exchange.mesh_tensorflow.reading import (
    OPERATIVE_CONFIG,
    open_mesh_checkpoint,
)
from mtf_lib.exchange.tensor2tensor.reading import HPARAMS, open_tensor2tensor
from mtf_lib.exchange.tensorflow_checkpoint import checkpoint_prefix
from mtf_lib.jobs.training.ownership import check_unused
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


def _open_adapter(name: str) -> PeftAdapter:
    """Opens what `--adapter` names: a folder of PEFT's, or an adapter on the hub."""
    path = files.absolute(name)
    if files.exists(path):
        return PeftAdapter(Path(path))
    if not is_hub_name(name):
        raise UserError(f"{name} does not exist.")
    return PeftAdapter(download_adapter(name))


def _open_hugging_face(
    options: Namespace, folder: Path, adapter: PeftAdapter | None
) -> ForeignModel:
    """Opens the Hugging Face model in `folder`, with an adapter added if there is one."""
    changes = adapter.base_changes(read_json(folder / CONFIG)) if adapter else {}
    model = open_hugging_face(folder, options.origin, options.vocab, options.extra_ids, changes)
    return with_adapter(model, adapter) if adapter else model


def _open_model(options: Namespace) -> ForeignModel:
    """Opens what `--from` names: a Hugging Face folder, a TensorFlow run, or a hub model."""
    name = options.origin
    path = files.absolute(name)
    if options.revision and (files.exists(path) or checkpoint_prefix(path)):
        raise UserError(f"{name} is not on the hub, so it takes no --revision.")
    prefix = checkpoint_prefix(path)
    is_tensor2tensor = prefix and files.exists(f"{posixpath.dirname(prefix)}/{HPARAMS}")
    if options.target_space_id is not None and not is_tensor2tensor:
        raise UserError(f"--target_space_id is for a Tensor2Tensor checkpoint, with an {HPARAMS}.")
    adapter = _open_adapter(options.adapter) if options.adapter else None
    if not files.is_remote(path) and Path(path, CONFIG).exists():
        return _open_hugging_face(options, Path(path), adapter)
    if prefix:
        if adapter:
            raise UserError("--adapter is for a Hugging Face model.")
        if is_tensor2tensor:
            return open_tensor2tensor(
                prefix, options.vocab, options.extra_ids, options.target_space_id
            )
        return open_mesh_checkpoint(prefix, options.vocab, options.extra_ids)
    if files.exists(f"{path}/{ADAPTER_CONFIG}"):
        raise UserError(f"{name} has no {CONFIG}. {ADAPTER_ADVICE}")
    if files.exists(path):
        raise UserError(
            f"{name} is neither a local Hugging Face folder, with a {CONFIG}, nor a Mesh "
            f"TensorFlow checkpoint, with an {OPERATIVE_CONFIG}, nor one of Tensor2Tensor's, "
            f"with an {HPARAMS}."
        )
    if not is_hub_name(name):
        raise UserError(f"{name} does not exist.")
    return _open_hugging_face(options, download(name, options.revision), adapter)


def run(options: Namespace) -> None:
    """Writes the model that `--from` names as a new run in `--model_dir`."""
    model_dir = files.absolute(options.model_dir)
    if any(files.is_same_file(x, model_dir) for x in (options.origin, options.adapter) if x):
        raise UserError(f"{model_dir} is the model to import. Choose another --model_dir.")
    check_unused(model_dir)
    foreign = _open_model(options)
    if options.revision:
        foreign.recipe.bindings["Run.imported_revision"] = options.revision
    config = recipe_configuration(
        foreign.recipe, options.gin_file, options.gin_param, options.module_import, options.weights
    )
    parameters = import_model(foreign, config, model_dir)
    log.info("Imported %s parameters. The run is in %s", f"{parameters:,}", model_dir)
