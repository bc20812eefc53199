"""Whisper, as Hugging Face has it."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mtf_lib.data.sound.recordings import SAMPLE_RATE
from mtf_lib.data.sound.spectra import HOP
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.exchange.hugging_face.blocks import layer_count
from mtf_lib.exchange.hugging_face.family import (
    ACTIVATIONS,
    Family,
    first_of,
    their_activation,
)
from mtf_lib.exchange.hugging_face.folder import GENERATION_CONFIG, read_json
from mtf_lib.exchange.hugging_face.image_family import PREPROCESSOR
from mtf_lib.exchange.hugging_face.layer_links import linear_links, norm_links
from mtf_lib.exchange.links import ALL_BUT_LAST, VECTOR, Link, Links
from mtf_lib.exchange.settings import ForeignSettings, Recipe
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.models.speech.whisper import Whisper
from mtf_lib.models.transformers.transformer import Transformer
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_SIDES = ("encoder", "decoder")
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj"}
# The models of English alone have a vocabulary of their own, with this end.
_ENGLISH_EOS_ID = 50256
_FEATURE_SETTINGS = {"sampling_rate": SAMPLE_RATE, "hop_length": HOP, "n_fft": 400}


def _generation_config(vocabulary: Vocabulary) -> dict[str, Any]:
    return json.loads(vocabulary.companions.get(GENERATION_CONFIG, "{}"))


def _language_and_task(settings: dict[str, Any], vocabulary: Vocabulary) -> tuple[str, str]:
    """The language's code, or '' to detect it, and the task. Older files give them as token ids."""
    language, task = settings.get("language"), settings.get("task")
    if not (language or task):
        forced = dict(settings.get("forced_decoder_ids") or ())
        language, task = (vocabulary.special_names.get(forced.get(place, -1)) for place in (1, 2))
    is_translation = str(task).strip("<|>") == "translate"
    code = str(language or "").strip("<|>").replace("notimestamps", "")
    return code, "translate" if is_translation else "transcribe"


def _attention_links(ours: str, theirs: str) -> Links:
    links = norm_links(f"{ours}/norm", f"{theirs}_layer_norm")
    for name, their_name in _PROJECTIONS.items():
        links |= linear_links(f"{ours}/{name}", f"{theirs}.{their_name}")
    return links | linear_links(f"{ours}/output", f"{theirs}.out_proj", ALL_BUT_LAST)


