"""Comparing decoded texts with their references."""

import unicodedata
from collections.abc import Sequence

import sacrebleu
from rapidfuzz.distance import Levenshtein
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import Tokenizer

from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.jobs.evaluation.sari import sari

_ROUGES = ("rouge1", "rouge2", "rougeL")


def _with_word_breaks(character: str) -> str:
    """A character as it is, or with the spaces that make `str.split` part words there."""
    is_part_of_word = unicodedata.category(character).startswith(("L", "M", "N"))
    if not is_part_of_word:  # It is no letter, mark or number.
        return " "
    # Chinese and Japanese have no spaces, so each of their characters counts as a word.
    return f" {character} " if unicodedata.east_asian_width(character) == "W" else character


class _AnyScriptTokenizer(Tokenizer):
    """Splits words for ROUGE as the library's own tokenizer does, but not only in ASCII."""

    def tokenize(self, text: str) -> list[str]:
        """The words of a text in lower case, in any script, for ROUGE to compare."""
        return "".join(map(_with_word_breaks, text.lower())).split()


def _edit_rate(outputs: Sequence[Sequence], references: Sequence[Sequence]) -> float:
    """The total edit distance from outputs to references, over the references' total length."""
    edits = sum(map(Levenshtein.distance, outputs, references))
    return edits / max(sum(map(len, references)), 1)


def compare_transcripts(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """The error rates of words and of characters, without regard to case or punctuation."""

    def words(texts: Sequence[str]) -> list[list[str]]:
        # An apostrophe is within its word.
        joined = (
            text.replace("'", "").replace("\N{RIGHT SINGLE QUOTATION MARK}", "") for text in texts
        )
        return [_AnyScriptTokenizer().tokenize(text) for text in joined]

    written, said = words(outputs), words(references)
    return {
        "word_error_rate": _edit_rate(written, said),
        "character_error_rate": _edit_rate(
            *([" ".join(x) for x in side] for side in (written, said))
        ),
        "exact_match": sum(x == y for x, y in zip(written, said, strict=True)) / len(said),
    }


def compare_texts(
    outputs: Sequence[str],
    references: Sequence[str],
    vocabulary: Vocabulary,
    inputs: Sequence[str] = (),
) -> dict[str, float]:
    """Exact match, edit distance in tokens, word error rate, BLEU and ROUGE, by name.

    With the `inputs` that the outputs are for, it also gives SARI. That, BLEU and ROUGE are out of
    100. White space at either end of a text does not count.
    """

    def tokens(texts: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in vocabulary.encode_all(texts)]

    def words(texts: Sequence[str]) -> list[list[str]]:
        return [text.split() for text in texts]

    outputs = [text.strip() for text in outputs]
    references = [text.strip() for text in references]
    pairs = list(zip(outputs, references, strict=True))
    metrics = {
        "exact_match": sum(output == reference for output, reference in pairs) / len(pairs),
        "edit_distance": _edit_rate(tokens(outputs), tokens(references)),
        "word_error_rate": _edit_rate(words(outputs), words(references)),
        "bleu": sacrebleu.corpus_bleu(outputs, [references], force=True).score,
    }
    scorer = RougeScorer(_ROUGES, tokenizer=_AnyScriptTokenizer())
    rouge_by_pair = [scorer.score(reference, output) for output, reference in pairs]
    for name in _ROUGES:
        metrics[name] = 100 * sum(rouge[name].fmeasure for rouge in rouge_by_pair) / len(pairs)
    if inputs:
        by_pair = map(sari, words(inputs), words(outputs), words(references))
        metrics["sari"] = 100 * sum(by_pair) / len(pairs)
    return metrics
