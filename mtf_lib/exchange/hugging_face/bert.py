"""BERT and RoBERTa, as Hugging Face has them, with the head for masks, sequences or words."""

import re
from collections.abc import Collection
from typing import Any

from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.exchange.hugging_face.class_names import class_names
from mtf_lib.exchange.hugging_face.family import (
    ACTIVATIONS,
    Family,
    first_of,
    same_or_own,
    their_activation,
)
from mtf_lib.exchange.hugging_face.layer_links import linear_links, norm_links
from mtf_lib.exchange.links import ALL_BUT_LAST, VECTOR, Link, Links
from mtf_lib.exchange.settings import ForeignSettings, Recipe
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.models.transformers.encoder import Encoder
from mtf_lib.models.transformers.masked_language_model import MaskedLanguageModel
from mtf_lib.models.transformers.transformer import Transformer
from mtf_lib.system.progress import log

_MASKS = "mask"
# How the name of their class ends, and what its head labels. An export takes the first that fits.
_HEADS = {
    "ForMaskedLM": _MASKS,
    "ForPreTraining": _MASKS,
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "word",
}
_MASK_TOKENS = ("[MASK]", "<mask>")
_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


class BERT(Family):
    """An encoder with norms after its sublayers, learned positions, and a start token."""

    model_types: tuple[str, ...] = ("bert",)
    class_prefix = "Bert"
    prefix = "bert."
    embedding = "bert.embeddings.word_embeddings.weight"
    output = "cls.predictions.decoder.weight"
    tied_tensors = (output,)
    heads = ("cls.", "classifier.")
    # A checkpoint may hold the heads of other tasks too.
    idle_tensors = ("*.position_ids", "*.token_type_ids", "*.pooler.*", "cls.*", "lm_head.*")
    idle_settings = ("output_past", "finetuning_task", "hidden_states", "num_labels")
    # Their names for the layers of the heads.
    transform = "cls.predictions.transform.dense"
    transform_norm = "cls.predictions.transform.LayerNorm"
    output_bias = "cls.predictions.bias"
    pooler = "bert.pooler.dense"
    sequence_classifier = "classifier"

    def current_name(self, stored_name: str) -> str:
        """The name that `links` has for a tensor. Old checkpoints have a norm's gamma and beta."""
        return re.sub(
            r"(?<=LayerNorm\.)(gamma|beta)$", lambda x: _OLD_NORM_NAMES[x[0]], stored_name
        )

    def _labelled(self, config: ForeignSettings) -> str:
        """What the head of the class in a `config.json` labels: 'mask', 'sequence' or 'word'."""
        named = config.get("architectures", [f"{self.class_prefix}ForMaskedLM"])
        for ending, kind in _HEADS.items():
            if named == [self.class_prefix + ending]:
                return kind
        config.refuse("architectures")
        return _MASKS

    def _first_position(self, config: ForeignSettings) -> int:
        """How many rows at the start of the table of positions are never read."""
        return 0

    def recipe(self, config: ForeignSettings, tensors: Collection[str]) -> Recipe:
        """Translates a `config.json` into a gin file and bindings. `tensors` make no difference."""
        config.expect("is_decoder", False)
        config.expect("add_cross_attention", False)
        config.expect("position_embedding_type", "absolute")
        config.expect("tie_word_embeddings", True)
        d_model = config.count("hidden_size")
        num_heads = config.count("num_attention_heads")
        first_position = self._first_position(config)
        max_length = config.count("max_position_embeddings") - first_position
        dropout_rate = config.get("hidden_dropout_prob")
        attention_dropout = config.get("attention_probs_dropout_prob")
        head_dropout = config.get("classifier_dropout", dropout_rate)
        bindings = {
            "d_model": d_model,
            "d_ff": config.count("intermediate_size"),
            "num_heads": num_heads,
            "d_kv": d_model // num_heads,
            "num_layers": config.count("num_hidden_layers"),
            "dropout_rate": dropout_rate,
            "activation": config.choice("hidden_act", ACTIVATIONS),
            "sequence_length": min(max_length, 512),
            "first_position": first_position,
            "token_types": config.count("type_vocab_size"),
            "Data.extra_ids": 0,
            "SelfAttention.dropout_rate": same_or_own(attention_dropout, dropout_rate),
            "LayerNorm.epsilon": config.get("layer_norm_eps"),
            "Encoder.head_dropout_rate": same_or_own(head_dropout, dropout_rate),
            "MaskedLanguageModel.max_length": max_length,
        }
        gin_file = f"models/{self.model_types[0]}.gin"
        labelled = self._labelled(config)
        if labelled == _MASKS:
            return Recipe(gin_file, bindings)
        config.expect("problem_type", "single_label_classification")
        classes = class_names(config)
        if len(set(classes)) < max(len(classes), 2):
            config.refuse("id2label")  # One label is a regression.
        bindings |= {"Encoder.label_each": labelled, "Encoder.classes": classes}
        bindings["Encoder.max_length"] = max_length
        return Recipe(gin_file, bindings, later_files=("parts/encoder.gin",))

    def vocabulary_bindings(
        self, config: ForeignSettings, vocabulary: Vocabulary
    ) -> dict[str, Any]:
        """Binds the id of the vocabulary's mask token, or else that of its first sentinel."""
        masks = [token for token, name in vocabulary.special_names.items() if name in _MASK_TOKENS]
        candidates = [token for token in (*masks, *vocabulary.sentinels) if token < vocabulary.size]
        if self._first_position(config) - 1 in (vocabulary.start_id, vocabulary.eos_id):
            log.warning(
                "The config's pad_token_id is this vocabulary's start or end token. transformers "
                "gives such a token no position of its own, and mtf_lib does."
            )
        return {"MaskedLanguageModel.mask_id": next(iter(candidates), None)}

    def links(self, model: Encoder | MaskedLanguageModel) -> Links:
        """Maps each variable that `model` may have, by name, to its Hugging Face tensor."""
        embeddings = f"{self.prefix}embeddings"
        labels_sequences = getattr(model, "label_each", None) == "sequence"
        links = {
            "embedding": Link(self.embedding, by_token=True),
            "encoder/positions": Link(f"{embeddings}.position_embeddings.weight"),
            "encoder/token_types": Link(f"{embeddings}.token_type_embeddings.weight"),
            **norm_links("encoder/embedding_norm", f"{embeddings}.LayerNorm"),
            **linear_links("transform/dense", self.transform),
            **norm_links("transform", self.transform_norm),
            "output_bias": Link(self.output_bias, VECTOR, by_token=True),
            **linear_links("pooler", self.pooler),
            **linear_links(
                "labels", self.sequence_classifier if labels_sequences else "classifier"
            ),
        }
        for number in range(model.encoder.num_layers):
            ours = f"encoder/block_{number}"
            theirs = f"{self.prefix}encoder.layer.{number}"
            for name in "query", "key", "value":
                links |= linear_links(f"{ours}/attention/{name}", f"{theirs}.attention.self.{name}")
            links |= linear_links(
                f"{ours}/attention/output", f"{theirs}.attention.output.dense", ALL_BUT_LAST
            )
            links |= norm_links(f"{ours}/attention/norm", f"{theirs}.attention.output.LayerNorm")
            links |= linear_links(f"{ours}/feed_forward/input", f"{theirs}.intermediate.dense")
            links |= linear_links(f"{ours}/feed_forward/output", f"{theirs}.output.dense")
            links |= norm_links(f"{ours}/feed_forward/norm", f"{theirs}.output.LayerNorm")
        return links

    def config(self, model: Encoder | MaskedLanguageModel) -> dict[str, Any]:
        """The values of this family's `config.json` that come nearest to `model`."""
        attention = first_of(model.encoder, SelfAttention)
        feed_forward = first_of(model.encoder, FeedForward)
        block = model.encoder.layers[0]
        labelled = getattr(model, "label_each", _MASKS)
        ending = next((name for name, kind in _HEADS.items() if kind == labelled), "ForMaskedLM")
        config = {
            "architectures": [self.class_prefix + ending],
            "model_type": self.model_types[0],
            "hidden_size": model.d_model,
            "intermediate_size": feed_forward.d_ff,
            "num_attention_heads": attention.num_heads,
            "num_hidden_layers": model.encoder.num_layers,
            "hidden_act": their_activation(feed_forward.activation),
            "max_position_embeddings": model.first_position + model.max_length,
            "type_vocab_size": max(model.token_types, 1),
            "hidden_dropout_prob": block.dropout_rate,
            "attention_probs_dropout_prob": attention.dropout_rate,
            "layer_norm_eps": getattr(block.norm, "epsilon", None),
            "pad_token_id": max(model.first_position - 1, 0),
        }
        if isinstance(model, Encoder) and model.classes:
            names = model.example_format.class_names
            config["id2label"] = {str(number): name for number, name in enumerate(names)}
            config["label2id"] = {name: number for number, name in enumerate(names)}
            config["classifier_dropout"] = model.head_dropout_rate
        return config

    def resembles(self, model: Transformer) -> bool:
        """Whether to try exporting `model` as this family: a classifier, or a model of masks."""
        return isinstance(model, Encoder | MaskedLanguageModel)


class RoBERTa(BERT):
    """BERT with other names for its heads, and positions that begin after the id of padding."""

    model_types = ("roberta",)
    class_prefix = "Roberta"
    prefix = "roberta."
    embedding = "roberta.embeddings.word_embeddings.weight"
    output = "lm_head.decoder.weight"
    tied_tensors = (output,)
    heads = ("lm_head.", "classifier.")
    transform = "lm_head.dense"
    transform_norm = "lm_head.layer_norm"
    output_bias = "lm_head.bias"
    pooler = "classifier.dense"
    sequence_classifier = "classifier.out_proj"

    def _first_position(self, config: ForeignSettings) -> int:
        """How many rows at the start of the position table are never read: up to padding's id."""
        padding = config.get("pad_token_id")
        if (
            type(padding) is not int
            or not 0 <= padding < config.count("max_position_embeddings") - 1
        ):
            config.refuse("pad_token_id")
            return 0
        return padding + 1