class WhisperFamily(Family):
    """An encoder of log-mel frames, and a decoder whose prompt names the language and the task."""

    model_types = ("whisper",)
    has_encoder = True
    encodes_text = False
    prefix = "model."
    embedding = "model.decoder.embed_tokens.weight"
    output = "proj_out.weight"
    tied_tensors = heads = ("proj_out.weight",)
    idle_settings = (
        *("is_encoder_decoder", "init_std", "max_length", "num_hidden_layers", "scale_embedding"),
        *("forced_decoder_ids", "median_filter_width", "use_weighted_layer_sum"),
        *("classifier_proj_size", "mask_time_prob", "mask_time_length", "mask_time_min_masks"),
        *("mask_feature_prob", "mask_feature_length", "mask_feature_min_masks"),
    )

    def recipe(self, config: ForeignSettings, tensors: Collection[str]) -> Recipe:
        config.expect("tie_word_embeddings", True)
        # These only change training. If they are on, they are reported as not carried over.
        for name in "apply_spec_augment", "encoder_layerdrop", "decoder_layerdrop":
            if not config.values.get(name):
                config.ignore([name])
        config.ignore(["suppress_tokens", "begin_suppress_tokens"])
        d_model = config.count("d_model")
        bindings = {
            "d_model": d_model,
            "sequence_length": config.count("max_target_positions"),
            "activation": config.choice("activation_function", ACTIVATIONS),
            "dropout_rate": config.get("dropout"),
            "attention_dropout_rate": config.get("attention_dropout"),
            "FeedForward.dropout_rate": config.get("activation_dropout"),
            "Whisper.max_length": config.count("max_target_positions"),
            "Whisper.max_frames": 2 * config.count("max_source_positions"),
            "Whisper.bands": config.count("num_mel_bins"),
        }
        for side in _SIDES:
            heads = config.count(f"{side}_attention_heads")
            bindings[f"{side}/Stack.num_layers"] = layer_count(config, f"{side}_layers")
            bindings[f"{side}/FeedForward.d_ff"] = config.count(f"{side}_ffn_dim")
            for layer in ("SelfAttention", "CrossAttention")[: 1 + (side == "decoder")]:
                bindings[f"{side}/{layer}.num_heads"] = heads
                bindings[f"{side}/{layer}.d_kv"] = d_model // heads
        return Recipe("models/whisper.gin", bindings, later_files=("parts/whisper_tuning.gin",))

    def check_folder(self, folder: Path, config: ForeignSettings) -> None:
        """Refuses a feature extractor that makes other frames than ours."""
        # Since version 5, transformers writes it as a part of the whole processor's file.
        path = folder / "processor_config.json"
        values = read_json(path).get("feature_extractor")
        if not isinstance(values, dict):
            path = folder / PREPROCESSOR
            values = read_json(path)
        processor = ForeignSettings(str(path), values)
        frames = 2 * config.count("max_source_positions")
        expected = {"chunk_length": frames * HOP / SAMPLE_RATE, "padding_value": 0, "dither": 0}
        expected |= {"feature_size": config.count("num_mel_bins"), **_FEATURE_SETTINGS}
        for name, value in expected.items():
            processor.expect(name, value)
        processor.check()

    def vocabulary_bindings(
        self, config: ForeignSettings, vocabulary: Vocabulary
    ) -> dict[str, Any]:
        """The prompt, and the tokens that are never written, as `generate` has them."""
        generation = _generation_config(vocabulary)
        ids = {name: token for token, name in vocabulary.special_names.items()}
        is_multilingual = generation.get("is_multilingual", True) and "lang_to_id" in generation
        languages = generation["lang_to_id"] if is_multilingual else {}
        if not languages and generation.get(
            "is_multilingual", vocabulary.eos_id != _ENGLISH_EOS_ID
        ):
            log.warning(
                "%s has no 'lang_to_id', so the prompt names no language.", GENERATION_CONFIG
            )
        settings = {**config.values, **generation}
        language, task = _language_and_task(settings, vocabulary)
        language_ids = {name.strip("<|>"): token for name, token in languages.items()}
        if language and language_ids and language not in language_ids:
            log.warning("To keep the language '%s', set Whisper.language to its code.", language)
        prompt = [f"<|{task}|>"] * bool(languages) + ["<|notimestamps|>"]
        return {
            "Whisper.language": language if language in language_ids else None,
            "Whisper.language_ids": language_ids,
            "Whisper.prompt_ids": [ids[x] for x in prompt if x in ids],
            "Whisper.banned_ids": settings.get("suppress_tokens") or [],
            "Whisper.banned_first_ids": settings.get("begin_suppress_tokens") or [],
        }

    def links(self, model: Whisper) -> Links:
        links = {
            "embedding": Link(self.embedding, by_token=True),
            "encoder/positions": Link("model.encoder.embed_positions.weight"),
            "decoder/positions": Link("model.decoder.embed_positions.weight"),
        }
        for ours, theirs in ("first", "conv1"), ("second", "conv2"):
            links[f"encoder/{ours}"] = Link(f"model.encoder.{theirs}.weight", axes=(2, 1, 0))
            links[f"encoder/{ours}_bias"] = Link(f"model.encoder.{theirs}.bias", VECTOR)
        for side in _SIDES:
            links |= norm_links(f"{side}/final_norm", f"model.{side}.layer_norm")
            for number in range(getattr(model, side).num_layers):
                ours, theirs = f"{side}/block_{number}", f"model.{side}.layers.{number}"
                links |= _attention_links(f"{ours}/attention", f"{theirs}.self_attn")
                links |= _attention_links(f"{ours}/cross_attention", f"{theirs}.encoder_attn")
                links |= norm_links(f"{ours}/feed_forward/norm", f"{theirs}.final_layer_norm")
                links |= linear_links(f"{ours}/feed_forward/input", f"{theirs}.fc1")
                links |= linear_links(f"{ours}/feed_forward/output", f"{theirs}.fc2")
        return links

    def config(self, model: Whisper) -> dict[str, Any]:
        feed_forward = first_of(model.encoder, FeedForward)
        config = {
            "architectures": ["WhisperForConditionalGeneration"],
            "model_type": "whisper",
            "d_model": model.d_model,
            "activation_function": their_activation(feed_forward.activation),
            "dropout": model.encoder.layers[0].dropout_rate,
            "attention_dropout": first_of(model.encoder, SelfAttention).dropout_rate,
            "activation_dropout": feed_forward.dropout_rate,
            "max_target_positions": model.max_length,
            "max_source_positions": model.max_frames // 2,
            "num_mel_bins": model.bands,
            "begin_suppress_tokens": None,
        }
        for side in _SIDES:
            stack = getattr(model, side)
            config[f"{side}_layers"] = stack.num_layers
            config[f"{side}_attention_heads"] = first_of(stack, SelfAttention).num_heads
            config[f"{side}_ffn_dim"] = first_of(stack, FeedForward).d_ff
        return config

    def more_files(self, model: Whisper, vocabulary: Vocabulary) -> dict[str, str]:
        """The feature extractor's settings, and those of `generate` with the run's language."""
        seconds, rest = divmod(model.max_frames * HOP, SAMPLE_RATE)
        if rest:
            raise UserError("Hugging Face's Whisper needs max_frames to be a multiple of 100.")
        processor = _FEATURE_SETTINGS | {
            "feature_extractor_type": "WhisperFeatureExtractor",
            "processor_class": "WhisperProcessor",
            "feature_size": model.bands,
            "chunk_length": seconds,
        }
        generation = _generation_config(vocabulary) | {
            "decoder_start_token_id": vocabulary.start_id,
            "eos_token_id": vocabulary.eos_id,
            "suppress_tokens": list(model.banned_ids),
            "begin_suppress_tokens": list(model.banned_first_ids),
        }
        generation.pop("language", None)
        if model.language_ids:
            names = {vocabulary.special_names.get(token) for token in model.prompt_ids}
            generation["task"] = "translate" if "<|translate|>" in names else "transcribe"
        if model.language and model.language_ids:
            generation["language"] = f"<|{model.language}|>"
        written = {PREPROCESSOR: processor, GENERATION_CONFIG: generation}
        return {name: json.dumps(values, indent=1) + "\n" for name, values in written.items()}

    def resembles(self, model: Transformer) -> bool:
        return isinstance(model, Whisper)
