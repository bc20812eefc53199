"""ResNet, as Hugging Face has it."""

from typing import Any

from mtf_lib.exchange.hugging_face.class_names import class_names
from mtf_lib.exchange.hugging_face.image_family import ImageFamily
from mtf_lib.exchange.links import VECTOR, Link, Links
from mtf_lib.exchange.settings import ForeignSettings
from mtf_lib.models.images.resnet import EXPANSION, ResNet
from mtf_lib.system.errors import UserError

_BICUBIC = 3
# From this size on, their processor stretches an image and does not crop it.
_LEAST_STRETCHED = 384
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


class ResNetFamily(ImageFamily):
    """Convolutions with batch norm, whose processor crops an image's centre."""

    model_type = "resnet"
    model_class = ResNet
    gin_file = "models/resnet50.gin"
    processor_defaults = PROCESSOR_DEFAULTS
    usual_processor = _IMAGENET
    idle_tensors = "*.num_batches_tracked"

    def bindings(self, config: ForeignSettings) -> dict[str, object]:
        """Gin bindings for the architecture and the classes in a `config.json`."""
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

    def scaling_bindings(
        self, processor: ForeignSettings, config: ForeignSettings
    ) -> dict[str, Any]:
        """The size and the share of the centre that is cropped."""
        processor.expect("resample", _BICUBIC)
        size = processor.get("size")
        size = size.get("shortest_edge") if isinstance(size, dict) else size
        if not isinstance(size, int) or size >= _LEAST_STRETCHED:
            processor.refuse("size")
        return {"image_size": size, "ResNet.crop_share": processor.get("crop_pct")}

    def links(self, model: ResNet) -> Links:
        """Maps each variable that a ResNet of this depth may have to its Hugging Face tensor."""
        links = _convolution_links("stem", "resnet.embedder.embedder")
        for stage, num_blocks in enumerate(model.stage_blocks):
            for block in range(num_blocks):
                ours = f"stage_{stage}/block_{block}"
                theirs = f"resnet.encoder.stages.{stage}.layers.{block}"
                links |= _convolution_links(f"{ours}/shortcut", f"{theirs}.shortcut")
                for number in range(3):
                    links |= _convolution_links(
                        f"{ours}/layer_{number}", f"{theirs}.layer.{number}"
                    )
        links["labels"] = Link("classifier.1.weight", transposed=True)
        return links | {"labels_bias": Link("classifier.1.bias", VECTOR)}

    def config(self, model: ResNet) -> dict[str, Any]:
        """The values of the `config.json` nearest to `model`, but for its classes."""
        expansion = EXPANSION if model.bottleneck else 1
        return {
            "architectures": ["ResNetForImageClassification"],
            "layer_type": "bottleneck" if model.bottleneck else "basic",
            "embedding_size": model.stem_filters,
            "depths": list(model.stage_blocks),
            "hidden_sizes": [filters * expansion for filters in model.stage_filters],
        }

    def processor(self, model: ResNet) -> dict[str, Any]:
        """It crops a square."""
        return {
            "image_processor_type": "ConvNextImageProcessor",
            "size": {"shortest_edge": model.size[0]},
            "crop_pct": model.crop_share or 1.0,
            "resample": _BICUBIC,
        }
