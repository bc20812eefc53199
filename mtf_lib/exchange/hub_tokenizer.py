"""The tokenizer of a Hugging Face model, in and out."""

import json
from pathlib import Path
from typing import Any

from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from mtf_lib.core import files
from mtf_lib.core.errors import UserError
from mtf_lib.core.progress import log
from mtf_lib.data.tokenizer_vocabulary import TokenizerVocabulary
from mtf_lib.data.vocabulary import ByteVocabulary, Vocabulary, sentinel_name
from mtf_lib.exchange.hub_folder import TOKENIZER, read_json
from mtf_lib.exchange.settings import Settings
from mtf_lib.models.form import Kind

_SETTINGS = "tokenizer_config.json"
_COMPANIONS = (_SETTINGS, "special_tokens_map.json", "chat_template.jinja")


def _tokenizer(folder: Path) -> Tokenizer | None:
    try:
        if (folder / TOKENIZER).exists():
            return Tokenizer.from_file(str(folder / TOKENIZER))
        if not ((folder / "vocab.json").exists() and (folder / "merges.txt").exists()):
            return None
        tokenizer = Tokenizer(
            models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
        )
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"Cannot read the tokenizer in {folder}: {error}.") from error
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(
        [x for x in ["<|endoftext|>"] if tokenizer.token_to_id(x) is not None]
    )
    return tokenizer


def read_tokenizer(folder: Path, config: Settings) -> Vocabulary | None:
    tokenizer, size = _tokenizer(folder), config.count("vocab_size")
    if tokenizer is None:
        return None
    ids = dict(config.values) | {
        k: x for k, x in read_json(folder / "generation_config.json").items() if x is not None
    }
    ends = ids.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    # The one that the tokenizer itself closes a text with comes first.
    settings = read_json(folder / _SETTINGS)
    closing = settings.get("eos_token")
    closing = closing.get("content") if isinstance(closing, dict) else closing
    ends.sort(key=lambda token: not closing or token != tokenizer.token_to_id(closing))
    opening = (
        "pad_token_id"
        if "num_decoder_layers" in config.values or ids.get("is_encoder_decoder")
        else "bos_token_id"
    )
    start = next(
        (x for x in (ids.get("decoder_start_token_id"), ids.get(opening), *ends) if x is not None),
        None,
    )
    if not ends or not all(isinstance(x, int) and 0 <= x < size for x in (start, *ends)):
        raise UserError(
            f"{config.path} needs an eos_token_id and a {opening} below its vocab_size, {size}."
        )
    assert start is not None
    added = tokenizer.encode("").ids
    companions = {
        x: "".join(files.read_blocks(str(folder / x))) for x in _COMPANIONS if (folder / x).exists()
    }
    model = tokenizer.to_str().encode()
    return TokenizerVocabulary(
        model, size, start, ends, added[:1] == [start], companions, f"The tokenizer in {folder}"
    )


def _byte_tokenizer(vocabulary: Vocabulary, kind: Kind) -> Tokenizer:
    """It knows no character, and so falls back on bytes for all of them."""
    ids = {"<s>": 0, "</s>": 1} | {f"<0x{byte:02X}>": byte + 2 for byte in range(256)}
    sentinels = {sentinel_name(n): token for n, token in enumerate(vocabulary.sentinels)}
    tokenizer = Tokenizer(models.BPE(ids | sentinels, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<s>", "</s>", *sentinels])
    template = "<s> $A" if kind is Kind.CONTINUED else "$A </s>"
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return tokenizer


def tokenizer_files(vocabulary: Vocabulary, kind: Kind) -> dict[str, str | bytes]:
    if isinstance(vocabulary, TokenizerVocabulary):
        companions = {name: x for name, x in vocabulary.companions.items() if name in _COMPANIONS}
        return {TOKENIZER: vocabulary.model, **companions}
    settings: dict[str, Any]
    if isinstance(vocabulary.plain, ByteVocabulary):
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": "<s>",
            "eos_token": "</s>",
        }
        return {
            TOKENIZER: _byte_tokenizer(vocabulary, kind).to_str(),
            _SETTINGS: json.dumps(settings),
        }
    trained = sentencepiece_model_pb2.ModelProto.FromString(vocabulary.model).trainer_spec
    if (
        kind is Kind.SEPARATE
        and trained.model_type == trained.UNIGRAM
        and not trained.byte_fallback
    ):
        settings = {"tokenizer_class": "T5Tokenizer", "extra_ids": len(vocabulary.sentinels)}
        return {"spiece.model": vocabulary.model, _SETTINGS: json.dumps(settings)}
    log.warning(
        "transformers has no tokenizer for this vocabulary. Open pieces.model with sentencepiece."
    )
    return {"pieces.model": vocabulary.model}
