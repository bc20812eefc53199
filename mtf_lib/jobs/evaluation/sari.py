"""SARI (Xu et al., 2016), which judges a rewritten text by what it adds, keeps and deletes."""

from collections.abc import Sequence, Set
from statistics import fmean

_LONGEST_NGRAM = 4


def _ngrams(words: Sequence[str], size: int) -> set[tuple[str, ...]]:
    return {tuple(words[start : start + size]) for start in range(len(words) - size + 1)}


def _share(part: Set[object], whole: Set[object]) -> float:
    """How much of `whole` is in `part`. All of nothing is."""
    return len(part & whole) / len(whole) if whole else 1.0


def _f1(given: Set[object], wanted: Set[object]) -> float:
    precision = _share(wanted, given)
    recall = _share(given, wanted)
    return 2 * precision * recall / (precision + recall) if precision and recall else 0.0


def sari(source: Sequence[str], output: Sequence[str], reference: Sequence[str]) -> float:
    """From 0 to 1, for three lists of words.

    It is the mean, over 1- to 4-grams, of F1 for those added, F1 for those kept, and precision for
    those deleted.
    """
    scores = []
    for size in range(1, _LONGEST_NGRAM + 1):
        before, given, wanted = (_ngrams(words, size) for words in (source, output, reference))
        scores += [
            _f1(given - before, wanted - before),
            _f1(given & before, wanted & before),
            _share(before - wanted, before - given),
        ]
    return fmean(scores)
