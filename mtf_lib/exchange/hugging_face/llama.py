"""The Llama family, as Hugging Face has it. Mistral adds a sliding window."""

from collections.abc import Collection
from typing import Any

from mtf_lib.exchange.hugging_face.family import (
    ACTIVATIONS,
    OUTPUT,
    Family,
    first_of,
    their_activation,
)
from mtf_lib.exchange.links import ALL_BUT_LAST, VECTOR, Link, Links
from mtf_lib.exchange.settings import ForeignSettings, Gin, Recipe
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.attention.local import LocalAttention
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.models.language_model import LanguageModel
from mtf_lib.models.transformer import Transformer

_MATRICES = {
    "attention/query": "self_attn.q_proj",
    "attention/key": "self_attn.k_proj",
    "attention/value": "self_attn.v_proj",
    "attention/output": "self_attn.o_proj",
    "feed_forward/gate": "mlp.gate_proj",
    "feed_forward/input": "mlp.up_proj",
    "feed_forward/output": "mlp.down_proj",
}


def _rotary_bindings(config: ForeignSettings) -> dict[str, Any]:
    """Translates a Hugging Face config's rotary position settings into gin bindings of `Rotary`."""
    # The older name wins where a config has both.
    name = "rope_scaling" if config.get("rope_scaling", None) else "rope_parameters"
    values = config.get(name, {})
    if not isinstance(values, dict):
        config.refuse(name)
        return {}
    rope = ForeignSettings(f"{name} of {config.path}", values)
    bindings = {"Rotary.base": rope.get("rope_theta", config.get("rope_theta", 10_000.0))}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind in ("linear", "llama3"):
        bindings["Rotary.stretch"] = rope.get("factor")
    if kind == "llama3":
        key = "original_max_position_embeddings"
        # The length before stretching. The top level wins over the settings of the embedding.
        original_length = rope.count(key, config.count("max_position_embeddings"))
        original_length = config.count(key, original_length)
        bindings["Rotary.stretch_between"] = (
            original_length / rope.get("high_freq_factor"),
            original_length / rope.get("low_freq_factor"),
        )
    is_partial = rope.get("partial_rotary_factor", 1) != 1
    if kind not in ("default", "linear", "llama3") or is_partial or rope.unread:
        config.refuse(name)
    return bindings


def _rope_scaling(rotary: Rotary) -> dict[str, Any] | None:
    """The value of `rope_scaling` in `config.json`, or None if positions are not stretched."""
    if not rotary.stretch_between:
        return {"rope_type": "linear", "factor": rotary.stretch} if rotary.stretch != 1 else None
    short_wavelength, long_wavelength = rotary.stretch_between
    return {
        "rope_type": "llama3",
        "factor": float(rotary.stretch),
        "original_max_position_embeddings": round(long_wavelength),
        "high_freq_factor": round(long_wavelength) / short_wavelength,
        "low_freq_factor": round(long_wavelength) / long_wavelength,
    }


