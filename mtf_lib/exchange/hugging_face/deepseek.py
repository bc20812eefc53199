"""DeepSeek-V3, as Hugging Face has it."""

import math
from typing import Any

from mtf_lib.exchange.hugging_face.blocks import BlockKind, has_sublayer, layer_count
from mtf_lib.exchange.hugging_face.family import first_of
from mtf_lib.exchange.hugging_face.layer_links import linear_links, norm_links
from mtf_lib.exchange.hugging_face.llama import feed_forward_links
from mtf_lib.exchange.hugging_face.mixtral import WithExperts
from mtf_lib.exchange.hugging_face.rope import Bindings, Rope, rope_scaling
from mtf_lib.exchange.links import VECTOR, Link, Links
from mtf_lib.exchange.settings import ForeignSettings, Gin
from mtf_lib.layers.attention.latent import LatentAttention
from mtf_lib.layers.attention.long_context import YaRN, yarn_magnitude
from mtf_lib.models.transformers.language_model import LanguageModel
from mtf_lib.moe.layer import MixtureOfExperts


def _scaling_config(attention: LatentAttention) -> dict[str, Any] | None:
    """The value of `rope_scaling`, in which YaRN also gives the scale of all the logits."""
    config = rope_scaling(attention.rotary)
    scaling = attention.rotary.scaling
    if config and isinstance(scaling, YaRN) and scaling.factor > 1 and attention.logit_scale:
        gain = math.sqrt(attention.logit_scale * math.sqrt(attention.d_kv + attention.d_rotary))
        per_strength = yarn_magnitude(scaling.factor) - 1
        config["mscale_all_dim"] = round((gain - 1) / per_strength, 12)
        config["mscale"] = round((gain * scaling.amplitude - 1) / per_strength, 12)
    return config


