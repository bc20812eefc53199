"""The texts that a beam search has held, as a tree."""

from collections.abc import Callable
from dataclasses import dataclass

from mtf_lib.decoding.beam_search import EMPTY, BeamSearch
from mtf_lib.runners.base import Arrays

_Ids = tuple[int, ...]


@dataclass(frozen=True)
class Branch:
    """A run of `tokens` up to a fork or an end.

    Attributes:
        log_prob: That of the whole text, up to its last token.
        is_kept: It leads to one of the texts that the search has given.
        is_best: It leads to the first of those.
    """

    tokens: list[str]
    log_prob: float
    is_kept: bool
    is_best: bool
    forks: "BeamTree"


BeamTree = list[Branch]


def beam_tree(row: Arrays, search: BeamSearch, label: Callable[[int], str]) -> BeamTree:
    """The tree in one `row` of a traced search's outputs. `label` gives a token's text."""
    log_probs: dict[_Ids, float] = {}
    for step, (texts, scores) in enumerate(zip(row["held_tokens"], row["held_score"], strict=True)):
        for tokens, score in zip(texts.tolist(), scores.tolist(), strict=True):
            if score > EMPTY / 2:
                log_probs[tuple(tokens[: step + 1])] = score
    results = []
    for tokens, count, score in zip(row["tokens"], row["count"], row["score"], strict=True):
        if score > EMPTY / 2:
            results.append(tuple(tokens[:count].tolist()))
            log_probs[results[-1]] = float(score * search.penalty_of(count))

    def extensions(text: _Ids) -> list[_Ids]:
        """The texts with one more token, the likeliest first."""
        return sorted((x for x in log_probs if x[:-1] == text), key=lambda x: -log_probs[x])

    def branch(text: _Ids) -> Branch:
        """The branch that begins with the last token of `text`."""
        first = len(text) - 1
        while len(longer := extensions(text)) == 1:
            (text,) = longer
        leads_to = [result[: len(text)] == text for result in results]
        tokens = list(map(label, text[first:]))
        return Branch(
            tokens, log_probs[text], any(leads_to), leads_to[0], list(map(branch, longer))
        )

    return list(map(branch, extensions(())))
