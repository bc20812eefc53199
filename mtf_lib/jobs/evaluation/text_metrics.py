"""Comparing decoded texts with their references."""

import unicodedata
from collections.abc import Callable, Sequence

import sacrebleu
from rapidfuzz.distance import Levenshtein
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import Tokenizer

from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.jobs.evaluation.sari import sari

_ROUGES = ("rouge1", "rouge2", "rougeL")
# An apostrophe is within its word.
_NO_APOSTROPHES = str.maketrans("", "", "'\N{RIGHT SINGLE QUOTATION MARK}")


def _plain(text: str) -> str:
    """A text in lower case, with one space for each run of all but letters, marks and numbers."""
    kept = (x if unicodedata.category(x).startswith(("L", "M", "N")) else " " for x in text.lower())
    return " ".join("".join(kept).split())


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) == "W"


def _is_unspaced(character: str) -> bool:
    """Whether it is of Chinese or Japanese, which unlike Korean put no spaces between words."""
    return _is_wide(character) and not unicodedata.name(character, "").startswith("HANGUL")


def _words_of(text: str, stands_alone: Callable[[str], bool]) -> list[str]:
    """The plain words of a text. A character that `stands_alone` counts as one."""
    return "".join(f" {x} " if stands_alone(x) else x for x in _plain(text)).split()


class _AnyScriptTokenizer(Tokenizer):
    """Splits words for ROUGE as the library's own tokenizer does, but not only in ASCII."""

    def tokenize(self, text: str) -> list[str]:
        """The words of a text in lower case, in any script, for ROUGE to compare."""
        return _words_of(text, _is_wide)


def _edit_rate(outputs: Sequence[Sequence], references: Sequence[Sequence]) -> float:
    """The total edit distance from outputs to references, over the references' total length."""
    edits = sum(map(Levenshtein.distance, outputs, references))
    return edits / max(sum(map(len, references)), 1)


def _bleu(outputs: Sequence[str], references: Sequence[str]) -> float:
    """By words, or by characters if most of the references are Chinese or Japanese."""
    text = "".join(references)
    tokenizer = "zh" if 2 * sum(map(_is_unspaced, text)) > len(text) else "13a"
    return sacrebleu.corpus_bleu(outputs, [references], force=True, tokenize=tokenizer).score


def compare_transcripts(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """The error rates of words and of characters, without regard to case or punctuation."""

    def words(texts: Sequence[str]) -> list[list[str]]:
        return [_words_of(text.translate(_NO_APOSTROPHES), _is_unspaced) for text in texts]

    def characters(texts: Sequence[list[str]]) -> list[str]:
        return [
            "".join(x if _is_unspaced(x[0]) else f"{x} " for x in text).strip() for text in texts
        ]

    written, said = words(outputs), words(references)
    return {
        "word_error_rate": _edit_rate(written, said),
        "character_error_rate": _edit_rate(characters(written), characters(said)),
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
        "bleu": _bleu(outputs, references),
    }
    scorer = RougeScorer(_ROUGES, tokenizer=_AnyScriptTokenizer())
    rouge_by_pair = [scorer.score(reference, output) for output, reference in pairs]
    for name in _ROUGES:
        metrics[name] = 100 * sum(rouge[name].fmeasure for rouge in rouge_by_pair) / len(pairs)
    if inputs:
        by_pair = map(sari, words(inputs), words(outputs), words(references))
        metrics["sari"] = 100 * sum(by_pair) / len(pairs)
    return metrics
