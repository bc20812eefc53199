"""Choosing between a Hugging Face model's own tokenizer and `--vocab`."""

from pathlib import Path

from sentencepiece import SentencePieceProcessor

from mtf_lib.data.vocabulary.kinds import ByteVocabulary, SentencePieceVocabulary, Vocabulary
from mtf_lib.data.vocabulary.naming import named_vocabulary
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from mtf_lib.exchange.hugging_face.auto_tokenizer import PROBES, TOKENIZER
from mtf_lib.exchange.hugging_face.special_ids import StatedIds
from mtf_lib.exchange.hugging_face.tokenizer_reading import (
    SENTENCEPIECE_FILES,
    UnloadableTokenizerError,
    has_tokenizer,
    read_tokenizer,
)
from mtf_lib.exchange.own_vocabulary import vocabulary_for_embedding
from mtf_lib.exchange.settings import ForeignSettings
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, summarize_names


def _has_same_tokens(given: Vocabulary, tokenizer: TokenizerVocabulary) -> bool:
    """Whether the vocabulary `given` by `--vocab` has the same tokens as the model's tokenizer."""
    if isinstance(given, ByteVocabulary):
        is_byt5 = tokenizer.drops_broken_bytes
        return is_byt5 or all(given.encode(text) == tokenizer.encode(text) for text in PROBES)
    if not isinstance(given.plain, SentencePieceVocabulary):
        return False
    pieces = SentencePieceProcessor(model_proto=given.model)
    # A tokenizer may rename the pieces that it treats as added tokens.
    return all(
        token in tokenizer.added_tokens or pieces.id_to_piece(token) == tokenizer.token_name(token)
        for token in range(given.size)
    )


def _check_special_ids(
    vocabulary: Vocabulary, vocab: str, stated: StatedIds, has_encoder: bool
) -> None:
    """Refuses a `--vocab` whose start or end token is not the config's. For bytes, only warns.

    `vocab` is the flag's text, and `vocabulary` what it names. `stated` has the ids in the imported
    model's config files.
    """
    conflicts = []
    ends = stated.get("eos_token_id")
    if ends and vocabulary.eos_id not in ends:
        conflicts.append(f"eos_token_id is {ends[0]}, where {vocab} ends with {vocabulary.eos_id}")
    starts = stated.starts(has_encoder)
    if starts and vocabulary.start_id != starts[0]:
        setting = "decoder_start_token_id" if has_encoder else "bos_token_id"
        conflicts.append(
            f"{setting} is {starts[0]}, where {vocab} starts with {vocabulary.start_id}"
        )
    if not conflicts:
        return
    conflict = f"The config's {', and its '.join(conflicts)}."
    # Our bytes have no other ids to offer, and suit only a model that has yet to learn its tokens.
    if vocabulary.kind == ByteVocabulary.kind:
        log.warning("%s The config's are not carried over.", conflict)
        return
    file_name = "spiece.model" if has_encoder else "tokenizer.model"
    raise UserError(
        f"{conflict} Correct the config, or to use its ids, put the vocabulary in the model's "
        f"folder as {file_name} and give neither --vocab nor --extra_ids."
    )


def _keeps_tokenizer(
    tokenizer: TokenizerVocabulary, name: str, vocab: str | None, extra_ids: int | None
) -> bool:
    """Whether to use the model's tokenizer, given the flags. Refuses flags that contradict it.

    It is False only if `--extra_ids` asks for the same tokens with another number of sentinels.
    Sentinels are T5's `<extra_id_N>` tokens. `vocab` is the value of `--vocab`, and `name` is what
    messages call the model.
    """
    if vocab is None:
        if extra_ids is not None:
            raise UserError(
                f"{name} has a tokenizer of its own, so --extra_ids goes only with --vocab."
            )
        return True
    given = named_vocabulary(vocab)
    if not _has_same_tokens(given, tokenizer):
        raise UserError(
            f"--vocab {vocab} has other tokens than the tokenizer of {name}, which the model "
            "was trained with. Leave --vocab out, or remove the tokenizer's files."
        )
    if extra_ids in (None, len(tokenizer.sentinels)):
        return True
    would_lose_added_tokens = any(
        given.size <= token < tokenizer.size and token not in tokenizer.sentinels
        for token in tokenizer.added_tokens
    )
    if would_lose_added_tokens or tokenizer.drops_broken_bytes:
        raise UserError(
            f"The tokenizer of {name} has {len(tokenizer.sentinels)} sentinels, and no place for "
            f"--extra_ids {extra_ids}."
        )
    return False


def _lone_sentencepiece_model(folder: Path) -> str | None:
    """The path of the folder's SentencePiece model, if it has one and no `tokenizer.json`."""
    if (folder / TOKENIZER).exists():
        return None
    paths = [folder / name for name in SENTENCEPIECE_FILES]
    return next((str(path) for path in paths if path.exists()), None)


def choose_vocabulary(
    folder: Path,
    name: str,
    config: ForeignSettings,
    has_encoder: bool,
    vocab: str | None,
    extra_ids: int | None,
    encodes_text: bool = True,
) -> Vocabulary:
    """The vocabulary for an imported model: its own tokenizer if it has one, or else `--vocab`.

    A `--vocab` beside a tokenizer must have the same tokens. `extra_ids` is the number of T5-style
    sentinel tokens that the user asks for, and `name` is what messages call the model.
    """
    lone_model = _lone_sentencepiece_model(folder)
    if extra_ids is not None:
        vocab = vocab or lone_model
    if has_tokenizer(folder, config):
        try:
            tokenizer = read_tokenizer(folder, config, has_encoder, encodes_text)
        except UnloadableTokenizerError as error:
            vocab = vocab or lone_model
            if not vocab:
                raise
            log.warning("%s Using %s in its place.", error, vocab)
        else:
            if _keeps_tokenizer(tokenizer, name, vocab, extra_ids):
                if tokenizer.tokens_without_embedding:
                    log.warning(
                        "The model has no embedding for the tokens %s. A text with one is refused.",
                        summarize_names(tokenizer.tokens_without_embedding),
                    )
                return tokenizer
    if not vocab:
        raise UserError(f"{name} has no tokenizer. Give its vocabulary with --vocab.")
    vocabulary = vocabulary_for_embedding(vocab, extra_ids, config.count("vocab_size"))
    _check_special_ids(vocabulary, vocab, StatedIds.read(folder, config), has_encoder)
    return vocabulary
