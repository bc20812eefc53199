"""GPT-2, as Hugging Face has it."""

import functools
from collections.abc import Collection
from typing import Any

from mtf_lib.exchange.hugging_face.family import (
    ACTIVATIONS,
    OUTPUT,
    Family,
    first_of,
    same_or_own,
    their_activation,
)
from mtf_lib.exchange.hugging_face.layer_links import linear_links, norm_links
from mtf_lib.exchange.links import ALL_BUT_LAST, Link, Links, Part
from mtf_lib.exchange.settings import ForeignSettings, Recipe
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.models.transformers.language_model import LanguageModel
from mtf_lib.models.transformers.transformer import Transformer

# GPT-2's layers hold their matrices as [inputs, outputs], unlike PyTorch's own.
_dense_links = functools.partial(linear_links, transposed=False)


class GPT2(Family):
    """GPT-2: a language model with learned positions, layer norms and biases."""

    model_types: tuple[str, ...] = ("gpt2",)
    prefix = "transformer."
    embedding = "transformer.wte.weight"
    idle_tensors = ("*.attn.bias", "*.attn.masked_bias")
    idle_settings: tuple[str, ...] = (
        "n_ctx",
        "reorder_and_upcast_attn",
        "summary_first_dropout",
        "summary_proj_to_labels",
        "summary_type",
        "summary_use_proj",
    )

    def recipe(self, config: ForeignSettings, tensors: Collection[str]) -> Recipe:
        """Translates a GPT-2's `config.json` into the gin file and bindings of the same model.

        The names of the checkpoint's `tensors` make no difference here.
        """
        config.expect("add_cross_attention", False)
        config.expect("scale_attn_by_inverse_layer_idx", False)
        d_model = config.count("n_embd")
        num_heads = config.count("n_head")
        dropout_rate = config.get("resid_pdrop")
        attention_dropout = same_or_own(config.get("attn_pdrop"), dropout_rate)
        # We have one rate for the embedding and the residuals. Left unread, another is reported.
        if config.values.get("embd_pdrop") == dropout_rate:
            config.ignore(["embd_pdrop"])
        return Recipe(
            "models/gpt2.gin",
            {
                "d_model": d_model,
                "d_ff": config.count("n_inner", 4 * d_model),
                "num_heads": num_heads,
                "d_kv": d_model // num_heads,
                "num_layers": config.count("n_layer"),
                "dropout_rate": dropout_rate,
                "activation": config.choice("activation_function", ACTIVATIONS),
                "SelfAttention.dropout_rate": attention_dropout,
                "SelfAttention.scale_logits": config.get("scale_attn_weights"),
                "LayerNorm.epsilon": config.get("layer_norm_epsilon"),
                "LanguageModel.max_length": config.count("n_positions"),
                "LanguageModel.tie_output": config.get("tie_word_embeddings"),
                "sequence_length": min(config.count("n_positions"), 512),
            },
        )

    def links(self, model: LanguageModel) -> Links:
        """Maps the name of each variable of `model` to the Hugging Face tensor that holds it.

        One of those tensors, `c_attn`, joins query, key and value.
        """
        links = {
            "embedding": Link(self.embedding, by_token=True),
            "output": Link(OUTPUT, by_token=True),
            "decoder/positions": Link("transformer.wpe.weight"),
            **norm_links("decoder/final_norm", "transformer.ln_f"),
        }
        for number in range(model.decoder.num_layers):
            ours = f"decoder/block_{number}"
            theirs = f"transformer.h.{number}"
            links |= norm_links(f"{ours}/attention/norm", f"{theirs}.ln_1")
            for index, name in enumerate(("query", "key", "value")):
                links |= _dense_links(
                    f"{ours}/attention/{name}", f"{theirs}.attn.c_attn", part=Part(index, (1, 1, 1))
                )
            links |= _dense_links(f"{ours}/attention/output", f"{theirs}.attn.c_proj", ALL_BUT_LAST)
            links |= norm_links(f"{ours}/feed_forward/norm", f"{theirs}.ln_2")
            links |= _dense_links(f"{ours}/feed_forward/input", f"{theirs}.mlp.c_fc")
            links |= _dense_links(f"{ours}/feed_forward/output", f"{theirs}.mlp.c_proj")
        return links

    def config(self, model: LanguageModel) -> dict[str, Any]:
        """The values of the GPT-2 `config.json` that comes nearest to `model`."""
        attention = first_of(model.decoder, SelfAttention)
        feed_forward = first_of(model.decoder, FeedForward)
        block = model.decoder.layers[0]
        return {
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            "n_embd": model.d_model,
            "n_inner": feed_forward.d_ff,
            "n_head": attention.num_heads,
            "n_layer": model.decoder.num_layers,
            "n_positions": model.max_length,
            "activation_function": their_activation(feed_forward.activation),
            "resid_pdrop": block.dropout_rate,
            "embd_pdrop": block.dropout_rate,
            "attn_pdrop": attention.dropout_rate,
            "scale_attn_weights": attention.scale_logits,
            "layer_norm_epsilon": getattr(block.norm, "epsilon", None),
            "tie_word_embeddings": model.tie_output,
        }

    def resembles(self, model: Transformer) -> bool:
        """Whether to try exporting `model` as a GPT-2: a language model with learned positions."""
        return isinstance(model, LanguageModel) and model.learned_positions
