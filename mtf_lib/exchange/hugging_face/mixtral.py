"""Llamas with experts, as Hugging Face has them: Mixtral, Qwen3-MoE and OLMoE."""

from typing import Any

from mtf_lib.exchange.hugging_face.blocks import BlockKind, has_sublayer, layer_count, window_of
from mtf_lib.exchange.hugging_face.family import first_of, their_activation
from mtf_lib.exchange.hugging_face.llama import GATED_MATRICES, Llama
from mtf_lib.exchange.hugging_face.rope import Bindings
from mtf_lib.exchange.links import EXPERT, Link, Links
from mtf_lib.exchange.settings import ForeignSettings, Gin
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.models.transformers.language_model import LanguageModel
from mtf_lib.moe.layer import MixtureOfExperts


class WithExperts(Llama):
    """The base of the families that send each token to its best experts, and drop none."""

    idle_settings: tuple[str, ...] = ("router_aux_loss_coef", "sliding_window")
    # Their names for the layer, for each expert's matrices, and for two settings.
    module = "mlp"
    expert_matrices = GATED_MATRICES
    count_setting = "num_experts"
    width_setting = "intermediate_size"
    router = "TopK"

    def _sparse_layers(self, config: ForeignSettings) -> list[bool]:
        """For each layer of the model in a `config.json`, whether it has experts."""
        return [True] * layer_count(config)

    def _block_kinds(self, config: ForeignSettings) -> list[BlockKind]:
        """The classes of attention and of feed-forward layer in each block of a `config.json`."""
        pairs = zip(super()._block_kinds(config), self._sparse_layers(config), strict=True)
        return [
            kind._replace(feed_forward="MixtureOfExperts") if is_sparse else kind
            for kind, is_sparse in pairs
        ]

    def _router_settings(self, config: ForeignSettings) -> Bindings:
        """The arguments of the router. As in `transformers`, a balance loss must be asked for."""
        has_loss = config.get("output_router_logits", False)
        return {
            "k": config.count("num_experts_per_tok"),
            "normalize": bool(config.get("norm_topk_prob", False)),
            "balance_loss": config.get("router_aux_loss_coef", 0.0) if has_loss else 0.0,
            "z_loss": 0.0,
        }

    def _own_bindings(self, config: ForeignSettings) -> Bindings:
        """The gin bindings of the experts and their router, from a `config.json`."""
        return {
            "num_experts": config.count(self.count_setting),
            "expert_hidden_size": config.count(self.width_setting),
            **{f"{self.router}.{name}": x for name, x in self._router_settings(config).items()},
        }

    def _block_links(self, ours: str, theirs: str, model: LanguageModel) -> Links:
        """Maps a block's variables as in a Llama, and those of its router and its experts."""
        links = super()._block_links(ours, theirs, model)
        layer = f"{theirs}.{self.module}"
        links[f"{ours}/feed_forward/router/scores"] = Link(f"{layer}.gate.weight", transposed=True)
        for name, their_name in self.expert_matrices.items():
            tensor = f"{layer}.experts.{EXPERT}.{their_name}.weight"
            links[f"{ours}/feed_forward/experts/{name}"] = Link(tensor, transposed=True)
        return links

    def _feed_forward_config(self, model: LanguageModel) -> dict[str, Any]:
        """The settings of `config.json` for the experts of `model`, and for any dense layers."""
        layer = first_of(model.decoder, MixtureOfExperts)
        dense = (x.d_ff for x in model.decoder.sublayers if isinstance(x, FeedForward))
        return {
            "intermediate_size": next(dense, layer.experts.hidden_size),
            self.width_setting: layer.experts.hidden_size,
            "hidden_act": their_activation(layer.experts.activation),
            self.count_setting: layer.num_experts,
            "num_experts_per_tok": getattr(layer.router, "k", 1),
        }

    def _own_config(self, model: LanguageModel) -> dict[str, Any]:
        """The settings of `config.json` for attention's biases and the router's gates."""
        router = first_of(model.decoder, MixtureOfExperts).router
        return {
            "attention_bias": bool(self._attention_of(model).use_bias),
            "norm_topk_prob": getattr(router, "normalizes", False),
        }


