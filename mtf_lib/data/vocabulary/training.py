"""Training a vocabulary on a sample of a corpus."""

import io
import random
import re
from collections.abc import Iterator

import sentencepiece

from mtf_lib.data.readers.sources import Source
from mtf_lib.data.token_ids import cut_between_words
from mtf_lib.data.vocabulary.kinds import MAX_SIZE, SentencePieceVocabulary, Vocabulary
from mtf_lib.data.vocabulary.subword_training import train_subwords
from mtf_lib.data.vocabulary.subwords import SubwordVocabulary
from mtf_lib.data.vocabulary.words import WordVocabulary, commonest_words
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

SAMPLE_LINES = 1_000_000
_LINE_CHARACTERS = 1000
# Below this, the 256 byte pieces would leave too little room for any others.
_LEAST_SIZE_WITH_BYTES = 512


def _lines(source: Source, keeps_words: bool) -> Iterator[str]:
    """The lines of all the source's text. A long one is cut, if it `keeps_words` at a space."""
    part = f"[^\n]{{1,{_LINE_CHARACTERS}}}" + r"\S*" * keeps_words
    for document in source.documents():
        blocks = (block for _, block in cut_between_words(document)) if keeps_words else document
        for block in blocks:
            yield from re.findall(part, block)


def _sample_lines(source: Source, keeps_words: bool = False) -> list[str]:
    """A uniform sample of the lines, by reservoir sampling, that is the same on every host.

    SentencePiece's own sampling is not seeded.
    """
    kept: list[str] = []
    generator = random.Random(0)
    for seen, line in enumerate(_lines(source, keeps_words)):
        if seen < SAMPLE_LINES:
            kept.append(line)
            continue
        slot = generator.randrange(seen + 1)
        if slot < SAMPLE_LINES:
            kept[slot] = line
    return kept


def _train_sentencepiece(source: Source, size: int) -> SentencePieceVocabulary:
    """Trains `size` byte-pair pieces that keep white space.

    From 512 ids up, a character with no piece is spelt in bytes.
    """
    with_bytes = size >= _LEAST_SIZE_WITH_BYTES
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_sample_lines(source)),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            byte_fallback=with_bytes,
            character_coverage=0.9995 if with_bytes else 1.0,
            user_defined_symbols=["\n", "\t"],
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).rsplit("] ", 1)[-1].split(" Increase vocab_size")[0]
        raise UserError(
            f"Cannot train a vocabulary of {size} pieces on {source.name}. {cause}"
        ) from error
    return SentencePieceVocabulary(model.getvalue())


def train_vocabulary(
    source: Source, size: int, kind: str = SentencePieceVocabulary.kind
) -> Vocabulary:
    """Trains a vocabulary of that `kind`, with exactly `size` ids."""
    check_count("The vocabulary's size", size, least=8, most=MAX_SIZE)
    log.info("Training a vocabulary of %d pieces on %s", size, source.name)
    if kind == SentencePieceVocabulary.kind:
        return _train_sentencepiece(source, size)
    train = {SubwordVocabulary.kind: train_subwords, WordVocabulary.kind: commonest_words}[kind]
    vocabulary = train(_sample_lines(source, keeps_words=kind == WordVocabulary.kind), size)
    if vocabulary.size != size:
        bound = "at most" if vocabulary.size < size else "at least"
        raise UserError(
            f"Cannot train a vocabulary of {size} {kind} on {source.name}, which gives {bound} "
            f"{vocabulary.size}."
        )
    return vocabulary
