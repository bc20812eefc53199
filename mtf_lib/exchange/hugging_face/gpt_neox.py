"""GPT-NeoX, the family of Pythia, as Hugging Face has it."""

from collections.abc import Collection
from typing import Any

from mtf_lib.exchange.hugging_face.blocks import BlockKind
from mtf_lib.exchange.hugging_face.family import (
    ACTIVATIONS,
    OUTPUT,
    Family,
    first_of,
    same_or_own,
    their_activation,
)
from mtf_lib.exchange.hugging_face.layer_links import linear_links, norm_links
from mtf_lib.exchange.hugging_face.rope import Rope, rope_scaling
from mtf_lib.exchange.links import ALL_BUT_LAST, Link, Links, Part
from mtf_lib.exchange.settings import ForeignSettings, Gin, Recipe
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.residual import Parallel
from mtf_lib.models.transformers.language_model import LanguageModel
from mtf_lib.models.transformers.transformer import Transformer

# The scopes of attention, its norm, the feed-forward layer and its norm, within one of our blocks.
_IN_PARALLEL = "both/branch_0", "both/norm_0", "both/branch_1", "both/norm_1"
_IN_SEQUENCE = "attention", "attention/norm", "feed_forward", "feed_forward/norm"


def _is_parallel(model: LanguageModel) -> bool:
    return isinstance(model.decoder.layers[0].residual, Parallel)


class GPTNeoX(Family):
    """Layer norms and biases, partly rotary heads, and attention beside the feed-forward layer."""

    model_types = ("gpt_neox",)
    prefix = "gpt_neox."
    embedding = "gpt_neox.embed_in.weight"
    output = "embed_out.weight"
    heads = tied_tensors = (output,)
    idle_tensors = ("*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq")
    idle_settings = ("classifier_dropout", "is_decoder", "rope_theta", "partial_rotary_factor")

    def current_name(self, stored_name: str) -> str:
        """The name that `links` has for a tensor.

        Newer checkpoints may rename the output matrix.
        """
        return self.output if stored_name == OUTPUT else stored_name

    def recipe(self, config: ForeignSettings, tensors: Collection[str]) -> Recipe:
        """Translates a `config.json` into a gin file and bindings. `tensors` make no difference."""
        d_model = config.count("hidden_size")
        num_heads = config.count("num_attention_heads")
        rotary = Rope.of(config, "rotary_emb_base").bindings(config.number("rotary_pct", 0.25))
        max_length = rotary.get("LongRoPE.original_length", config.count("max_position_embeddings"))
        dropout_rate = config.get("hidden_dropout")
        bindings = {
            "d_model": d_model,
            "d_ff": config.count("intermediate_size"),
            "num_heads": num_heads,
            "d_kv": d_model // num_heads,
            "num_layers": config.count("num_hidden_layers"),
            "dropout_rate": dropout_rate,
            "activation": config.choice("hidden_act", ACTIVATIONS),
            "sequence_length": min(max_length, 512),
            "SelfAttention.dropout_rate": same_or_own(
                config.get("attention_dropout"), dropout_rate
            ),
            "SelfAttention.use_bias": config.get("attention_bias"),
            "LayerNorm.epsilon": config.get("layer_norm_eps"),
            "LanguageModel.max_length": max_length,
            "LanguageModel.tie_output": config.get("tie_word_embeddings"),
            **rotary,
        }
        if not config.get("use_parallel_residual"):
            bindings["Block.residual"] = Gin("@PreNorm()")
            bindings["Block.sublayers"] = BlockKind("SelfAttention", "FeedForward").sublayers
        return Recipe("models/gpt_neox.gin", bindings)

    def links(self, model: LanguageModel) -> Links:
        """Maps the name of each variable of `model` to the Hugging Face tensor that holds it.

        One of those joins query, key and value, head by head.
        """
        links = {
            "embedding": Link(self.embedding, by_token=True),
            "output": Link(self.output, by_token=True),
            **norm_links("decoder/final_norm", "gpt_neox.final_layer_norm"),
        }
        num_heads = first_of(model.decoder, SelfAttention).num_heads
        scopes = _IN_PARALLEL if _is_parallel(model) else _IN_SEQUENCE
        for number in range(model.decoder.num_layers):
            attention, first_norm, mlp, second_norm = (
                f"decoder/block_{number}/{x}" for x in scopes
            )
            theirs = f"gpt_neox.layers.{number}"
            links |= norm_links(first_norm, f"{theirs}.input_layernorm")
            for index, name in enumerate(("query", "key", "value")):
                part = Part(index, (1, 1, 1), groups=num_heads)
                links |= linear_links(
                    f"{attention}/{name}", f"{theirs}.attention.query_key_value", part=part
                )
            links |= linear_links(f"{attention}/output", f"{theirs}.attention.dense", ALL_BUT_LAST)
            links |= norm_links(second_norm, f"{theirs}.post_attention_layernorm")
            links |= linear_links(f"{mlp}/input", f"{theirs}.mlp.dense_h_to_4h")
            links |= linear_links(f"{mlp}/output", f"{theirs}.mlp.dense_4h_to_h")
        return links

    def config(self, model: LanguageModel) -> dict[str, Any]:
        """The values of the GPT-NeoX `config.json` that comes nearest to `model`."""
        attention = first_of(model.decoder, SelfAttention)
        feed_forward = first_of(model.decoder, FeedForward)
        block = model.decoder.layers[0]
        rotary = attention.rotary or Rotary()
        return {
            "architectures": ["GPTNeoXForCausalLM"],
            "model_type": "gpt_neox",
            "hidden_size": model.d_model,
            "intermediate_size": feed_forward.d_ff,
            "num_attention_heads": attention.num_heads,
            "num_hidden_layers": model.decoder.num_layers,
            "hidden_act": their_activation(feed_forward.activation),
            "max_position_embeddings": model.max_length,
            "hidden_dropout": block.dropout_rate,
            "attention_dropout": attention.dropout_rate,
            "attention_bias": bool(attention.use_bias),
            "layer_norm_eps": getattr(block.norm, "epsilon", None),
            "use_parallel_residual": _is_parallel(model),
            "rotary_emb_base": rotary.base,
            "rotary_pct": float(rotary.fraction),
            "rope_scaling": rope_scaling(rotary),
            "tie_word_embeddings": model.tie_output,
        }

    def resembles(self, model: Transformer) -> bool:
        """Whether to try exporting `model` as a GPT-NeoX: an LM without learned positions."""
        return isinstance(model, LanguageModel) and not model.learned_positions
