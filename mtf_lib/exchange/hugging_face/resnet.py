"""ResNet, as Hugging Face has it."""

import fnmatch
from pathlib import Path

from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.exchange.hugging_face.class_names import class_names
from mtf_lib.exchange.hugging_face.folder import SafetensorsReader, read_json
from mtf_lib.exchange.importing import ForeignModel
from mtf_lib.exchange.links import VECTOR, Link, Links
from mtf_lib.exchange.settings import ForeignSettings, Recipe
from mtf_lib.models.images.resnet import EXPANSION, ResNet
from mtf_lib.system.errors import UserError

MODEL_TYPE = "resnet"
GIN_FILE = "models/resnet50.gin"
_PREPROCESSOR = "preprocessor_config.json"
_BICUBIC = 3
# From this size on, their processor stretches an image and does not crop it.
_LEAST_STRETCHED = 384
# What their processor takes for a setting that its file leaves out.
PROCESSOR_DEFAULTS = {
    "size": 384,
    "crop_pct": 0.875,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_IMAGENET = {
    "size": 224,
    "crop_pct": 0.875,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
}
# Our name for each variable of a batch norm, and theirs.
_NORM_VARIABLES = {
    "scale": "weight",
    "bias": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def _convolution_links(ours: str, theirs: str) -> Links:
    """Maps a convolution's kernel and batch norm to the Hugging Face tensors that hold them.

    `ours` and `theirs` are the layer's names here and in Hugging Face's checkpoint.
    """
    links = {
        f"{ours}/{name}": Link(f"{theirs}.normalization.{their_name}", VECTOR)
        for name, their_name in _NORM_VARIABLES.items()
    }
    # Ours is [height, width, inputs, outputs], and theirs [outputs, inputs, height, width].
    links[f"{ours}/kernel"] = Link(f"{theirs}.convolution.weight", axes=(3, 2, 0, 1))
    return links


def _model_links(model: ResNet) -> Links:
    """Maps each variable that a ResNet of this depth may have to its Hugging Face tensor."""
    links = _convolution_links("stem", "resnet.embedder.embedder")
    for stage, num_blocks in enumerate(model.stage_blocks):
        for block in range(num_blocks):
            ours = f"stage_{stage}/block_{block}"
            theirs = f"resnet.encoder.stages.{stage}.layers.{block}"
            links |= _convolution_links(f"{ours}/shortcut", f"{theirs}.shortcut")
            for number in range(3):
                links |= _convolution_links(f"{ours}/layer_{number}", f"{theirs}.layer.{number}")
    links["labels"] = Link("classifier.1.weight", transposed=True)
    return links | {"labels_bias": Link("classifier.1.bias", VECTOR)}


def _preprocessing_bindings(folder: Path) -> dict[str, object]:
    """Gin bindings for resizing and normalizing images, from a Hugging Face model's folder.

    They follow its `preprocessor_config.json`, or without that ImageNet's usual values.
    """
    path = folder / _PREPROCESSOR
    config = ForeignSettings(
        str(path), read_json(path), PROCESSOR_DEFAULTS if path.exists() else _IMAGENET
    )
    for name in "do_normalize", "do_resize", "do_rescale":
        config.expect(name, True)
    config.expect("resample", _BICUBIC)
    config.expect("rescale_factor", 1 / 255)
    size = config.get("size")
    size = size.get("shortest_edge") if isinstance(size, dict) else size
    if not isinstance(size, int) or size >= _LEAST_STRETCHED:
        config.refuse("size")
    config.check()
    return {
        "image_size": size,
        "ResNet.crop_share": config.get("crop_pct"),
        "ResNet.pixel_mean": config.get("image_mean"),
        "ResNet.pixel_stddev": config.get("image_std"),
    }


def bindings(config: ForeignSettings) -> dict[str, object]:
    """Gin bindings for the architecture and the classes in a Hugging Face ResNet's config."""
    config.expect("hidden_act", "relu")
    config.expect("downsample_in_first_stage", False)
    config.expect("downsample_in_bottleneck", False)
    config.ignore(["out_features", "out_indices", "stage_names", "problem_type"])
    bottleneck = config.choice("layer_type", {"bottleneck": True, "basic": False})
    expansion = EXPANSION if bottleneck else 1
    try:
        filters = [size // expansion for size in config.get("hidden_sizes")]
    except TypeError:
        raise UserError(f"{config.path} has a faulty 'hidden_sizes'.") from None
    return {
        "classes": class_names(config),
        "colors": config.count("num_channels"),
        "ResNet.bottleneck": bottleneck,
        "ResNet.stem_filters": config.count("embedding_size"),
        "ResNet.stage_blocks": config.get("depths"),
        "ResNet.stage_filters": filters,
    }


def open_resnet(
    folder: Path, name: str, config: ForeignSettings, tensors: SafetensorsReader
) -> ForeignModel:
    """Opens a Hugging Face ResNet for importing. Messages call it `name`.

    The result has its gin settings and a reader of its `tensors`. The vocabulary is a placeholder,
    since the model reads no text.
    """
    return ForeignModel(
        name=name,
        recipe=Recipe(GIN_FILE, bindings(config) | _preprocessing_bindings(folder)),
        vocabulary=ByteVocabulary(),
        links=_model_links,
        shapes=tensors.shapes,
        read=tensors.read,
        idle=fnmatch.filter(tensors.shapes, "*.num_batches_tracked"),
    )
