"""Turning the `hparams.json` of Tensor2Tensor's `transformer` into gin bindings."""

from typing import Any

from mtf_lib.exchange.settings import ForeignSettings, Gin, Recipe
from mtf_lib.system.errors import UserError

# Settings that change what the model computes, with the only value of each that we have.
_FIXED = {
    "ffn_layer": "dense_relu_dense",
    "norm_type": "layer",
    "prepend_mode": "none",
    "proximity_bias": False,
    "attention_variables_3d": False,
    "num_area_layers": 0,
    "causal_decoder_self_attention": True,
    "unidirectional_encoder": False,
    "hard_attention_k": 0,
    "position_features": "",
    "symbol_modality_skip_top": False,
    "split_targets_chunk_length": 0,
    "weight_dtype": "float32",
    "bottom": {},
    "top": {},
    "name": {},
}
_RESIDUALS = {("n", "da"): "PreNorm", ("none", "dan"): "PostNorm"}


def _residual(settings: ForeignSettings) -> str:
    """The name of our residual connection for their two sequences of letters."""
    before = settings.get("layer_preprocess_sequence", "n") or "none"
    after = settings.get("layer_postprocess_sequence", "da")
    for (pre, post), name in _RESIDUALS.items():
        if before == pre and after in (post, post.removeprefix("d")):
            return name
    settings.refuse("layer_preprocess_sequence")
    settings.refuse("layer_postprocess_sequence")
    return "PreNorm"


def _head_size(settings: ForeignSettings, name: str) -> int:
    """The size of one head, from the setting that may give that of all of them together."""
    total = settings.count(name if settings.get(name, 0) else "hidden_size")
    heads = settings.count("num_heads")
    if total % heads:
        raise UserError(f"{settings.path}: {heads} heads cannot share {total} channels.")
    return total // heads


def _layers(settings: ForeignSettings, name: str) -> int:
    return settings.count(name if settings.get(name, 0) else "num_hidden_layers")


def transformer_recipe(
    settings: ForeignSettings, has_encoder: bool, max_length: int | None
) -> Recipe:
    """The gin settings of the same model. `max_length` is the rows of any table of positions."""
    for name, value in _FIXED.items():
        settings.expect(name, value)
    model = "EncoderDecoder" if has_encoder else "LanguageModel"
    positions = settings.values.get("pos", "timing") or "none"
    if positions not in ("timing", "emb", "none"):
        settings.refuse("pos")
    is_all_shared = bool(settings.get("shared_embedding_and_softmax_weights", False))
    d_kv = _head_size(settings, "attention_key_channels")
    d_value = _head_size(settings, "attention_value_channels")
    scales = {"sqrt_depth": True, "none": False, "": False}
    bindings: dict[str, Any] = {
        "d_model": settings.count("hidden_size"),
        "d_ff": settings.count("filter_size"),
        "num_heads": settings.count("num_heads"),
        "d_kv": d_kv,
        "d_value": None if d_value == d_kv else d_value,
        "num_layers": _layers(settings, "num_decoder_layers"),
        "dropout_rate": settings.get("attention_dropout", 0.0),
        "FeedForward.dropout_rate": settings.get("relu_dropout", 0.0),
        "Block.dropout_rate": settings.get("layer_prepostprocess_dropout", 0.0),
        "Block.residual": Gin(f"@{_residual(settings)}()"),
        "LayerNorm.epsilon": settings.number("norm_epsilon", 1e-6),
        "label_smoothing": settings.get("label_smoothing", 0.0),
        "tie_output": is_all_shared,
        f"{model}.scale_embedding": settings.choice(
            "multiply_embedding_mode", scales, "sqrt_depth"
        ),
        f"{model}.learned_positions": positions == "emb",
    }
    if positions != "timing":
        bindings[f"{model}.sinusoids"] = None
    if max_length:
        bindings |= {"sequence_length": max_length, f"{model}.max_length": max_length}
    kinds = {"dot_product": False, "dot_product_relative": True}
    if settings.choice("self_attention_type", kinds, "dot_product"):
        bindings["SelfAttention.relative_vectors"] = Gin("@RelativeVectors()")
        bindings["RelativeVectors.max_distance"] = settings.count("max_relative_position")
    if has_encoder:
        bindings |= {
            "encoder/Stack.num_layers": _layers(settings, "num_encoder_layers"),
            "EncoderDecoder.share_embedding": is_all_shared
            or bool(settings.get("shared_embedding", False)),
            # Their vector for the target's language is the encoder's one type of token.
            "EncoderDecoder.token_types": int(
                bool(settings.get("use_target_space_embedding", True))
            ),
        }
    settings.check()
    return Recipe(
        "models/transformer.gin" if has_encoder else "models/transformer_lm.gin", bindings
    )
