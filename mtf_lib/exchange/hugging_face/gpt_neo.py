"""GPT-Neo, which was trained with Mesh TensorFlow, as Hugging Face has it."""

from collections.abc import Collection
from typing import Any

from mtf_lib.exchange.hugging_face.blocks import (
    SLIDING,
    BlockKind,
    attention_bindings,
    block_bindings,
    layer_count,
    layer_types,
    window_of,
)
from mtf_lib.exchange.hugging_face.family import (
    ACTIVATIONS,
    OUTPUT,
    first_of,
    same_or_own,
    their_activation,
)
from mtf_lib.exchange.hugging_face.gpt2 import GPT2
from mtf_lib.exchange.hugging_face.layer_links import linear_links, norm_links
from mtf_lib.exchange.links import ALL_BUT_LAST, Link, Links
from mtf_lib.exchange.settings import ForeignSettings, Recipe
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.stack import MAX_LAYERS
from mtf_lib.models.transformers.language_model import LanguageModel

_ATTENTION_CLASSES = {"global": "SelfAttention", "local": "LocalAttention"}


def _block_kinds(config: ForeignSettings) -> list[BlockKind]:
    """The kind of each block, from `attention_types`: pairs of a list of types and its repeats."""
    count = layer_count(config, "num_layers")
    try:
        groups = config.get("attention_types")
        types = [name for names, repeats in groups for name in names * min(repeats, MAX_LAYERS)]
        classes = [_ATTENTION_CLASSES[name] for name in types]
    except (TypeError, ValueError, KeyError):
        classes = []
    if len(classes) != count:
        config.refuse("attention_types")
        classes = ["SelfAttention"] * count
    return [BlockKind(name, "FeedForward") for name in classes]


class GPTNeo(GPT2):
    """GPT-2's block with unscaled attention logits, and a window in every other layer."""

    model_types = ("gpt_neo",)
    idle_tensors = ("*.attention.bias", "*.attention.masked_bias")
    idle_settings = (*GPT2.idle_settings, "attention_layers", "classifier_dropout")

    def recipe(self, config: ForeignSettings, tensors: Collection[str]) -> Recipe:
        """Translates a `config.json` into a gin file and bindings. `tensors` make no difference."""
        d_model = config.count("hidden_size")
        num_heads = config.count("num_heads")
        max_length = config.count("max_position_embeddings")
        dropout_rate = config.get("resid_dropout")
        # We have one rate for the embedding and the residuals. Left unread, another is reported.
        if config.values.get("embed_dropout") == dropout_rate:
            config.ignore(["embed_dropout"])
        kinds = _block_kinds(config)
        attention = {"dropout_rate": same_or_own(config.get("attention_dropout"), dropout_rate)}
        return Recipe(
            "parts/gpt_neo.gin",
            {
                "d_model": d_model,
                "d_ff": config.count("intermediate_size", 4 * d_model),
                "num_heads": num_heads,
                "d_kv": d_model // num_heads,
                "num_layers": len(kinds),
                "dropout_rate": dropout_rate,
                "activation": config.choice("activation_function", ACTIVATIONS),
                "sequence_length": min(max_length, 512),
                "LayerNorm.epsilon": config.get("layer_norm_epsilon"),
                "LanguageModel.max_length": max_length,
                "LanguageModel.tie_output": config.get("tie_word_embeddings"),
                **block_bindings(kinds),
                **attention_bindings(kinds, attention, config.count("window_size")),
            },
        )

    def links(self, model: LanguageModel) -> Links:
        """Maps the name of each variable of `model` to the Hugging Face tensor that holds it."""
        links = {
            "embedding": Link(self.embedding, by_token=True),
            "output": Link(OUTPUT, by_token=True),
            "decoder/positions": Link("transformer.wpe.weight"),
            **norm_links("decoder/final_norm", "transformer.ln_f"),
        }
        for number in range(model.decoder.num_layers):
            ours = f"decoder/block_{number}"
            theirs = f"transformer.h.{number}"
            attention = f"{theirs}.attn.attention"
            links |= norm_links(f"{ours}/attention/norm", f"{theirs}.ln_1")
            links |= linear_links(f"{ours}/attention/query", f"{attention}.q_proj")
            links |= linear_links(f"{ours}/attention/key", f"{attention}.k_proj")
            links |= linear_links(f"{ours}/attention/value", f"{attention}.v_proj")
            links |= linear_links(f"{ours}/attention/output", f"{attention}.out_proj", ALL_BUT_LAST)
            links |= norm_links(f"{ours}/feed_forward/norm", f"{theirs}.ln_2")
            links |= linear_links(f"{ours}/feed_forward/input", f"{theirs}.mlp.c_fc")
            links |= linear_links(f"{ours}/feed_forward/output", f"{theirs}.mlp.c_proj")
        return links

    def config(self, model: LanguageModel) -> dict[str, Any]:
        """The values of the GPT-Neo `config.json` that comes nearest to `model`."""
        attention = first_of(model.decoder, SelfAttention)
        feed_forward = first_of(model.decoder, FeedForward)
        block = model.decoder.layers[0]
        types = ["local" if kind == SLIDING else "global" for kind in layer_types(model.decoder)]
        return {
            "architectures": ["GPTNeoForCausalLM"],
            "model_type": "gpt_neo",
            "hidden_size": model.d_model,
            "intermediate_size": feed_forward.d_ff,
            "num_heads": attention.num_heads,
            "num_layers": model.decoder.num_layers,
            "attention_types": [[types, 1]],
            "window_size": window_of(model.decoder) or model.max_length,
            "max_position_embeddings": model.max_length,
            "activation_function": their_activation(feed_forward.activation),
            "resid_dropout": block.dropout_rate,
            "embed_dropout": block.dropout_rate,
            "attention_dropout": attention.dropout_rate,
            "layer_norm_epsilon": getattr(block.norm, "epsilon", None),
            "tie_word_embeddings": model.tie_output,
        }
