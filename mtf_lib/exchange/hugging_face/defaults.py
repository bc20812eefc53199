"""What `transformers` takes for a setting that a `config.json` leaves out."""

from collections.abc import Mapping
from typing import Any

from mtf_lib.exchange.settings import ForeignSettings

_T5 = {
    "vocab_size": 32128,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_layers": 6,
    "num_heads": 8,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "dropout_rate": 0.1,
    "layer_norm_epsilon": 1e-6,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "attention_dropout": 0.0,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}
# By model_type. A setting that follows from others, such as head_dim, is its family's to work out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "t5": {**_T5, "feed_forward_proj": "relu"},
    "mt5": {
        **_T5,
        "vocab_size": 250112,
        "d_ff": 1024,
        "num_layers": 8,
        "num_heads": 6,
        "feed_forward_proj": "gated-gelu",
    },
    "switch_transformers": {
        **_T5,
        "d_model": 768,
        "num_layers": 12,
        "num_decoder_layers": 12,
        "num_heads": 12,
        "dense_act_fn": "relu",
        "num_experts": 8,
        "expert_capacity": 64,
        "num_sparse_encoder_layers": 3,
        "num_sparse_decoder_layers": 3,
        "router_jitter_noise": 0.01,
        "router_aux_loss_coef": 0.001,
        "router_z_loss_coef": 0.001,
    },
    "gpt2": {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
        "eos_token_id": 50256,
    },
    "llama": {**_LLAMA, "attention_bias": False, "mlp_bias": False},
    "mistral": {
        **_LLAMA,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "resnet": {
        "num_channels": 3,
        "embedding_size": 64,
        "hidden_sizes": [256, 512, 1024, 2048],
        "depths": [3, 4, 6, 3],
        "layer_type": "bottleneck",
    },
}

_SWITCH_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
}
# By model_type: second names for settings. Where a config has both, the second name wins.
ALIASES = {
    "t5": {**_SWITCH_ALIASES, "head_dim": "d_kv"},
    "mt5": {**_SWITCH_ALIASES, "head_dim": "d_kv"},
    "switch_transformers": _SWITCH_ALIASES,
    "gpt2": {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
}


def config_settings(path: str, values: Mapping[str, Any]) -> ForeignSettings:
    """The values of a `config.json`, with the defaults and aliases of its model_type.

    The result records which settings are read. `path` names the file in messages.
    """
    model_type = str(values.get("model_type"))
    resolved = dict(values)
    for alias, name in ALIASES.get(model_type, {}).items():
        if alias in resolved:
            resolved[name] = resolved.pop(alias)
    return ForeignSettings(path, resolved, DEFAULTS.get(model_type, {}))
