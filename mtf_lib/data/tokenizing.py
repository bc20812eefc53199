"""Turning a source into a corpus, one shard at a time."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

import numpy as np

from mtf_lib.data import corpus
from mtf_lib.data.corpus import Corpus, Shard, shard_path
from mtf_lib.data.examples import Pair
from mtf_lib.data.labels import Labels
from mtf_lib.data.readers.sources import Source
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.saved import save_vocabulary
from mtf_lib.models.form import UNSCORED, Form, Kind
from mtf_lib.system import files, stored
from mtf_lib.system.cache import cached
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, progress_bar

SHARD_CHARACTERS = 2**24
# Each text costs memory of its own, however short it is.
_TEXT_OVERHEAD = 64
_ORIGIN = "origin.json"


@dataclass
class _ShardText:
    """The texts of one shard, or their ids. None stands where a document ends."""

    parts: list[str | np.ndarray | None] = field(default_factory=list)
    weight: int = 0
    empty_documents: int = 0
    pairs: bool = False

    def add_pair(self, pair: Pair, labels: Labels | None) -> None:
        if labels:
            ids, classes = labels.aligned(pair)
            self.parts += [ids, None, classes - UNSCORED, None]
        else:
            self.parts += [pair.inputs, None, pair.targets, None]
        self.weight += len(pair.inputs) + len(pair.targets) + 2 * _TEXT_OVERHEAD
        self.pairs = True


def _cut(source: Source, labels: Labels | None) -> Iterator[_ShardText]:
    shard = _ShardText()
    for example in source.alike_examples():
        if isinstance(example, Pair):
            if shard.weight >= SHARD_CHARACTERS:
                yield shard
                shard = _ShardText()
            shard.add_pair(example, labels)
            continue
        empty = True
        for block in filter(None, example):
            if shard.weight >= SHARD_CHARACTERS:
                yield shard
                shard = _ShardText()
            shard.parts.append(block)
            shard.weight += len(block) + _TEXT_OVERHEAD
            empty = False
        if empty:
            shard.empty_documents += 1
        else:
            shard.parts.append(None)
    if not shard.parts:
        raise UserError(f"The data {source.name} is empty: it holds no text.")
    yield shard


def _write_shard(
    folder: str, number: int, text: _ShardText, vocabulary: Vocabulary, threads: int
) -> Shard:
    texts = [part for part in text.parts if isinstance(part, str)]
    encoded = vocabulary.encode_all(texts, threads)
    unknown = sum(int(np.count_nonzero(ids == vocabulary.unknown_id)) for ids in encoded)
    in_turn = iter(encoded)
    eos = np.array([vocabulary.eos_id], np.int32)
    parts = [
        eos if part is None else next(in_turn) if isinstance(part, str) else part
        for part in text.parts
    ]
    ends = np.cumsum([len(part) for part in parts])[[part is eos for part in parts]]
    tokens = np.concatenate(parts).astype(corpus.token_dtype(vocabulary))

    digest = hashlib.sha256()
    for kind, values in ("tokens", tokens), ("ends", ends.astype(corpus.END_DTYPE)):
        digest.update(content := values.tobytes())
        files.write_atomically(shard_path(folder, number, kind), content)
    shard = Shard(len(tokens), len(ends), unknown, text.empty_documents, digest.hexdigest()[:32])
    stored.write_record(shard_path(folder, number, "json"), corpus.FORMAT_VERSION, asdict(shard))
    return shard


def _origin(source: Source, vocabulary: Vocabulary, *more: object) -> str:
    facts = (
        corpus.FORMAT_VERSION,
        SHARD_CHARACTERS,
        source.identity,
        vocabulary.fingerprint,
        *more,
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def tokenize(
    source: Source,
    vocabulary: Vocabulary,
    folder: str,
    threads: int = 0,
    labels: Labels | None = None,
) -> None:
    """Writes the corpus to `folder`, on all cores by default. Finished shards are kept."""
    log.info("Tokenizing %s", source.name)
    shards, kept = [], 0
    with progress_bar("Tokenizing", unit=" tokens", unit_scale=True) as bar:
        for number, text in enumerate(_cut(source, labels)):
            record = stored.read_record(shard_path(folder, number, "json"), corpus.FORMAT_VERSION)
            kept += record is not None
            shards.append(
                Shard(**record)
                if record
                else _write_shard(folder, number, text, vocabulary, threads or os.cpu_count() or 1)
            )
            bar.update(shards[-1].tokens)
    if kept:
        log.info("Kept %d of the %d shards from an earlier attempt", kept, len(shards))
    corpus.write_manifest(folder, vocabulary, shards, text.pairs)


def cached_corpus(source: Source, vocabulary: Vocabulary, form: Form | None = None) -> Corpus:
    """For an encoder, a pair's target is stored as its classes, counted from UNSCORED."""
    key, labels = _origin(source, vocabulary), None
    if form and form.kind is Kind.LABELLED:
        key, labels = (
            _origin(source, vocabulary, form.labels, form.label_each),
            Labels(form, vocabulary),
        )
    folder = cached(
        "corpora", key, lambda draft: tokenize(source, vocabulary, str(draft), 0, labels)
    )
    return Corpus(str(folder), vocabulary, source.name)


def is_prepared(path: str) -> bool:
    return files.gfile.exists(f"{path}/{_ORIGIN}")


def prepare(source: Source, vocabulary: Vocabulary, folder: str, threads: int = 0) -> Corpus:
    """Tokenizes into a folder of the user's, going on from where an earlier attempt ended."""
    origin = {"origin": _origin(source, vocabulary)}
    earlier = stored.read_record(f"{folder}/{_ORIGIN}", corpus.FORMAT_VERSION)
    if earlier is None:
        files.make_folder(folder)
        if any(not name.endswith(".tmp") for name in files.gfile.listdir(folder)):
            raise UserError(f"{folder} already holds other files. Choose an empty folder.")
        stored.write_record(f"{folder}/{_ORIGIN}", corpus.FORMAT_VERSION, origin)
    elif earlier != origin:
        raise UserError(
            f"{folder} was prepared from other data, or with another vocabulary. "
            "Delete it, or choose another folder."
        )
    if not files.gfile.exists(f"{folder}/{corpus.MANIFEST}"):
        save_vocabulary(vocabulary, folder)
        tokenize(source, vocabulary, folder, threads)
    return Corpus(folder, vocabulary, source.name)