class Llama(Family):
    """Llama and Mistral: language models with rotary positions and gated feed-forward layers."""

    model_types = ("llama", "mistral")
    prefix = "model."
    embedding = "model.embed_tokens.weight"
    idle_tensors = ("*.rotary_emb.inv_freq",)
    idle_settings = ("pretraining_tp", "is_llama_config")

    def recipe(self, config: ForeignSettings, tensors: Collection[str]) -> Recipe:
        """Translates a Llama's or Mistral's `config.json` into a gin file and bindings.

        A sliding window becomes `LocalAttention`. The names of the checkpoint's `tensors` make no
        difference here.
        """
        config.expect("rope_interleaved", False)
        config.expect("partial_rotary_factor", 1)
        is_mistral = config.get("model_type") == "mistral"
        if is_mistral:
            config.expect("layer_types", None)  # With it, transformers loads another family.
        d_model = config.count("hidden_size")
        num_heads = config.count("num_attention_heads")
        max_length = config.count("max_position_embeddings")
        bindings = {
            "d_model": d_model,
            "d_ff": config.count("intermediate_size"),
            "num_heads": num_heads,
            "d_kv": config.count("head_dim", d_model // num_heads),
            "num_layers": config.count("num_hidden_layers"),
            "activation": config.choice("hidden_act", ACTIVATIONS),
            "sequence_length": min(max_length, 512),
            "RMSNorm.epsilon": config.get("rms_norm_eps"),
            "FeedForward.use_bias": not is_mistral and config.get("mlp_bias"),
            "LanguageModel.max_length": max_length,
            "LanguageModel.tie_output": config.get("tie_word_embeddings"),
            **_rotary_bindings(config),
        }
        attention = {
            "num_kv_heads": config.count("num_key_value_heads", num_heads),
            "use_bias": not is_mistral and config.get("attention_bias"),
            "dropout_rate": config.get("attention_dropout", 0) or Gin("%dropout_rate"),
        }
        attention_class = "SelfAttention"
        if is_mistral and config.get("sliding_window", None) is not None:
            window = config.count("sliding_window")
            attention_class = "LocalAttention"
            attention |= {"radius": window, "rotary": Gin("@Rotary()"), "scale_logits": True}
            attention |= {"num_heads": Gin("%num_heads"), "d_kv": Gin("%d_kv")}
            bindings["Block.sublayers"] = Gin(
                "[('attention', @LocalAttention()), ('feed_forward', @FeedForward())]"
            )
        bindings |= {f"{attention_class}.{name}": value for name, value in attention.items()}
        return Recipe("models/llama.gin", bindings)

    def links(self, model: LanguageModel) -> Links:
        """Maps each variable that `model` may have, by name, to its Hugging Face tensor."""
        links = {
            "embedding": Link(self.embedding, by_token=True),
            "output": Link(OUTPUT, by_token=True),
            "decoder/final_norm/scale": Link("model.norm.weight", VECTOR),
        }
        for number in range(model.decoder.num_layers):
            ours = f"decoder/block_{number}"
            theirs = f"model.layers.{number}"
            links[f"{ours}/attention/norm/scale"] = Link(f"{theirs}.input_layernorm.weight", VECTOR)
            links[f"{ours}/feed_forward/norm/scale"] = Link(
                f"{theirs}.post_attention_layernorm.weight", VECTOR
            )
            for name, their_name in _MATRICES.items():
                inputs = ALL_BUT_LAST if name.endswith("output") else 1
                links[f"{ours}/{name}"] = Link(
                    f"{theirs}.{their_name}.weight", inputs, transposed=True
                )
                links[f"{ours}/{name}_bias"] = Link(f"{theirs}.{their_name}.bias", VECTOR)
        return links

    def config(self, model: LanguageModel) -> dict[str, Any]:
        """The nearest `config.json` to `model`: a Mistral's if its attention is local."""
        attention = first_of(model.decoder, SelfAttention)
        feed_forward = first_of(model.decoder, FeedForward)
        rotary = attention.rotary or Rotary()
        variant: dict[str, Any]
        if isinstance(attention, LocalAttention):
            variant = {
                "architectures": ["MistralForCausalLM"],
                "model_type": "mistral",
                "sliding_window": attention.radius,
            }
        else:
            variant = {
                "architectures": ["LlamaForCausalLM"],
                "model_type": "llama",
                "attention_bias": bool(attention.use_bias),
                "mlp_bias": feed_forward.use_bias,
            }
        return variant | {
            "hidden_size": model.d_model,
            "intermediate_size": feed_forward.d_ff,
            "num_attention_heads": attention.num_heads,
            "num_key_value_heads": attention.num_kv_heads or attention.num_heads,
            "head_dim": attention.d_kv,
            "num_hidden_layers": model.decoder.num_layers,
            "hidden_act": their_activation(feed_forward.activation),
            "max_position_embeddings": model.max_length,
            "attention_dropout": attention.dropout_rate,
            "rms_norm_eps": getattr(model.decoder.layers[0].norm, "epsilon", None),
            "rope_theta": rotary.base,
            "rope_scaling": _rope_scaling(rotary),
            "tie_word_embeddings": model.tie_output,
        }

    def resembles(self, model: Transformer) -> bool:
        """Whether to try exporting `model` as a Llama: an LM without learned positions."""
        return isinstance(model, LanguageModel) and not model.learned_positions
