"""Llama and Mistral, as Hugging Face has them, and what the families derived from them share."""

from collections.abc import Collection
from typing import Any

from mtf_lib.exchange.hugging_face.blocks import (
    BlockKind,
    attention_bindings,
    block_bindings,
    layer_count,
    window_of,
)
from mtf_lib.exchange.hugging_face.family import (
    ACTIVATIONS,
    OUTPUT,
    Family,
    first_of,
    their_activation,
)
from mtf_lib.exchange.hugging_face.layer_links import linear_links, norm_links
from mtf_lib.exchange.hugging_face.rope import Bindings, Rope, rope_scaling
from mtf_lib.exchange.links import ALL_BUT_LAST, Link, Links
from mtf_lib.exchange.settings import ForeignSettings, Gin, Recipe
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.attention.long_context import LongRoPE
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.models.transformers.language_model import LanguageModel
from mtf_lib.models.transformers.transformer import Transformer
from mtf_lib.system.progress import log

# Our name for each matrix of a gated feed-forward layer, and theirs.
GATED_MATRICES = {"gate": "gate_proj", "input": "up_proj", "output": "down_proj"}
_USUAL_LENGTH = 512


def feed_forward_links(ours: str, theirs: str) -> Links:
    """Maps the three matrices of our gated feed-forward layer `ours` to their module `theirs`."""
    links: Links = {}
    for name, their_name in GATED_MATRICES.items():
        links |= linear_links(f"{ours}/{name}", f"{theirs}.{their_name}")
    return links


