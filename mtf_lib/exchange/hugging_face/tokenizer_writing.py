"""Writing a vocabulary as the files of a Hugging Face tokenizer."""

import json
from typing import Any

from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from mtf_lib.data.vocabulary.kinds import ByteVocabulary, Vocabulary, sentinel_name
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from mtf_lib.exchange.hugging_face.folder import TOKENIZER
from mtf_lib.exchange.hugging_face.tokenizer_reading import COMPANIONS, TOKENIZER_SETTINGS
from mtf_lib.models.form import Kind
from mtf_lib.system.progress import log

Files = dict[str, str | bytes]
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def _byte_tokenizer() -> Tokenizer:
    """It knows no character, and so falls back on bytes for all of them."""
    ids = {"<s>": 0, "</s>": 1} | {f"<0x{byte:02X}>": byte + 2 for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(ids, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _byte_pair_tokenizer(proto: Any) -> Tokenizer:
    """SentencePiece joins any two pieces that make a third, the one of the highest score first."""
    ids = {x.piece: number for number, x in enumerate(proto.pieces)}
    scores = {x.piece: x.score for x in proto.pieces if x.type == x.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    spec, prefixed = proto.trainer_spec, proto.normalizer_spec.add_dummy_prefix
    tokenizer = Tokenizer(
        models.BPE(
            ids, merges, unk_token=spec.unk_piece, fuse_unk=True, byte_fallback=spec.byte_fallback
        )
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * prefixed + [normalizers.Replace(" ", _SPACE)]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        + [decoders.Strip(" ", 1)] * prefixed
    )
    tokenizer.add_tokens(
        [
            AddedToken(x.piece, normalized=False)
            for x in proto.pieces
            if x.type == x.USER_DEFINED and x.piece[1:]
        ]
    )
    return tokenizer


def _with_special_tokens(tokenizer: Tokenizer, vocabulary: Vocabulary, kind: Kind) -> Files:
    ids = vocabulary.start_id, vocabulary.eos_id
    start, end = map(tokenizer.id_to_token, ids)
    sentinels = map(sentinel_name, reversed(range(len(vocabulary.sentinels))))
    tokenizer.add_special_tokens([start, end, *sentinels])
    tokenizer.post_processor = processors.TemplateProcessing(
        [start, "$A"] if kind is Kind.CONTINUED else ["$A", end],
        special_tokens=list(zip((start, end), ids, strict=True)),
    )
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": start, "eos_token": end}
    return {TOKENIZER: tokenizer.to_str(), TOKENIZER_SETTINGS: json.dumps(settings)}


def tokenizer_files(vocabulary: Vocabulary, kind: Kind) -> Files:
    if isinstance(vocabulary, TokenizerVocabulary):
        companions = {name: x for name, x in vocabulary.companions.items() if name in COMPANIONS}
        return {TOKENIZER: vocabulary.model, **companions}
    if isinstance(vocabulary.plain, ByteVocabulary):
        return _with_special_tokens(_byte_tokenizer(), vocabulary, kind)
    proto = sentencepiece_model_pb2.ModelProto.FromString(vocabulary.model)
    spec, normalizer = proto.trainer_spec, proto.normalizer_spec
    changes_text = normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces
    if spec.model_type == spec.BPE and not changes_text:
        return _with_special_tokens(_byte_pair_tokenizer(proto), vocabulary, kind)
    if kind is Kind.SEPARATE and spec.model_type == spec.UNIGRAM and not spec.byte_fallback:
        settings = {"tokenizer_class": "T5Tokenizer", "extra_ids": len(vocabulary.sentinels)}
        return {"spiece.model": vocabulary.model, TOKENIZER_SETTINGS: json.dumps(settings)}
    log.warning(
        "transformers has no tokenizer for this vocabulary. Open pieces.model with sentencepiece."
    )
    return {"pieces.model": vocabulary.model}
