"""Comparing decoded texts with their references."""

import unicodedata
from collections.abc import Sequence

import sacrebleu
from rapidfuzz.distance import Levenshtein
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import Tokenizer

from mtf_lib.data.vocabulary.kinds import Vocabulary

_ROUGES = ("rouge1", "rouge2", "rougeL")


def _spaced(letter: str) -> str:
    if unicodedata.category(letter)[0] not in "LMN":
        return " "
    # Chinese and Japanese have no spaces, so each of their characters counts as a word.
    return f" {letter} " if unicodedata.east_asian_width(letter) == "W" else letter


class _Words(Tokenizer):
    """As the library's own, which knows only ASCII, but in any script."""

    def tokenize(self, text: str) -> list[str]:
        return "".join(map(_spaced, text.lower())).split()


def _errors_per_item(outputs: Sequence[Sequence], references: Sequence[Sequence]) -> float:
    edits = sum(map(Levenshtein.distance, outputs, references))
    return edits / max(sum(map(len, references)), 1)


def compare_texts(
    outputs: Sequence[str], references: Sequence[str], vocabulary: Vocabulary
) -> dict[str, float]:
    """BLEU and ROUGE are out of 100. White space at either end of a text does not count."""
    outputs, references = ([text.strip() for text in x] for x in (outputs, references))
    pairs = list(zip(outputs, references, strict=True))
    scorer = RougeScorer(_ROUGES, tokenizer=_Words())
    rouges = [scorer.score(reference, output) for output, reference in pairs]
    tokens = ([ids.tolist() for ids in vocabulary.encode_all(x)] for x in (outputs, references))
    words = ([text.split() for text in x] for x in (outputs, references))
    return {
        "exact_match": sum(output == reference for output, reference in pairs) / len(pairs),
        "edit_distance": _errors_per_item(*tokens),
        "word_error_rate": _errors_per_item(*words),
        "bleu": sacrebleu.corpus_bleu(outputs, [references], force=True).score,
        **{name: 100 * sum(x[name].fmeasure for x in rouges) / len(pairs) for name in _ROUGES},
    }