class DeepSeekV3(WithExperts):
    """Latent attention, a few dense layers, and then grouped experts beside shared ones."""

    model_types = ("deepseek_v3",)
    architecture = "DeepseekV3ForCausalLM"
    gin_file = "parts/deepseek.gin"
    # Its published configs name code of their own, in whose place transformers has a class.
    idle_settings = (
        *("auto_map", "pretraining_tp", "ep_size", "qk_head_dim", "aux_loss_alpha", "seq_aux"),
        *("num_nextn_predict_layers", "num_mtp_layers"),
    )
    count_setting = "n_routed_experts"
    width_setting = "moe_intermediate_size"
    router = "GroupedTopK"

    def idle_patterns(self, config: ForeignSettings) -> tuple[str, ...]:
        """The idle tensors, with those of the extra layer that predicts further tokens."""
        return (*self.idle_tensors, f"model.layers.{layer_count(config)}.*")

    def _rotary_bindings(self, config: ForeignSettings) -> Bindings:
        """The gin bindings of the rotary positions, which by default pair neighbouring features."""
        pairs_neighbours = bool(config.get("rope_interleave", False))
        return super()._rotary_bindings(config) | {"Rotary.pair_neighbours": pairs_neighbours}

    def _sparse_layers(self, config: ForeignSettings) -> list[bool]:
        """The layers of a `config.json` have experts from `first_k_dense_replace` on."""
        config.expect("moe_layer_freq", 1)
        return [n >= config.get("first_k_dense_replace") for n in range(layer_count(config))]

    def _block_kinds(self, config: ForeignSettings) -> list[BlockKind]:
        return [x._replace(attention="LatentAttention") for x in super()._block_kinds(config)]

    def _attention_settings(self, config: ForeignSettings) -> Bindings:
        """The arguments of `LatentAttention`, from a `config.json`."""
        num_heads = config.count("num_attention_heads")
        if config.count("num_key_value_heads", num_heads) != num_heads:
            config.refuse("num_key_value_heads")
        d_kv = config.count("qk_nope_head_dim")
        d_rotary = config.count("qk_rope_head_dim")
        rope = Rope.of(config)
        strength = rope.settings.get("mscale_all_dim", 0) if rope.kind == "yarn" else 0
        has_query_latent = config.get("q_lora_rank", None) is not None
        return {
            "d_rotary": d_rotary,
            "d_value": config.count("v_head_dim"),
            "d_latent": config.count("kv_lora_rank"),
            "d_query_latent": config.count("q_lora_rank") if has_query_latent else None,
            "logit_scale": (d_kv + d_rotary) ** -0.5 * yarn_magnitude(rope.factor, strength) ** 2,
            "use_bias": self._attention_bias(config),
            "dropout_rate": config.get("attention_dropout", 0) or Gin("%dropout_rate"),
        }

    def _router_settings(self, config: ForeignSettings) -> Bindings:
        """The arguments of `GroupedTopK`.

        As in `transformers`, fine-tuning leaves its bias fixed.
        """
        config.expect("scoring_func", "sigmoid")
        config.expect("topk_method", "noaux_tc")
        return super()._router_settings(config) | {
            "num_groups": config.count("n_group"),
            "best_groups": config.count("topk_group"),
            "gate_scale": config.number("routed_scaling_factor"),
            "bias_rate": 0.0,
        }

    def _own_bindings(self, config: ForeignSettings) -> Bindings:
        """The gin bindings of routed and shared experts, and the size of a head's plain part."""
        shared_size = config.count("n_shared_experts") * config.count(self.width_setting)
        return super()._own_bindings(config) | {
            "d_kv": config.count("qk_nope_head_dim"),
            "shared/FeedForward.d_ff": shared_size,
        }

    def _block_links(self, ours: str, theirs: str, model: LanguageModel) -> Links:
        """Maps the variables that a block may have, with its latents and its shared experts."""
        attention = f"{theirs}.self_attn"
        query = "q_b_proj" if self._attention_of(model).d_query_latent else "q_proj"
        bias = Link(f"{theirs}.mlp.gate.e_score_correction_bias", VECTOR)
        return super()._block_links(ours, theirs, model) | {
            **linear_links(f"{ours}/attention/query_latent", f"{attention}.q_a_proj"),
            **norm_links(f"{ours}/attention/query_norm", f"{attention}.q_a_layernorm"),
            **linear_links(f"{ours}/attention/query", f"{attention}.{query}"),
            **linear_links(f"{ours}/attention/latent", f"{attention}.kv_a_proj_with_mqa"),
            **norm_links(f"{ours}/attention/latent_norm", f"{attention}.kv_a_layernorm"),
            **linear_links(f"{ours}/attention/key_value", f"{attention}.kv_b_proj"),
            **feed_forward_links(f"{ours}/feed_forward/shared", f"{theirs}.mlp.shared_experts"),
            f"{ours}/feed_forward/router/bias": bias,
        }

    def _attention_of(self, model: LanguageModel) -> LatentAttention:
        return first_of(model.decoder, LatentAttention)

    def _own_config(self, model: LanguageModel) -> dict[str, Any]:
        """The settings of `config.json` for the latent attention and the routing of `model`."""
        attention = self._attention_of(model)
        layer = first_of(model.decoder, MixtureOfExperts)
        is_sparse = [has_sublayer(block, MixtureOfExperts) for block in model.decoder.layers]
        shared_size = getattr(layer.shared, "d_ff", 0)
        return super()._own_config(model) | {
            "head_dim": attention.d_rotary,
            "qk_nope_head_dim": attention.d_kv,
            "qk_rope_head_dim": attention.d_rotary,
            "v_head_dim": attention.d_value,
            "kv_lora_rank": attention.d_latent,
            "q_lora_rank": attention.d_query_latent,
            "rope_interleave": attention.rotary.pair_neighbours,
            "rope_scaling": _scaling_config(attention),
            "first_k_dense_replace": is_sparse.count(False),
            "n_shared_experts": max(shared_size // layer.experts.hidden_size, 1),
            "n_group": getattr(layer.router, "num_groups", 1),
            "topk_group": getattr(layer.router, "best_groups", 1),
            "routed_scaling_factor": float(getattr(layer.router, "gate_scale", 1)),
            "num_nextn_predict_layers": 0,
        }
