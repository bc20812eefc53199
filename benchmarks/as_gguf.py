"""A Llama of Hugging Face's with SmolLM2's tokenizer, as a float32 file for llama.cpp."""

import json
from pathlib import Path

import gguf
import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer


def _pairing_neighbours(matrix: np.ndarray, heads: int) -> np.ndarray:
    """Queries' or keys' weights for rotary positions that turn features 2i and 2i + 1."""
    by_half = matrix.reshape(heads, 2, -1, matrix.shape[-1])
    return by_half.swapaxes(1, 2).reshape(matrix.shape)


def _add_tokenizer(writer: gguf.GGUFWriter, name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special = set(tokenizer.all_special_tokens)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if x in special else kinds.NORMAL for x in tokens])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def write_gguf(name: str, path: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    _add_tokenizer(writer, name)
    their_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for tensor_name, tensor in model.named_parameters():
        value = tensor.detach().numpy()
        if "q_proj" in tensor_name:
            value = _pairing_neighbours(value, config.num_attention_heads)
        elif "k_proj" in tensor_name:
            value = _pairing_neighbours(value, config.num_key_value_heads)
        writer.add_tensor(their_names.get_name(tensor_name, [".weight"]), value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
