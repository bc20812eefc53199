"""A small model of each Hugging Face family, with every weight random. They need PyTorch."""

import importlib

import numpy as np

VOCAB = 258
# Bytes begin with 0 and end with 1. Padding gets no gradient there, so it must be neither.
IDS = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
LLAMA = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
WIDE_HEADS = LLAMA | {"head_dim": 8}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 16, "beta_fast": 2.0, "beta_slow": 0.5}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
LONG_ROPE |= {"short_factor": [1.1, 1.7], "long_factor": [2.0, 9.0]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
GEMMA = WIDE_HEADS | {"sliding_window": 5, "query_pre_attn_scalar": 5}
DEEPSEEK = LLAMA | {"num_key_value_heads": 4, "num_hidden_layers": 3, "first_k_dense_replace": 1}
DEEPSEEK |= {"kv_lora_rank": 6, "q_lora_rank": 10, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6}
DEEPSEEK |= {"v_head_dim": 8, "moe_intermediate_size": 8, "n_routed_experts": 12}
DEEPSEEK |= {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "n_shared_experts": 2}
NEOX = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
NEOX |= {"num_attention_heads": 4, "max_position_embeddings": 64, "rotary_pct": 0.5}
NEO = {"hidden_size": 16, "num_layers": 2, "num_heads": 4, "window_size": 5}
NEO |= {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 64}
BERT = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
BERT |= {"num_attention_heads": 4, "max_position_embeddings": 64, "vocab_size": VOCAB + 1}
BERT |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

# By a name that begins with the model_type.
LANGUAGE_MODELS = {
    "llama": WIDE_HEADS,
    "llama-yarn": WIDE_HEADS | {"rope_parameters": YARN | {"truncate": False}},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 64}
    | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "qwen2": LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": WIDE_HEADS | {"rope_parameters": YARN, "tie_word_embeddings": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | {"num_hidden_layers": 3, "sliding_window_pattern": 2, "rope_local_base_freq": 20.0}
    | {"rope_theta": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "phi3": LLAMA | {"sliding_window": 5},
    "phi3-longrope": LLAMA
    | {"hidden_size": 32, "rope_parameters": LONG_ROPE}
    | {"original_max_position_embeddings": 48, "max_position_embeddings": 192},
    "gpt_neox": NEOX,
    "gpt_neox-sequential": NEOX | {"use_parallel_residual": False, "attention_bias": False},
    "gpt_neo": NEO,
    "mixtral": WIDE_HEADS | EXPERTS | {"sliding_window": 5},
    "qwen3_moe": WIDE_HEADS | EXPERTS | {"moe_intermediate_size": 8, "mlp_only_layers": [0]},
    "olmoe": LLAMA | EXPERTS | {"clip_qkv": 1.0},
    "deepseek_v3": DEEPSEEK | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    "deepseek_v3-plain": DEEPSEEK
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "v_head_dim": 12}
    | {"attention_bias": True, "first_k_dense_replace": 0, "num_hidden_layers": 1},
}


def random_model(transformers, name, settings, auto="AutoModelForCausalLM"):
    """No norm stays at 1, and no bias at 0, be it a parameter or a buffer."""
    torch = importlib.import_module("torch")
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(name.partition("-")[0], **IDS | settings)
    model = getattr(transformers, auto).from_config(config, attn_implementation="eager").eval()
    biases = [x for key, x in model.named_buffers() if "score_correction" in key]
    with torch.no_grad():
        for tensor in *model.parameters(), *biases:
            tensor += torch.randn_like(tensor) * 0.25
    return model


def load(transformers, folder, auto="AutoModelForCausalLM"):
    """Fails if any tensor is missing or left over."""
    model, info = getattr(transformers, auto).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    return model.eval()


def logits_of(model, rows):
    torch = importlib.import_module("torch")
    with torch.no_grad():
        return [model(torch.tensor([ids])).logits[0].numpy() for ids in rows]


def largest_difference(ours, theirs):
    return max(np.abs(a - b).max() for a, b in zip(ours, theirs, strict=True))


def random_rows(*lengths):
    draws = np.random.default_rng(0)
    return [draws.integers(3, VOCAB, length).tolist() for length in lengths]


def byte_ids(text):
    return [byte + 2 for byte in text.encode()]


def text_loss(model, text):
    """The mean cross-entropy of a document of bytes, as our trainer frames it."""
    torch = importlib.import_module("torch")
    ids = torch.tensor([0, *byte_ids(text), 1])
    return torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:])