class Llama(Family):
    """Language models with rotary positions, RMS norms and gated feed-forward layers.

    A family that derives from it overrides the protected methods for what it changes.
    """

    model_types: tuple[str, ...] = ("llama",)
    architecture = "LlamaForCausalLM"
    gin_file = "models/llama.gin"
    prefix = "model."
    embedding = "model.embed_tokens.weight"
    idle_tensors = ("*.rotary_emb.inv_freq",)
    idle_settings: tuple[str, ...] = ("pretraining_tp", "is_llama_config")
    activation_setting = "hidden_act"
    # What is added to a norm's stored weight to give its scale.
    norm_offset = 0.0

    # From their settings to ours.

    def recipe(self, config: ForeignSettings, tensors: Collection[str]) -> Recipe:
        """Translates a `config.json` into a gin file and bindings. `tensors` make no difference."""
        d_model = config.count("hidden_size")
        num_heads = config.count("num_attention_heads")
        rotary = self._rotary_bindings(config)
        # LongRoPE's other factors apply beyond this, and a run must choose those outright.
        max_length = rotary.get("LongRoPE.original_length", config.count("max_position_embeddings"))
        kinds = self._block_kinds(config)
        window = (
            self._window(config) if any(x.attention == "LocalAttention" for x in kinds) else None
        )
        bindings = {
            "d_model": d_model,
            "d_ff": config.count("intermediate_size"),
            "num_heads": num_heads,
            "d_kv": config.count("head_dim", d_model // num_heads),
            "num_layers": layer_count(config),
            "activation": config.choice(self.activation_setting, ACTIVATIONS),
            "sequence_length": min(max_length, _USUAL_LENGTH),
            "RMSNorm.epsilon": config.get("rms_norm_eps"),
            "LanguageModel.max_length": max_length,
            "LanguageModel.tie_output": config.get("tie_word_embeddings"),
            **rotary,
            **block_bindings(kinds),
            **attention_bindings(kinds, self._attention_settings(config), window),
            **self._own_bindings(config),
        }
        return Recipe(self.gin_file, bindings)

    def warn(self, config: ForeignSettings) -> None:
        """Says that a model with LongRoPE is imported for rows up to its original length."""
        length = self._rotary_bindings(config).get("LongRoPE.original_length")
        if length:
            log.warning(
                "The model reads %d tokens here. Beyond that the original changes its rotary "
                "frequencies. For those, set LongRoPE.use_long and LanguageModel.max_length.",
                length,
            )

    def _rotary_bindings(self, config: ForeignSettings) -> Bindings:
        """The gin bindings of the rotary positions, from a `config.json`."""
        config.expect("rope_interleaved", False)
        config.expect("partial_rotary_factor", 1)
        return Rope.of(config).bindings()

    def _windowed_layers(self, config: ForeignSettings) -> list[bool]:
        """For each layer of the model in a `config.json`, whether its attention has a window."""
        return [False] * layer_count(config)

    def _window(self, config: ForeignSettings) -> int:
        """How many tokens a layer with a window sees, by a `config.json`."""
        return config.count("sliding_window")

    def _block_kinds(self, config: ForeignSettings) -> list[BlockKind]:
        """The classes of attention and of feed-forward layer in each block of a `config.json`."""
        return [
            BlockKind("LocalAttention" if has_window else "SelfAttention", "FeedForward")
            for has_window in self._windowed_layers(config)
        ]

    def _attention_bias(self, config: ForeignSettings) -> bool | list[str]:
        """Which of attention's projections have a bias, by a `config.json`."""
        return config.get("attention_bias", False)

    def _attention_settings(self, config: ForeignSettings) -> Bindings:
        """The arguments of every attention layer of the model in a `config.json`, as gin values."""
        return {
            "num_heads": Gin("%num_heads"),
            "d_kv": Gin("%d_kv"),
            "num_kv_heads": config.count(
                "num_key_value_heads", config.count("num_attention_heads")
            ),
            "rotary": Gin("@Rotary()"),
            "scale_logits": True,
            "use_bias": self._attention_bias(config),
            "dropout_rate": config.get("attention_dropout", 0) or Gin("%dropout_rate"),
        }

    def _own_bindings(self, config: ForeignSettings) -> Bindings:
        """The gin bindings for the settings of a `config.json` that only this family has."""
        return {"FeedForward.use_bias": config.get("mlp_bias")}

    # Their tensors.

    def links(self, model: LanguageModel) -> Links:
        """Maps each variable that `model` may have, by name, to its Hugging Face tensor."""
        links = {
            "embedding": Link(self.embedding, by_token=True),
            "output": Link(OUTPUT, by_token=True),
            **norm_links("decoder/final_norm", "model.norm", self.norm_offset),
        }
        for number in range(model.decoder.num_layers):
            links |= self._block_links(f"decoder/block_{number}", f"model.layers.{number}", model)
        return links

    def _block_links(self, ours: str, theirs: str, model: LanguageModel) -> Links:
        """Maps the variables that our block `ours` of `model` may have to their layer `theirs`."""
        attention = f"{theirs}.self_attn"
        return {
            **norm_links(f"{ours}/attention/norm", f"{theirs}.input_layernorm", self.norm_offset),
            **linear_links(f"{ours}/attention/query", f"{attention}.q_proj"),
            **linear_links(f"{ours}/attention/key", f"{attention}.k_proj"),
            **linear_links(f"{ours}/attention/value", f"{attention}.v_proj"),
            **linear_links(f"{ours}/attention/output", f"{attention}.o_proj", ALL_BUT_LAST),
            **norm_links(f"{ours}/attention/query_norm", f"{attention}.q_norm", self.norm_offset),
            **norm_links(f"{ours}/attention/key_norm", f"{attention}.k_norm", self.norm_offset),
            **norm_links(f"{ours}/feed_forward/norm", f"{theirs}.post_attention_layernorm"),
            **feed_forward_links(f"{ours}/feed_forward", f"{theirs}.mlp"),
        }

    # From our settings to theirs.

    def config(self, model: LanguageModel) -> dict[str, Any]:
        """The values of this family's `config.json` that come nearest to `model`."""
        attention = self._attention_of(model)
        rotary = attention.rotary or Rotary()
        max_length = model.max_length
        if isinstance(rotary.scaling, LongRoPE):
            max_length = round(rotary.scaling.original_length * rotary.scaling.factor)
        return {
            "architectures": [self.architecture],
            "model_type": self.model_types[0],
            "hidden_size": model.d_model,
            "num_attention_heads": attention.num_heads,
            "num_key_value_heads": getattr(attention, "num_kv_heads", None) or attention.num_heads,
            "head_dim": attention.d_kv,
            "num_hidden_layers": model.decoder.num_layers,
            "max_position_embeddings": max_length,
            "attention_dropout": attention.dropout_rate,
            "rms_norm_eps": getattr(model.decoder.layers[0].norm, "epsilon", None),
            "rope_theta": rotary.base,
            "rope_scaling": rope_scaling(rotary),
            "tie_word_embeddings": model.tie_output,
            # Some families' default is beyond a small vocabulary. An imported model gets its own.
            "pad_token_id": None,
            **self._feed_forward_config(model),
            **self._own_config(model),
        }

    def _attention_of(self, model: LanguageModel) -> Any:
        """The attention layer of `model` from which an export takes the settings of all."""
        return first_of(model.decoder, SelfAttention)

    def _feed_forward_config(self, model: LanguageModel) -> dict[str, Any]:
        """The settings of `config.json` for the feed-forward layers of `model`."""
        layer = first_of(model.decoder, FeedForward)
        activation = their_activation(layer.activation)
        return {"intermediate_size": layer.d_ff, self.activation_setting: activation}

    def _own_config(self, model: LanguageModel) -> dict[str, Any]:
        """The settings of `config.json` for `model` that only this family has."""
        return {
            "attention_bias": bool(self._attention_of(model).use_bias),
            "mlp_bias": first_of(model.decoder, FeedForward).use_bias,
        }

    def resembles(self, model: Transformer) -> bool:
        """Whether to try exporting `model` as this family: an LM without learned positions."""
        return isinstance(model, LanguageModel) and not model.learned_positions


class Mistral(Llama):
    """A Llama with no biases, whose layers all have one sliding window, or none."""

    model_types: tuple[str, ...] = ("mistral",)
    architecture = "MistralForCausalLM"

    def _windowed_layers(self, config: ForeignSettings) -> list[bool]:
        """All the layers of a `config.json` have a window, unless `sliding_window` is null."""
        config.expect("layer_types", None)  # With it, transformers loads another family.
        return [config.get("sliding_window", None) is not None] * layer_count(config)

    def _attention_bias(self, config: ForeignSettings) -> bool:
        return False

    def _own_bindings(self, config: ForeignSettings) -> Bindings:
        return {}

    def _own_config(self, model: LanguageModel) -> dict[str, Any]:
        return {"sliding_window": window_of(model.decoder)}
