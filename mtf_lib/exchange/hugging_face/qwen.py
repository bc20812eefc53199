"""Qwen2 and Qwen3, as Hugging Face has them."""

from typing import Any

from mtf_lib.exchange.hugging_face.blocks import (
    SLIDING,
    layer_count,
    layer_types,
    window_of,
    windowed_layers,
)
from mtf_lib.exchange.hugging_face.llama import Llama
from mtf_lib.exchange.hugging_face.rope import Bindings
from mtf_lib.exchange.settings import ForeignSettings, Gin
from mtf_lib.models.transformers.language_model import LanguageModel


class Qwen2(Llama):
    """A Llama with biases on queries, keys and values. Its later layers may have a window."""

    model_types: tuple[str, ...] = ("qwen2",)
    architecture = "Qwen2ForCausalLM"
    gin_file = "models/qwen2.gin"
    idle_settings = ("sliding_window", "use_mrope")

    def _windowed_layers(self, config: ForeignSettings) -> list[bool]:
        """Under `use_sliding_window`, the layers from `max_window_layers` on have a window."""
        has_window = config.get("use_sliding_window") and config.get("sliding_window", None)
        first = config.get("max_window_layers")
        numbers = range(layer_count(config))
        windowed = windowed_layers(config, [bool(has_window) and n >= first for n in numbers])
        if any(windowed) and not has_window:
            config.refuse("layer_types")
        return windowed

    def _attention_bias(self, config: ForeignSettings) -> bool | list[str]:
        return ["query", "key", "value"]

    def _own_bindings(self, config: ForeignSettings) -> Bindings:
        return {}

    def _own_config(self, model: LanguageModel) -> dict[str, Any]:
        """The settings of `config.json` that say which layers of `model` have a window."""
        types = layer_types(model.decoder)
        return {
            "use_sliding_window": SLIDING in types,
            "sliding_window": window_of(model.decoder),
            "max_window_layers": types.index(SLIDING) if SLIDING in types else len(types),
            "layer_types": types,
        }


class Qwen3(Qwen2):
    """Qwen2 without those biases, and with a norm on each head's queries and keys."""

    model_types = ("qwen3",)
    architecture = "Qwen3ForCausalLM"
    gin_file = "models/qwen3.gin"

    def _attention_bias(self, config: ForeignSettings) -> bool:
        return config.get("attention_bias")

    def _attention_settings(self, config: ForeignSettings) -> Bindings:
        return super()._attention_settings(config) | {"qk_norm": Gin("@RMSNorm()")}

    def _own_config(self, model: LanguageModel) -> dict[str, Any]:
        has_bias = bool(self._attention_of(model).use_bias)
        return super()._own_config(model) | {"attention_bias": has_bias}
