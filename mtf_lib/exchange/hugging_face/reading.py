"""Reading a Hugging Face model."""

import fnmatch
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.exchange.hugging_face.defaults import config_settings
from mtf_lib.exchange.hugging_face.families import FAMILIES, IMAGE_FAMILIES
from mtf_lib.exchange.hugging_face.family import Family
from mtf_lib.exchange.hugging_face.folder import CONFIG, SafetensorsReader, read_json
from mtf_lib.exchange.hugging_face.image_family import ImageFamily
from mtf_lib.exchange.hugging_face.special_ids import ID_SETTINGS
from mtf_lib.exchange.hugging_face.tensor_names import stored_names
from mtf_lib.exchange.hugging_face.vocabulary_choice import choose_vocabulary
from mtf_lib.exchange.importing import ForeignModel
from mtf_lib.exchange.settings import ForeignSettings, Recipe
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

# Settings that tell how the file was made, or that are read with the tokenizer.
_BOOKKEEPING = (
    "architectures",
    "_name_or_path",
    "transformers_version",
    "transformers.js_config",
    "dtype",
    "torch_dtype",
    "use_cache",
    "gradient_checkpointing",
    "initializer_factor",
    "initializer_range",
    "_num_labels",
    "id2label",
    "label2id",
    "tokenizer_class",
    "vocab_size",
    *ID_SETTINGS,
)


def _image_family(config: ForeignSettings) -> ImageFamily | None:
    return IMAGE_FAMILIES.get(str(config.get("model_type")))


def _family(config: ForeignSettings) -> Family:
    """The translator for the Hugging Face architecture that a config's model_type names."""
    model_type = config.get("model_type")
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    known = ", ".join(name for family in FAMILIES for name in family.model_types)
    known += "".join(f", {name}" for name in IMAGE_FAMILIES)
    raise UserError(
        f"{config.path} is of the model_type '{model_type}'. These can be imported: {known}."
    )


def check_config(folder: Path, changes: Mapping[str, Any] | None = None) -> ForeignSettings:
    """Reads a Hugging Face folder's `config.json`, and refuses settings that cannot be imported.

    `changes` take the place of the file's values.
    """
    values = read_json(folder / CONFIG) | dict(changes or {})
    config = config_settings(str(folder / CONFIG), values)
    refused = ["quantization_config", "auto_map", "transformers_weights"]
    config.ignore(_BOOKKEEPING)
    if of_images := _image_family(config):
        of_images.bindings(config)
    else:
        family = _family(config)
        config.ignore(family.idle_settings)
        family.recipe(config, tensors=())
        refused = [name for name in refused if name not in family.idle_settings]
    for name in refused:
        config.expect(name, None)
    config.expect("is_causal", True)
    config.check()
    return config


def describe(folder: Path) -> tuple[Recipe, int]:
    """The gin settings of a folder's model, and its number of ids, from `config.json` alone."""
    if read_json(folder / CONFIG).get("quantization_config"):
        log.warning(
            "The model's quantization_config is not counted, and an import would refuse it."
        )
    config = check_config(folder, {"quantization_config": None})
    if of_images := _image_family(config):
        return Recipe(of_images.gin_file, of_images.bindings(config)), ByteVocabulary.size
    return _family(config).recipe(config, tensors=()), config.count("vocab_size")


def open_hugging_face(
    folder: Path,
    name: str,
    vocab: str | None,
    extra_ids: int | None,
    changes: Mapping[str, Any] | None = None,
) -> ForeignModel:
    """Opens the Hugging Face model in `folder` for importing. Messages call it `name`.

    `vocab` and `extra_ids` are the user's flags: a vocabulary to use, and its number of T5-style
    sentinel tokens. The result has the model's gin settings, its vocabulary, and a reader of its
    tensors. `changes` take the place of values in its `config.json`.
    """
    config = check_config(folder, changes)
    if config.unread:
        log.warning(
            "These settings of %s are not carried over: %s.", CONFIG, ", ".join(config.unread)
        )
    if of_images := _image_family(config):
        if vocab or extra_ids is not None:
            raise UserError(f"{name} reads images, so it takes no --vocab or --extra_ids.")
        return of_images.open(folder, name, config)
    family = _family(config)
    family.warn(config)
    family.check_folder(folder, config)
    tensors = SafetensorsReader(folder)
    stored = stored_names(family, config, tensors.shapes)
    recipe = family.recipe(config, stored)
    vocabulary = choose_vocabulary(
        folder, name, config, family.has_encoder, vocab, extra_ids, family.encodes_text
    )
    recipe.bindings |= family.vocabulary_bindings(config, vocabulary)
    recipe.bindings |= {"Run.family": config.get("model_type"), "Run.imported_from": name}
    idle_tensors: set[str] = set()
    for pattern in family.idle_patterns(config):
        idle_tensors.update(fnmatch.filter(stored, pattern))
    return ForeignModel(
        name=name,
        recipe=recipe,
        vocabulary=vocabulary,
        links=family.links,
        shapes={tensor: tensors.shapes[stored_name] for tensor, stored_name in stored.items()},
        read=lambda tensor: tensors.read(stored[tensor]),
        idle=idle_tensors,
        tied=dict.fromkeys(family.tied_tensors, family.embedding),
    )
