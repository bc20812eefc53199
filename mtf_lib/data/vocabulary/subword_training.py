"""Choosing the pieces of a subword vocabulary, as Tensor2Tensor does."""

import bisect
import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Set

from mtf_lib.data.vocabulary.piece_files import RESERVED
from mtf_lib.data.vocabulary.subwords import (
    ESCAPE_CHARACTERS,
    SubwordVocabulary,
    escaped,
    longest_pieces,
    runs_of,
    subword_file,
)

_ROUNDS = 4
# Without a limit, one long run would cost the square of its length.
_LONGEST_PIECE = 64
# The thresholds that are searched rise by this factor.
_THRESHOLD_RATIO = 1.1


def _candidates(runs: Mapping[str, int], pieces: Set[str]) -> Counter[str]:
    """Counts each substring that starts where a piece does, once the runs are cut into `pieces`."""
    counts = Counter[str]()
    longest = max(map(len, pieces))
    for run, count in runs.items():
        start = 0
        for piece in longest_pieces(run, pieces, longest):
            for end in range(start + 1, min(len(run), start + _LONGEST_PIECE) + 1):
                counts[run[start:end]] += count
            start += len(piece)
    return counts


def frequent_pieces(runs: Mapping[str, int], alphabet: Set[str], threshold: int) -> list[str]:
    """The alphabet, and the substrings that are used `threshold` times, the commonest first.

    `runs` counts the escaped runs of a corpus.
    """
    pieces = set(alphabet)
    for _ in range(_ROUNDS):
        counts = _candidates(runs, pieces)
        pieces = set(alphabet)
        frequent = [piece for piece, count in counts.items() if count >= threshold]
        for piece in sorted(frequent, key=len, reverse=True):
            if counts[piece] >= threshold:
                pieces.add(piece)
                # Where this piece is used, its prefixes are not.
                counts.subtract({piece[:end]: counts[piece] for end in range(1, len(piece))})
    return sorted(pieces, key=lambda piece: (counts[piece], piece), reverse=True)


def train_subwords(lines: Iterable[str], size: int) -> SubwordVocabulary:
    """A vocabulary of `size` ids, or the nearest to that which the text allows.

    It takes the highest threshold that gives enough pieces, and drops the rarest of those.
    """
    counts = Counter(run for line in lines for run in runs_of(line))
    alphabet = ESCAPE_CHARACTERS.union(*counts, *RESERVED) - {"\n"}
    runs = {escaped(run, alphabet): count for run, count in counts.items()}
    wanted = size - len(RESERVED)

    @functools.cache
    def pieces_at(threshold: int) -> list[str]:
        return frequent_pieces(runs, alphabet, threshold)

    thresholds = [1]
    while thresholds[-1] <= counts.total():
        thresholds.append(int(thresholds[-1] * _THRESHOLD_RATIO) + 1)
    too_high = bisect.bisect_left(thresholds, True, key=lambda x: len(pieces_at(x)) < wanted)
    pieces = pieces_at(thresholds[max(too_high - 1, 0)])
    longer = [piece for piece in pieces if piece not in alphabet]
    kept = alphabet.union(longer[: max(wanted - len(alphabet), 0)])
    reserved = [f"{token}_" for token in RESERVED]
    return SubwordVocabulary(subword_file([*reserved, *(x for x in pieces if x in kept)]))
