"""Turning a source into a corpus, one shard at a time."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np

from mtf_lib.data import corpus
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.readers.sources import Source
from mtf_lib.data.reading import RULES
from mtf_lib.data.records import Pair
from mtf_lib.data.shard_text import ShardText, TextBlock, Tokenization
from mtf_lib.data.shards import Shard, ShardFiles, shard_path, write_shard_files
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system import files, stored
from mtf_lib.system.cache import cached
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, progress_bar

if TYPE_CHECKING:
    from mtf_lib.data.examples.text import TextExamples

SHARD_CHARACTERS = 2**24
ORIGIN_FILE = "origin.json"
# In a prepared corpus of pairs: the same pairs as a language model reads them.
JOINED_FOLDER = "joined"


def _shard_texts(source: Source, tokenization: Tokenization) -> Iterator[ShardText]:
    """The text of a source, in parts that each become one shard."""
    shard = ShardText()
    for number, example in enumerate(source.examples_of_one_kind()):
        if number == 0:  # Not sooner, since the data may turn out to be conversations.
            log.info("Tokenizing %s", source.name)
        parts: Iterator[Pair] | Iterator[TextBlock]
        parts = iter([example]) if isinstance(example, Pair) else tokenization.blocks(example)
        is_empty = True
        for part in parts:
            if shard.weight >= SHARD_CHARACTERS:
                yield shard
                shard = ShardText()
            shard.add(part)
            is_empty = False
        shard.empty_documents += is_empty
    if not shard.parts:
        raise UserError(f"The data {source.name} is empty: it holds no text.")
    yield shard


def _write_shard(
    folder: str, number: int, text: ShardText, tokenization: Tokenization, threads: int
) -> Shard:
    """Tokenizes one shard, and writes its files. Its record comes last, to mark it finished."""
    encoded = tokenization.encode(text, threads)
    tokens = encoded.tokens.astype(corpus.token_dtype(tokenization.vocabulary))
    shard = Shard(
        tokens=len(tokens),
        documents=len(encoded.ends),
        unknown_tokens=encoded.unknown_tokens,
        empty_documents=text.empty_documents,
        digest=write_shard_files(folder, number, tokens, encoded.ends),
        lost_characters=dict(encoded.lost_characters),
        merged_seams=encoded.merged_seams,
    )
    stored.write_record(shard_path(folder, number, "json"), corpus.FORMAT_VERSION, asdict(shard))
    return shard


def _finished_shard(folder: str, number: int, dtype: np.dtype) -> Shard | None:
    """The shard that an earlier attempt wrote, if it is intact and in today's format."""
    path = shard_path(folder, number, "json")
    with suppress(stored.DamagedError):
        version, fields = stored.read_versioned(path, corpus.FORMAT_VERSION) or (None, {})
        if version == corpus.FORMAT_VERSION:
            shard = stored.as_dataclass(Shard, fields, path)
            ShardFiles(folder, number, shard, dtype, has_sums=True).read_and_verify()
            return shard
    return None


def tokenize(source: Source, tokenization: Tokenization, folder: str, threads: int = 0) -> None:
    """Writes the corpus to `folder`, on all cores by default. Finished shards are kept.

    `source` gives the texts, and `tokenization` the vocabulary and how to apply it.
    """
    vocabulary = tokenization.vocabulary
    threads = threads or os.cpu_count() or 1
    shards: list[Shard] = []
    kept = 0
    has_pairs = False
    with progress_bar("Tokenizing", unit=" tokens", unit_scale=True) as bar:
        for text in _shard_texts(source, tokenization):
            shard = _finished_shard(folder, len(shards), corpus.token_dtype(vocabulary))
            if shard:
                kept += 1
            shards.append(shard or _write_shard(folder, len(shards), text, tokenization, threads))
            has_pairs = isinstance(text.parts[0], Pair)
            text.parts.clear()  # Or it would stay in memory while the next is read.
            bar.update(shards[-1].tokens)
    if kept:
        log.info("Kept %d of the %d shards from an earlier attempt", kept, len(shards))
    corpus.write_manifest(folder, vocabulary, shards, has_pairs, source.notes)


def origin_digest(source: Source, vocabulary: Vocabulary, *more: object) -> str:
    """A hash of the data and the vocabulary that a corpus is made from, and of any `more` facts.

    It tells whether stored tokens can be reused. Folders from `mtf prepare` record it, so the facts
    before `more` must never change.
    """
    facts = (1, SHARD_CHARACTERS, source.identity, vocabulary.fingerprint, *more)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def cached_corpus(
    source: Source, vocabulary: Vocabulary, examples: "TextExamples", rules: int = RULES
) -> Corpus:
    """The tokenized corpus of `source`: from the cache, or tokenized now and put there.

    `examples` is the model's example format. `rules` is the version of the rules by which files
    become tokens; an older run keeps its own.
    """
    tokenization = Tokenization(vocabulary, examples, rules)
    key = origin_digest(source, vocabulary, corpus.FORMAT_VERSION, *tokenization.identity)
    folder = cached("corpora", key, lambda draft: tokenize(source, tokenization, str(draft)))
    return Corpus(str(folder), vocabulary, source.name)


def is_prepared(path: str) -> bool:
    """Whether `mtf prepare` has begun a corpus in this folder."""
    return files.exists(f"{path}/{ORIGIN_FILE}")


def differs_when_joined(prepared: Corpus) -> bool:
    """Whether a corpus has pairs whose ids may change if each is tokenized as one text.

    If so, a language model needs a second copy, with input and target tokenized together. Bytes and
    plain ids have no tokenizer `model`, and never differ.
    """
    return bool(prepared.pair_count and prepared.vocabulary.model)


def prepared_corpus(
    folder: str, vocabulary: Vocabulary, joined: bool, rules: int = RULES
) -> Corpus:
    """Opens and checks a corpus that `mtf prepare` has tokenized into `folder`.

    `joined` asks for each input and target tokenized as one text, as a language model reads them.
    It is ignored under version 1 of the reading `rules`.
    """
    prepared = Corpus(folder, vocabulary, folder)
    if joined and differs_when_joined(prepared):
        if prepared.version == 1:
            log.warning(
                "%s has each prompt tokenized apart from its completion, which can give other ids "
                "than their joined text. For a new run, prepare it again in a new folder.",
                folder,
            )
        elif rules > 1:
            prepared = Corpus(f"{folder}/{JOINED_FOLDER}", vocabulary, folder)
    prepared.check()
    return prepared