class Mixtral(WithExperts):
    """A Mistral with experts in every layer, whose gates add up to 1."""

    model_types = ("mixtral",)
    architecture = "MixtralForCausalLM"
    gin_file = "models/mixtral.gin"
    module = "block_sparse_moe"
    expert_matrices = {"gate": "w1", "input": "w3", "output": "w2"}  # noqa: RUF012
    count_setting = "num_local_experts"

    def _windowed_layers(self, config: ForeignSettings) -> list[bool]:
        """All the layers of a `config.json` have a window, unless `sliding_window` is null."""
        return [config.get("sliding_window", None) is not None] * layer_count(config)

    def _attention_bias(self, config: ForeignSettings) -> bool:
        return False

    def _router_settings(self, config: ForeignSettings) -> Bindings:
        """The arguments of the router. Any noise for training is reported as not carried over."""
        if not config.values.get("router_jitter_noise"):
            config.ignore(["router_jitter_noise"])
        return super()._router_settings(config) | {"normalize": True}

    def _own_config(self, model: LanguageModel) -> dict[str, Any]:
        return {"sliding_window": window_of(model.decoder)}


class Qwen3MoE(WithExperts):
    """Qwen3 with experts in some of its layers, or all."""

    model_types = ("qwen3_moe",)
    architecture = "Qwen3MoeForCausalLM"
    gin_file = "models/qwen3_moe.gin"
    idle_settings = (*WithExperts.idle_settings, "max_window_layers")
    width_setting = "moe_intermediate_size"

    def _windowed_layers(self, config: ForeignSettings) -> list[bool]:
        """Under `use_sliding_window`, all the layers of a `config.json` have a window."""
        has_window = config.get("use_sliding_window") and config.get("sliding_window", None)
        return [bool(has_window)] * layer_count(config)

    def _sparse_layers(self, config: ForeignSettings) -> list[bool]:
        """Every `decoder_sparse_step`-th layer has experts, unless `mlp_only_layers` lists it."""
        step = config.count("decoder_sparse_step")
        dense = config.get("mlp_only_layers", [])
        if not isinstance(dense, list):
            config.refuse("mlp_only_layers")
            dense = []
        return [(n + 1) % step == 0 and n not in dense for n in range(layer_count(config))]

    def _attention_settings(self, config: ForeignSettings) -> Bindings:
        return super()._attention_settings(config) | {"qk_norm": Gin("@RMSNorm()")}

    def _own_config(self, model: LanguageModel) -> dict[str, Any]:
        """The settings of `config.json` for the window of `model`, and for its dense layers."""
        blocks = enumerate(model.decoder.layers)
        window = window_of(model.decoder)
        return super()._own_config(model) | {
            "use_sliding_window": window is not None,
            "sliding_window": window,
            "mlp_only_layers": [n for n, x in blocks if not has_sublayer(x, MixtureOfExperts)],
        }


class OLMoE(WithExperts):
    """Experts in every layer, and one norm across all the heads' queries, and one for keys."""

    model_types = ("olmoe",)
    architecture = "OlmoeForCausalLM"
    gin_file = "models/olmoe.gin"

    def _attention_settings(self, config: ForeignSettings) -> Bindings:
        """The arguments of every attention layer, with OLMoE's norms and clipping."""
        return super()._attention_settings(config) | {
            "qk_norm": Gin("@RMSNorm()"),
            "qk_norm_across_heads": True,
            "clip_qkv": config.number("clip_qkv", None),
        }

    def _own_config(self, model: LanguageModel) -> dict[str, Any]:
        """The settings of `config.json` for clipping. Its heads must add up to `d_model`."""
        attention = self._attention_of(model)
        return super()._own_config(model) | {
            "clip_qkv": attention.clip_qkv and float(attention.clip_qkv),
            "head_dim": model.d_model // attention.num_heads,
        }
