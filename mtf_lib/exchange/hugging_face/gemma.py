"""Gemma 2, and Gemma 3's model of text, as Hugging Face has them."""

from typing import Any

from mtf_lib.exchange.hugging_face.blocks import (
    FULL,
    SLIDING,
    layer_count,
    layer_types,
    window_of,
    windowed_layers,
)
from mtf_lib.exchange.hugging_face.layer_links import norm_links
from mtf_lib.exchange.hugging_face.llama import Llama
from mtf_lib.exchange.hugging_face.rope import Bindings, Rope, rope_scaling
from mtf_lib.exchange.links import Links
from mtf_lib.exchange.settings import ForeignSettings, Gin
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.attention.local import LocalAttention
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.models.transformers.language_model import LanguageModel

# Our name for each further norm of a block, and theirs.
_NORMS = {
    "attention/post_norm": "post_attention_layernorm",
    "feed_forward/norm": "pre_feedforward_layernorm",
    "feed_forward/post_norm": "post_feedforward_layernorm",
}


class Gemma2(Llama):
    """A Llama with norms after its sublayers too, soft caps, and a window in every other layer."""

    model_types: tuple[str, ...] = ("gemma2",)
    architecture = "Gemma2ForCausalLM"
    gin_file = "parts/gemma.gin"
    idle_settings: tuple[str, ...] = (
        "hidden_act",
        "cache_implementation",
        "sliding_window_size",
        "sliding_window",
    )
    activation_setting = "hidden_activation"
    norm_offset = 1.0

    def _windowed_layers(self, config: ForeignSettings) -> list[bool]:
        """Whether each layer of a `config.json` has a window. By default the even ones have."""
        return windowed_layers(config, [number % 2 == 0 for number in range(layer_count(config))])

    def _attention_settings(self, config: ForeignSettings) -> Bindings:
        """The arguments of every attention layer, with Gemma's own scale and soft cap."""
        config.expect("use_bidirectional_attention", False)
        return super()._attention_settings(config) | {
            "logit_scale": config.number("query_pre_attn_scalar") ** -0.5,
            "soft_cap": self._attention_cap(config),
        }

    def _attention_cap(self, config: ForeignSettings) -> float | None:
        """The soft cap on attention's logits, by a `config.json`."""
        return config.number("attn_logit_softcapping", None)

    def _own_bindings(self, config: ForeignSettings) -> Bindings:
        return {"LanguageModel.logit_cap": config.number("final_logit_softcapping", None)}

    def _block_links(self, ours: str, theirs: str, model: LanguageModel) -> Links:
        """Maps a block's variables as in a Llama, and those of its four norms."""
        links = super()._block_links(ours, theirs, model)
        for name, their_name in _NORMS.items():
            links |= norm_links(f"{ours}/{name}", f"{theirs}.{their_name}", self.norm_offset)
        return links

    def _own_config(self, model: LanguageModel) -> dict[str, Any]:
        """The settings of `config.json` for the windows, the scale and the soft caps of `model`."""
        attention = self._attention_of(model)
        scale = attention.logit_scale or attention.d_kv**-0.5
        return {
            "attention_bias": bool(attention.use_bias),
            "query_pre_attn_scalar": max(round(scale**-2), 1),
            "sliding_window": window_of(model.decoder) or model.max_length,
            "layer_types": layer_types(model.decoder),
            "attn_logit_softcapping": attention.soft_cap and float(attention.soft_cap),
            "final_logit_softcapping": model.logit_cap and float(model.logit_cap),
        }


class Gemma3(Gemma2):
    """Gemma 2 with norms on queries and keys. Layers with a window have rotary positions apart."""

    model_types = ("gemma3_text",)
    architecture = "Gemma3ForCausalLM"
    idle_settings = (*Gemma2.idle_settings, "_sliding_window_pattern")

    def _windowed_layers(self, config: ForeignSettings) -> list[bool]:
        """Whether each layer of a `config.json` has a window. By default five in six have."""
        period = config.count("sliding_window_pattern", 6)
        return windowed_layers(config, [(n + 1) % period > 0 for n in range(layer_count(config))])

    def _rotary_bindings(self, config: ForeignSettings) -> Bindings:
        """The rotary positions of full attention, and in the gin scope `local` those of windows."""
        by_type = config.get("rope_parameters", {})
        older = config.get("rope_scaling", {})
        is_by_type = isinstance(by_type, dict) and by_type.keys() <= {FULL, SLIDING}
        if not (is_by_type and all(isinstance(x or {}, dict) for x in (older, *by_type.values()))):
            config.refuse("rope_scaling" if is_by_type else "rope_parameters")
            return {}
        name = "rope_scaling" if older else "rope_parameters"
        values = {"rope_type": "default", **(by_type.get(FULL) or {}), **older}
        full = Rope(config, name, values, config.number("rope_theta", 1e6))
        local_base = config.number("rope_local_base_freq", 1e4)
        local = Rope(config, "rope_parameters", by_type.get(SLIDING) or {}, local_base)
        return full.bindings() | {f"local/{key}": x for key, x in local.bindings().items()}

    def _attention_cap(self, config: ForeignSettings) -> float | None:
        """None, since `transformers` applies no `attn_logit_softcapping` in this family."""
        return None

    def _attention_settings(self, config: ForeignSettings) -> Bindings:
        return super()._attention_settings(config) | {"qk_norm": Gin("@RMSNorm()")}

    def _own_bindings(self, config: ForeignSettings) -> Bindings:
        return super()._own_bindings(config) | {"LocalAttention.rotary": Gin("@local/Rotary()")}

    def _own_config(self, model: LanguageModel) -> dict[str, Any]:
        """Gemma 2's settings of `config.json`, and the rotary positions of each kind of layer."""
        rotaries = {
            isinstance(layer, LocalAttention): layer.rotary or Rotary()
            for layer in model.decoder.sublayers
            if isinstance(layer, SelfAttention)
        }
        full = rotaries.get(False, Rotary(1e6))
        return super()._own_config(model) | {
            "rope_theta": full.base,
            "rope_scaling": rope_scaling(full),
            "rope_local_base_freq": rotaries.get(True, Rotary()).base,
        }
