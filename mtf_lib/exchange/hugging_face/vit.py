"""The Vision Transformer, as Hugging Face has it."""

from typing import Any

from mtf_lib.exchange.hugging_face.blocks import layer_count
from mtf_lib.exchange.hugging_face.class_names import class_names
from mtf_lib.exchange.hugging_face.family import ACTIVATIONS, first_of, their_activation
from mtf_lib.exchange.hugging_face.image_family import ImageFamily
from mtf_lib.exchange.hugging_face.layer_links import linear_links, norm_links
from mtf_lib.exchange.links import ALL_BUT_LAST, VECTOR, Link, Links
from mtf_lib.exchange.settings import ForeignSettings
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.models.images.vision_transformer import VisionTransformer

_BILINEAR = 2
_NORMALIZATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PROCESSOR_DEFAULTS = {"size": {"height": 224, "width": 224}, **_NORMALIZATION}


def _rows_and_columns(size: Any) -> Any:
    """A size as a list of two, from any of their forms."""
    if isinstance(size, dict):
        return [size.get("height"), size.get("width")]
    return size if isinstance(size, list) else [size, size]


class ViTFamily(ImageFamily):
    """Pre-norm blocks over patches, whose processor stretches an image."""

    model_type = "vit"
    model_class = VisionTransformer
    gin_file = "models/vit.gin"
    processor_defaults = PROCESSOR_DEFAULTS
    usual_processor = _NORMALIZATION
    idle_tensors = "*pooler.*"

    def bindings(self, config: ForeignSettings) -> dict[str, Any]:
        """Gin bindings for the architecture and the classes in a `config.json`."""
        config.expect("architectures", ["ViTForImageClassification"])
        config.ignore(["encoder_stride", "pooler_output_size", "pooler_act", "problem_type"])
        d_model = config.count("hidden_size")
        num_heads = config.count("num_attention_heads")
        return {
            "classes": class_names(config),
            "colors": config.count("num_channels"),
            "image_size": config.get("image_size"),
            "patch_size": config.count("patch_size"),
            "d_model": d_model,
            "d_ff": config.count("intermediate_size"),
            "num_heads": num_heads,
            "d_kv": d_model // num_heads,
            "num_layers": layer_count(config),
            "activation": config.choice("hidden_act", ACTIVATIONS),
            "dropout_rate": config.get("hidden_dropout_prob"),
            "SelfAttention.dropout_rate": config.get("attention_probs_dropout_prob"),
            "SelfAttention.use_bias": config.choice("qkv_bias", {True: True, False: ["output"]}),
            "LayerNorm.epsilon": config.number("layer_norm_eps"),
        }

    def scaling_bindings(
        self, processor: ForeignSettings, config: ForeignSettings
    ) -> dict[str, Any]:
        """None, since the model has its size. A processor that scales otherwise is refused."""
        processor.expect("resample", _BILINEAR)
        processor.expect("do_center_crop", False)
        size = config.get("image_size")
        if _rows_and_columns(processor.get("size", size)) != _rows_and_columns(size):
            processor.refuse("size")
        return {}

    def links(self, model: VisionTransformer) -> Links:
        """Maps each variable that a model of this depth may have to the tensor that holds it."""
        patches = "vit.embeddings.patch_embeddings.projection"
        links = {
            "patches": Link(f"{patches}.weight", axes=(3, 2, 0, 1)),
            "patches_bias": Link(f"{patches}.bias", VECTOR),
            "class_token": Link("vit.embeddings.cls_token", VECTOR, leading_ones=2),
            "positions": Link("vit.embeddings.position_embeddings", leading_ones=1),
            **norm_links("encoder/final_norm", "vit.layernorm"),
            **linear_links("labels", "classifier"),
        }
        for number in range(model.encoder.num_layers):
            ours = f"encoder/block_{number}"
            theirs = f"vit.encoder.layer.{number}"
            for name in "query", "key", "value":
                links |= linear_links(
                    f"{ours}/attention/{name}", f"{theirs}.attention.attention.{name}"
                )
            links |= linear_links(
                f"{ours}/attention/output", f"{theirs}.attention.output.dense", ALL_BUT_LAST
            )
            links |= norm_links(f"{ours}/attention/norm", f"{theirs}.layernorm_before")
            links |= linear_links(f"{ours}/feed_forward/input", f"{theirs}.intermediate.dense")
            links |= linear_links(f"{ours}/feed_forward/output", f"{theirs}.output.dense")
            links |= norm_links(f"{ours}/feed_forward/norm", f"{theirs}.layernorm_after")
        return links

    def config(self, model: VisionTransformer) -> dict[str, Any]:
        """The values of the `config.json` nearest to `model`, but for its classes."""
        attention = first_of(model.encoder, SelfAttention)
        feed_forward = first_of(model.encoder, FeedForward)
        block = model.encoder.layers[0]
        rows, columns = model.size
        return {
            "architectures": ["ViTForImageClassification"],
            "image_size": rows if rows == columns else [rows, columns],
            "patch_size": model.patch_size,
            "hidden_size": model.d_model,
            "intermediate_size": feed_forward.d_ff,
            "num_attention_heads": attention.num_heads,
            "num_hidden_layers": model.encoder.num_layers,
            "hidden_act": their_activation(feed_forward.activation),
            "hidden_dropout_prob": block.dropout_rate,
            "attention_probs_dropout_prob": attention.dropout_rate,
            "qkv_bias": attention.has_bias("query"),
            "layer_norm_eps": getattr(block.norm, "epsilon", 1e-12),
        }

    def processor(self, model: VisionTransformer) -> dict[str, Any]:
        """It stretches an image to the model's size."""
        size = dict(zip(("height", "width"), model.size, strict=True))
        return {"image_processor_type": "ViTImageProcessor", "size": size, "resample": _BILINEAR}
