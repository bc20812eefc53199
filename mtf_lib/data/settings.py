"""Which data a run reads, and in what shape."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.core import files
from mtf_lib.core.errors import UserError, check_count, check_number
from mtf_lib.core.progress import log
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.rows import Rows
from mtf_lib.data.sources import absolute_pattern, open_source
from mtf_lib.data.tokenizing import cached_corpus, is_prepared
from mtf_lib.data.vocabulary import (
    ByteVocabulary,
    SentencePieceVocabulary,
    Vocabulary,
    saved_vocabulary,
)
from mtf_lib.data.vocabulary_training import train_vocabulary

MAX_SEQUENCE_LENGTH = 2**24
MAX_BATCH_TOKENS = 2**30
_BUILT_IN_HOLDOUT = 0.1


def _patterns(setting: str, value: object) -> list[str]:
    patterns = [value] if isinstance(value, str) else value or []
    if not isinstance(patterns, list | tuple) or not all(
        isinstance(p, str) and p for p in patterns
    ):
        raise UserError(f"{setting} must be a path or a list of paths, not {value!r}.")
    return list(patterns)


def _prepared_folder(patterns: Sequence[str]) -> str | None:
    folders = [path for path in map(files.absolute, patterns) if is_prepared(path)]
    if folders and len(patterns) > 1:
        raise UserError(f"{folders[0]} is a prepared corpus, so it cannot be joined to other data.")
    return folders[0] if folders else None


def _corpus(patterns: Sequence[str], vocabulary: Vocabulary, split: str) -> Corpus:
    folder = _prepared_folder(patterns)
    corpus = (
        Corpus(folder, vocabulary, folder)
        if folder
        else cached_corpus(open_source(patterns, split), vocabulary)
    )
    corpus.report()
    return corpus


@dataclass(frozen=True)
class Data:
    """Paths, globs or `tfds:NAME`. With no `train`, the built-in text.

    Attributes:
        holdout: With no `evaluation`, evaluate on this share of `train`, from its end, and do
            not train on it. The default is none, or a tenth of the built-in text.
        vocab: 'bytes', a SentencePiece model, or the size of one to train. The default is that
            of a prepared corpus, and otherwise bytes.
        batch_size: Rows in a step, over the whole mesh.
    """

    train: str | Sequence[str] = ()
    evaluation: str | Sequence[str] = ()
    holdout: float | None = None
    vocab: str | int | None = None
    batch_size: int = 16
    sequence_length: int = 256

    def __post_init__(self) -> None:
        _patterns("Data.train", self.train)
        _patterns("Data.evaluation", self.evaluation)
        check_number("Data.holdout", self.holdout or 0, below=1)
        check_count("sequence_length", self.sequence_length, most=MAX_SEQUENCE_LENGTH)
        check_count("batch_size", self.batch_size, most=MAX_BATCH_TOKENS // self.sequence_length)

    @property
    def _train(self) -> list[str]:
        return _patterns("Data.train", self.train)

    @property
    def _evaluation(self) -> list[str]:
        return _patterns("Data.evaluation", self.evaluation)

    def absolute_paths(self) -> dict[str, list[str]]:
        """`train` and `evaluation`, in a form that holds from any folder."""
        patterns = {"train": self._train, "evaluation": self._evaluation}
        return {name: list(map(absolute_pattern, value)) for name, value in patterns.items()}

    @property
    def _held_share(self) -> float:
        if self.holdout is None:
            return 0 if self.train or self.evaluation else _BUILT_IN_HOLDOUT
        return self.holdout

    def vocabulary(self, existing: Vocabulary | None = None) -> Vocabulary:
        """The vocabulary asked for. `existing` is returned in place of training it again."""
        folder = _prepared_folder(self._train)
        if self.vocab is None:
            return existing or (saved_vocabulary(folder) if folder else ByteVocabulary())
        name = str(self.vocab)
        if name.lower() == ByteVocabulary.kind:
            return ByteVocabulary()
        if not name.isdecimal():
            return SentencePieceVocabulary.read(files.absolute(name))
        existing = existing or (saved_vocabulary(folder) if folder else None)
        if existing is None:
            return train_vocabulary(open_source(self._train), int(name))
        if not isinstance(existing, SentencePieceVocabulary) or existing.size != int(name):
            raise UserError(
                f"A vocabulary of {name} pieces was asked for, but the checkpoint or the prepared "
                f"data has {existing.fingerprint}."
            )
        return existing

    def _split(self, vocabulary: Vocabulary) -> tuple[Corpus, int]:
        """The training corpus, and where its held-out part begins."""
        corpus = _corpus(self._train, vocabulary, "train")
        cut = int(corpus.size * (1 - self._held_share))
        if self._held_share and not 0 < cut < corpus.size:
            raise UserError(
                f"{corpus.name} has {corpus.size} tokens, too few to hold out {self._held_share}."
            )
        return corpus, cut

    def training_rows(self, vocabulary: Vocabulary) -> tuple[Rows, Rows | None]:
        """The rows to train on, and those to evaluate on, if any."""
        corpus, cut = self._split(vocabulary)
        rows = Rows(corpus, self.sequence_length, range(cut))
        if self._evaluation:
            if self.holdout:
                log.warning("With evaluation data, the holdout is used for nothing. Set it to 0.")
            return rows, self.evaluation_rows(vocabulary)
        held = range(cut, corpus.size)
        return rows, Rows(corpus, self.sequence_length, held) if held else None

    def evaluation_rows(self, vocabulary: Vocabulary) -> Rows:
        if self._evaluation:
            return Rows(_corpus(self._evaluation, vocabulary, "validation"), self.sequence_length)
        if not self._held_share:
            raise UserError("This run has no evaluation data. Name some with --data.")
        corpus, cut = self._split(vocabulary)
        return Rows(corpus, self.sequence_length, range(cut, corpus.size))
