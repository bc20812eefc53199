"""Phi-3, as Hugging Face has it."""

from typing import Any

from mtf_lib.exchange.hugging_face.layer_links import linear_links
from mtf_lib.exchange.hugging_face.llama import Mistral
from mtf_lib.exchange.hugging_face.rope import Bindings, Rope
from mtf_lib.exchange.links import Links, Part
from mtf_lib.exchange.settings import ForeignSettings
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.models.transformers.language_model import LanguageModel


class Phi3(Mistral):
    """A Mistral that stores its projections joined, and may turn only a part of each head."""

    model_types = ("phi3",)
    architecture = "Phi3ForCausalLM"
    gin_file = "models/phi3.gin"
    # Its published configs name code of their own, in whose place transformers has a class.
    idle_settings = ("auto_map", "attention_bias", "original_max_position_embeddings")

    def _rotary_bindings(self, config: ForeignSettings) -> Bindings:
        """The gin bindings of the rotary positions. Here 'su' and 'yarn' both mean LongRoPE."""
        rope = Rope.of(config)
        if rope.kind in ("su", "yarn"):
            rope.kind = "longrope"
        if rope.kind not in ("default", "longrope"):
            config.refuse(rope.name)
        return rope.bindings(fraction=config.number("partial_rotary_factor", 1.0))

    def _own_bindings(self, config: ForeignSettings) -> Bindings:
        """The dropout of the residuals.

        Another for the embedding is reported as not carried over.
        """
        rate = config.get("resid_pdrop")
        if config.values.get("embd_pdrop", 0) == rate:
            config.ignore(["embd_pdrop"])
        return {"Block.dropout_rate": rate}

    def _block_links(self, ours: str, theirs: str, model: LanguageModel) -> Links:
        """Maps a block's variables.

        One tensor joins query, key and value, and one gate and input.
        """
        links = super()._block_links(ours, theirs, model)
        attention = self._attention_of(model)
        kv_heads = attention.num_kv_heads or attention.num_heads
        for index, name in enumerate(("query", "key", "value")):
            part = Part(index, (attention.num_heads, kv_heads, kv_heads))
            links |= linear_links(
                f"{ours}/attention/{name}", f"{theirs}.self_attn.qkv_proj", part=part
            )
        for index, name in enumerate(("gate", "input")):
            part = Part(index, (1, 1))
            links |= linear_links(
                f"{ours}/feed_forward/{name}", f"{theirs}.mlp.gate_up_proj", part=part
            )
        return links

    def _own_config(self, model: LanguageModel) -> dict[str, Any]:
        """The settings of `config.json` for the window and the rotary positions of `model`."""
        rotary = self._attention_of(model).rotary or Rotary()
        original_length = getattr(rotary.scaling, "original_length", model.max_length)
        return super()._own_config(model) | {
            "partial_rotary_factor": float(rotary.fraction),
            "original_max_position_embeddings": original_length,
            "resid_pdrop": model.decoder.layers[0].dropout_rate,
        }
