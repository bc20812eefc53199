"""T5 1.0 and 1.1, Flan-T5 and Switch Transformers, as Hugging Face has them."""

from collections.abc import Collection
from typing import Any

from mtf_lib.exchange.hugging_face.blocks import has_sublayer
from mtf_lib.exchange.hugging_face.family import (
    ACTIVATIONS,
    OUTPUT,
    Family,
    first_of,
    their_activation,
)
from mtf_lib.exchange.links import ALL_BUT_LAST, EXPERT, VECTOR, Link, Links
from mtf_lib.exchange.settings import ForeignSettings, Gin, Recipe
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.attention.relative import RelativePositions
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.stack import MAX_LAYERS, Stack
from mtf_lib.models.transformers.encoder_decoder import EncoderDecoder
from mtf_lib.models.transformers.transformer import Transformer
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.system.progress import log

_ENCODER_TABLE = "encoder.embed_tokens.weight"
_DECODER_TABLE = "decoder.embed_tokens.weight"
# An expert with this capacity drops no token of any row that a model is likely to read.
_LONGEST_ROW = 4096
# Our names for sublayers and for their matrices, and theirs.
_ATTENTION = {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}
_MATRICES = {"query": "q", "key": "k", "value": "v", "output": "o"}
# Each value of their feed_forward_proj, and our (activation, gated) for it.
_FEED_FORWARD_PROJ = {name: (ours, False) for name, ours in ACTIVATIONS.items()}
_FEED_FORWARD_PROJ |= {f"gated-{name}": (ours, True) for name, ours in ACTIVATIONS.items()}
_FEED_FORWARD_PROJ["gated-gelu"] = "gelu", True


def _has_experts_by_block(stack: Stack) -> list[bool]:
    """For each block of the stack, whether it holds a mixture of experts."""
    return [has_sublayer(block, MixtureOfExperts) for block in stack.layers]


def _attention_links(ours: str, theirs: str) -> Links:
    """Maps an attention layer's four matrices to the Hugging Face tensors that hold them.

    `ours` and `theirs` are the layer's names here and in Hugging Face's checkpoint.
    """
    links = {}
    for name, their_name in _MATRICES.items():
        inputs = ALL_BUT_LAST if name == "output" else 1
        links[f"{ours}/{name}"] = Link(f"{theirs}.{their_name}.weight", inputs, transposed=True)
    return links


def _feed_forward_links(ours: str, theirs: str, gated: bool) -> Links:
    """Maps a feed-forward layer's matrices to the Hugging Face tensors that hold them.

    `ours` and `theirs` are the layer's names here and in Hugging Face's checkpoint.
    """
    names = {"gate": "wi_0", "input": "wi_1"} if gated else {"input": "wi"}
    return {
        f"{ours}/{name}": Link(f"{theirs}.{their_name}.weight", transposed=True)
        for name, their_name in (names | {"output": "wo"}).items()
    }


