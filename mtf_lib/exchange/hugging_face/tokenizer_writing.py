"""Writing a vocabulary as the files of a Hugging Face tokenizer."""

import fnmatch
import json
from typing import Any

from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from mtf_lib.data.chat.sources import TEMPLATE_FILE
from mtf_lib.data.vocabulary.kinds import (
    ByteVocabulary,
    IdVocabulary,
    SentencePieceVocabulary,
    Vocabulary,
    sentinel_name,
)
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from mtf_lib.exchange.hugging_face.auto_tokenizer import (
    GENERIC,
    PROBES,
    TEMPLATES,
    TOKEN_LISTS,
    TOKENIZER,
    TOKENIZER_SETTINGS,
)
from mtf_lib.exchange.hugging_face.folder import GENERATION_CONFIG
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

Files = dict[str, str | bytes]
_COMPANIONS = (TOKENIZER_SETTINGS, GENERATION_CONFIG, *TOKEN_LISTS, *TEMPLATES)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def _byte_tokenizer() -> Tokenizer:
    """A Hugging Face tokenizer with the ids of our byte vocabulary: start, end, and 256 bytes.

    It is a BPE model that knows no character, and so falls back on bytes for all of them.
    """
    ids = {"<s>": 0, "</s>": 1} | {f"<0x{byte:02X}>": byte + 2 for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(ids, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _byte_pair_tokenizer(proto: Any) -> Tokenizer:
    """Converts `proto`, a SentencePiece BPE model, to a Hugging Face tokenizer.

    SentencePiece joins any two pieces that make a third, the one of the highest score first, so the
    merges are listed in that order.
    """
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


def _with_special_tokens(
    tokenizer: Tokenizer, vocabulary: Vocabulary, is_seq2seq: bool, brackets: bool
) -> Files:
    """Gives `tokenizer` the vocabulary's special tokens, and returns its files' texts by name.

    It is set to put the end token after a text if `is_seq2seq`, and otherwise the start token
    before it, as our model does. With `brackets` it puts both, as for BERT.
    """
    ids = vocabulary.start_id, vocabulary.eos_id
    start, end = map(tokenizer.id_to_token, ids)
    sentinels = map(sentinel_name, reversed(range(len(vocabulary.sentinels))))
    tokenizer.add_special_tokens([start, end])
    # Our vocabularies read "</s>" in a text as ordinary text, but "<extra_id_0>" as a sentinel.
    # split_special_tokens gives the former, and the latter if sentinels are not special.
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in sentinels])
    before = [] if is_seq2seq else [start]
    after = [end] if is_seq2seq or brackets else []
    tokenizer.post_processor = processors.TemplateProcessing(
        [*before, "$A", *after],
        special_tokens=list(zip((start, end), ids, strict=True)),
    )
    settings = {
        "tokenizer_class": GENERIC,
        "pad_token": start,
        "eos_token": end,
        "split_special_tokens": True,
    }
    if not is_seq2seq:
        settings["bos_token"] = start
    if brackets and vocabulary.sentinels:
        settings["mask_token"] = sentinel_name(0)
    return {TOKENIZER: tokenizer.to_str(), TOKENIZER_SETTINGS: json.dumps(settings)}


def _reads_alike(tokenizer: Tokenizer, vocabulary: Vocabulary) -> bool:
    """Whether a tokenizer gives the vocabulary's ids for some awkward texts."""
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    texts = [*PROBES, *(f"{x}a {x} b" for x in added)]
    return all(tokenizer.encode(text).ids == vocabulary.encode(text) for text in texts)


def _suits_t5_tokenizer(proto: Any) -> bool:
    """Whether the SentencePiece model `proto` can be exported for Hugging Face's T5Tokenizer.

    That class takes only the pieces from a model, and assumes T5's settings for the rest.
    """
    spec, normalizer = proto.trainer_spec, proto.normalizer_spec
    return (
        spec.model_type == spec.UNIGRAM
        and not spec.byte_fallback
        and normalizer.add_dummy_prefix
        and normalizer.remove_extra_whitespaces
        and [x.piece for x in proto.pieces[:3]] == ["<pad>", "</s>", "<unk>"]
    )


def _is_companion(name: str) -> bool:
    """Whether `name` is a known file of tokenizer or generation settings, which may be exported.

    The names come from a vocabulary's saved record, and must not lead out of the export's folder.
    """
    is_known = any(fnmatch.fnmatchcase(name, pattern) for pattern in _COMPANIONS)
    return is_known and name.count("/") <= 1


def tokenizer_files(vocabulary: Vocabulary, is_seq2seq: bool, brackets: bool = False) -> Files:
    """The files of a vocabulary's tokenizer by name, with the chat template that the run has used.

    With `brackets`, the model reads each text between a start and an end token.
    """
    written = _files_for_ids(vocabulary, is_seq2seq, brackets)
    if not vocabulary.chat_template:
        return written
    if not isinstance(vocabulary, TokenizerVocabulary):
        log.warning(
            "The exported tokenizer reads '</s>' as text. To apply the chat template, load it with "
            "split_special_tokens=False."
        )
    others = {k: x for k, x in written.items() if not any(fnmatch.fnmatch(k, t) for t in TEMPLATES)}
    return others | {TEMPLATE_FILE: vocabulary.chat_template}


def _files_for_ids(vocabulary: Vocabulary, is_seq2seq: bool, brackets: bool) -> Files:
    """The files, by name, from which `transformers` gets the vocabulary's ids.

    With `brackets`, the model reads each text between a start and an end token.
    """
    if isinstance(vocabulary, TokenizerVocabulary):
        companions: Files = {k: x for k, x in vocabulary.companions.items() if _is_companion(k)}
        # ByT5's class has no tokenizer.json.
        return (
            companions
            if vocabulary.drops_broken_bytes
            else companions | {TOKENIZER: vocabulary.model}
        )
    if isinstance(vocabulary.plain, IdVocabulary):
        return {}
    if isinstance(vocabulary.plain, ByteVocabulary):
        return _with_special_tokens(_byte_tokenizer(), vocabulary, is_seq2seq, brackets)
    if not isinstance(vocabulary.plain, SentencePieceVocabulary):
        raise UserError(
            f"Hugging Face has no tokenizer for a vocabulary of {vocabulary.kind}. Export with "
            "--format saved_model."
        )
    proto = sentencepiece_model_pb2.ModelProto.FromString(vocabulary.model)
    spec, normalizer = proto.trainer_spec, proto.normalizer_spec
    changes_text = normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces
    if spec.model_type == spec.BPE and not changes_text:
        tokenizer = _byte_pair_tokenizer(proto)
        if _reads_alike(tokenizer, vocabulary):
            return _with_special_tokens(tokenizer, vocabulary, is_seq2seq, brackets)
    if is_seq2seq and _suits_t5_tokenizer(proto):
        settings = {"tokenizer_class": "T5Tokenizer", "extra_ids": len(vocabulary.sentinels)}
        return {"spiece.model": vocabulary.model, TOKENIZER_SETTINGS: json.dumps(settings)}
    log.warning(
        "transformers has no tokenizer for this vocabulary. Open pieces.model with sentencepiece."
    )
    return {"pieces.model": vocabulary.model}