def _switch_blocks(config: ForeignSettings, side: str, num_layers: int) -> Gin:
    """The repeating pattern of dense and sparse blocks in a Switch Transformer's stack.

    One block in every `step` has experts: the second, or each block if `step` is 1. `side` is
    "encoder" or "decoder". The result is gin's text for the list of blocks.
    """
    num_sparse = config.get(f"num_sparse_{side}_layers")
    step = config.get(f"{side}_sparse_step", num_layers // num_sparse if num_sparse else num_layers)
    period = max(min(step, num_layers, MAX_LAYERS), 1)
    blocks = [
        f"@{side}/sparse/Block()" if number == 1 or step == 1 else "@Block()"
        for number in range(period)
    ]
    return Gin(f"[{', '.join(blocks)}]")


class T5(Family):
    """T5, mT5 and the models that were tuned from them."""

    model_types: tuple[str, ...] = ("t5", "mt5")
    has_encoder = True
    embedding = "shared.weight"
    tied_tensors = (_ENCODER_TABLE, _DECODER_TABLE, OUTPUT)
    idle_tensors = (embedding, "*.EncDecAttention.relative_attention_bias.weight")
    idle_settings: tuple[str, ...] = (
        "n_positions",
        "output_past",
        "classifier_dropout",
        "is_encoder_decoder",
        "is_decoder",
    )

    def _feed_forward_bindings(self, config: ForeignSettings) -> dict[str, Any]:
        """The values of the gin macros `activation` and `gated`, from a T5's `config.json`."""
        activation, gated = config.choice("feed_forward_proj", _FEED_FORWARD_PROJ)
        if config.get("dense_act_fn", None):
            activation = config.choice("dense_act_fn", ACTIVATIONS)
        return {"activation": activation, "gated": config.get("is_gated_act", gated)}

    def _scales_output(self, config: ForeignSettings) -> bool:
        """Whether the decoder's output is divided by sqrt(d_model) before the logits.

        In a T5's config, tie_word_embeddings decides only this. An mT5 never scales.
        """
        scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings"))
        return scaled and config.get("model_type") != "mt5"

    def ties_tensors(self, config: ForeignSettings) -> bool:
        """Whether the shared embedding stands in for embedding or output matrices left unsaved.

        In a T5's checkpoint it always does, whatever the config says.
        """
        return True

    def warn(self, config: ForeignSettings) -> None:
        """Warns of an mT5 whose output was scaled by the `transformers` that saved it."""
        is_from_version_4 = str(config.get("transformers_version", "")).startswith("4.")
        is_tied = config.values.get("tie_word_embeddings")
        if config.get("model_type") == "mt5" and is_from_version_4 and is_tied:
            log.warning(
                "transformers 4, which saved this mT5, scaled its tied output. Version 5 does not, "
                "and nor does this import. To scale it, give --gin_param with "
                "EncoderDecoder.tie_output=True and EncoderDecoder.scale_tied_output=True."
            )

    def recipe(self, config: ForeignSettings, tensors: Collection[str]) -> Recipe:
        """Translates a T5's `config.json` into the gin file and bindings of the same model.

        `tensors` are the names in its checkpoint, which show whether it has an output matrix of its
        own.
        """
        config.expect("add_cross_attention", False)
        scaled = self._scales_output(config)
        num_layers = config.count("num_layers")
        bindings = {name: config.count(name) for name in ("d_model", "d_ff", "d_kv", "num_heads")}
        return Recipe(
            "models/t5.gin",
            {
                **bindings,
                **self._feed_forward_bindings(config),
                "num_layers": num_layers,
                "decoder/Stack.num_layers": config.count("num_decoder_layers", num_layers),
                "dropout_rate": config.get("dropout_rate"),
                "RMSNorm.epsilon": config.get("layer_norm_epsilon"),
                "RelativePositions.num_buckets": config.get("relative_attention_num_buckets"),
                "RelativePositions.max_distance": config.get("relative_attention_max_distance"),
                "EncoderDecoder.tie_output": scaled or OUTPUT not in tensors,
                "EncoderDecoder.scale_tied_output": scaled or OUTPUT in tensors,
            },
        )

    def _last_sublayer_links(self, ours: str, theirs: str, layer: Any) -> Links:
        """Maps the weights of a block's feed-forward `layer` to their Hugging Face tensors.

        `ours` and `theirs` are the sublayer's names here and in Hugging Face's checkpoint.
        """
        gated = getattr(layer, "gated", False)
        return _feed_forward_links(ours, f"{theirs}.DenseReluDense", gated)

    def links(self, model: EncoderDecoder) -> Links:
        """Maps each variable that `model` may have, by name, to its Hugging Face tensor."""
        links = {
            "embedding": Link(
                self.embedding if model.share_embedding else _DECODER_TABLE, by_token=True
            ),
            "encoder/embedding": Link(_ENCODER_TABLE, by_token=True),
            "output": Link(OUTPUT, by_token=True),
        }
        for side, stack in ("encoder", model.encoder), ("decoder", model.decoder):
            links[f"{side}/final_norm/scale"] = Link(f"{side}.final_layer_norm.weight", VECTOR)
            links[f"{side}/relative_positions"] = Link(
                f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
            )
            for number, block in enumerate(stack.layers):
                for position, (name, layer) in enumerate(block.sublayers):
                    ours = f"{side}/block_{number}/{name}"
                    theirs = f"{side}.block.{number}.layer.{position}"
                    links[f"{ours}/norm/scale"] = Link(f"{theirs}.layer_norm.weight", VECTOR)
                    if name in _ATTENTION:
                        links |= _attention_links(ours, f"{theirs}.{_ATTENTION[name]}")
                    else:
                        links |= self._last_sublayer_links(ours, theirs, layer)
        return links

    def _feed_forward_config(self, model: EncoderDecoder) -> dict[str, Any]:
        """The part of `config.json` that names the architecture and its feed-forward layers."""
        layer = first_of(model.encoder, FeedForward)
        activation = their_activation(layer.activation)
        form = (layer.activation, layer.gated)
        matches = [name for name, their_form in _FEED_FORWARD_PROJ.items() if their_form == form]
        projection = matches[0] if matches else f"gated-{activation}"
        return {
            "architectures": ["T5ForConditionalGeneration"],
            "model_type": "t5",
            "d_ff": layer.d_ff,
            "feed_forward_proj": projection,
            "dense_act_fn": activation,
        }

    def config(self, model: EncoderDecoder) -> dict[str, Any]:
        """The values of the `config.json` that comes nearest to `model`."""
        attention = first_of(model.encoder, SelfAttention)
        block = model.encoder.layers[0]
        relative = attention.relative or RelativePositions()
        return self._feed_forward_config(model) | {
            "is_encoder_decoder": True,
            "d_model": model.d_model,
            "d_kv": attention.d_kv,
            "num_heads": attention.num_heads,
            "num_layers": model.encoder.num_layers,
            "num_decoder_layers": model.decoder.num_layers,
            "dropout_rate": block.dropout_rate,
            "layer_norm_epsilon": getattr(block.norm, "epsilon", None),
            "relative_attention_num_buckets": relative.num_buckets,
            "relative_attention_max_distance": relative.max_distance,
            "tie_word_embeddings": model.tie_output and model.scale_tied_output,
        }

    def resembles(self, model: Transformer) -> bool:
        """Whether to try exporting `model` as a T5, which is so for any encoder-decoder."""
        return isinstance(model, EncoderDecoder)


class SwitchTransformers(T5):
    """Switch Transformers: T5 with a mixture of experts in some of its blocks."""

    model_types: tuple[str, ...] = ("switch_transformers",)
    idle_settings: tuple[str, ...] = (
        *T5.idle_settings,
        "add_router_probs",
        "router_dtype",
        "expert_capacity",
        "router_ignore_padding_tokens",
        "router_type",
        "batch_prioritized_routing",
        "num_selected_experts",
    )

    def _feed_forward_bindings(self, config: ForeignSettings) -> dict[str, Any]:
        """The gin macro `activation`, from `config.json`. Refuses gated feed-forward layers."""
        config.expect("is_gated_act", False)
        config.ignore(["feed_forward_proj"])
        return {"activation": config.choice("dense_act_fn", ACTIVATIONS)}

    def _scales_output(self, config: ForeignSettings) -> bool:
        """Whether the decoder's output is scaled before the logits, as it is when tied."""
        return config.get("tie_word_embeddings")

    def ties_tensors(self, config: ForeignSettings) -> bool:
        """Whether the shared embedding stands in for embedding or output matrices left unsaved.

        Unlike in a T5, the config decides.
        """
        return config.get("tie_word_embeddings")

    def warn(self, config: ForeignSettings) -> None:
        """Warns of settings of routing that are not carried over."""
        capacity = config.count("expert_capacity")
        if capacity < _LONGEST_ROW:
            log.warning(
                "expert_capacity is not carried over: transformers drops a token that an expert "
                "gets after %s others of its row, and evaluation and decoding here drop none.",
                capacity,
            )
        dtype = config.get("router_dtype", "float32")
        if dtype != "float32":
            log.warning("router_dtype = %r is not carried over: routers here use float32.", dtype)

    def recipe(self, config: ForeignSettings, tensors: Collection[str]) -> Recipe:
        """Translates a Switch Transformer's `config.json` into a gin file and bindings.

        They are T5's, with those of the experts and of the blocks that hold them. `tensors` are the
        names in its checkpoint, which show which embeddings are shared.
        """
        config.expect("router_bias", False)
        bindings = super().recipe(config, tensors).bindings | {
            "num_experts": config.count("num_experts"),
            "Switch.jitter": config.get("router_jitter_noise"),
            "Switch.balance_loss": config.get("router_aux_loss_coef"),
            "Switch.z_loss": config.get("router_z_loss_coef"),
        }
        has_table_per_stack = _ENCODER_TABLE in tensors or _DECODER_TABLE in tensors
        # Untied, each stack has a table of its own from version 5 of transformers on.
        if has_table_per_stack and not self.ties_tensors(config):
            bindings["EncoderDecoder.share_embedding"] = False
        for side in "encoder", "decoder":
            num_layers = bindings["decoder/Stack.num_layers" if side == "decoder" else "num_layers"]
            bindings[f"{side}/Stack.block"] = _switch_blocks(config, side, num_layers)
        return Recipe("models/t5_switch.gin", bindings)

    def _last_sublayer_links(self, ours: str, theirs: str, layer: Any) -> Links:
        """Maps a dense feed-forward `layer`, or a router and experts, to Hugging Face's tensors.

        `ours` and `theirs` are the sublayer's names here and in Hugging Face's checkpoint.
        """
        if not isinstance(layer, MixtureOfExperts):
            return _feed_forward_links(ours, f"{theirs}.mlp", gated=False)
        links = _feed_forward_links(
            f"{ours}/experts", f"{theirs}.mlp.experts.expert_{EXPERT}", gated=False
        )
        return links | {
            f"{ours}/router/scores": Link(f"{theirs}.mlp.router.classifier.weight", transposed=True)
        }

    def _feed_forward_config(self, model: EncoderDecoder) -> dict[str, Any]:
        """The part of `config.json` that names the architecture and its experts."""
        sparse_stack = model.encoder if any(_has_experts_by_block(model.encoder)) else model.decoder
        layer = first_of(sparse_stack, MixtureOfExperts)
        return {
            "architectures": ["SwitchTransformersForConditionalGeneration"],
            "model_type": "switch_transformers",
            "d_ff": layer.experts.hidden_size,
            "dense_act_fn": their_activation(layer.experts.activation),
            "num_experts": layer.num_experts,
            "expert_capacity": max(model.max_length, _LONGEST_ROW),
            "num_sparse_encoder_layers": sum(_has_experts_by_block(model.encoder)),
            "num_sparse_decoder_layers": sum(_has_experts_by_block(model.decoder)),
        }

    def embedding_copies(self, model: EncoderDecoder) -> list[str]:
        """The Hugging Face tensors that an export must fill with copies of the token embedding.

        Their `tie_word_embeddings` both ties and scales the output, so a model that does not do
        both is exported with untied tensors.
        """
        if model.tie_output and model.scale_tied_output:
            return []
        tables = [_ENCODER_TABLE, _DECODER_TABLE] if model.share_embedding else [self.embedding]
        return [*tables, OUTPUT] if model.tie_output else tables

    def resembles(self, model: Transformer) -> bool:
        """Whether to try exporting `model` as this family: an encoder-decoder with experts."""
        return isinstance(model, EncoderDecoder) and any(
            _has_experts_by_block(model.encoder) + _has_experts_by_block(model.decoder)
        )
