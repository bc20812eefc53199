"""BLEU of translations that stand one on a line."""

from collections.abc import Sequence

import sacrebleu

from mtf_lib.system import files, text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.text_files import TextFormat


def _stripped_lines(path: str, encoding: str | None) -> list[str]:
    numbered = text_files.read_lines(files.absolute(path), TextFormat(encoding))
    return [line.strip() for _, line in numbered]


def _last_text_line(lines: Sequence[str]) -> int:
    """The number, from 1, of the last line that is not blank. 0 if all are."""
    return max((number for number, line in enumerate(lines, 1) if line), default=0)


def aligned_lines(*paths: str, encoding: str | None = None) -> list[list[str]]:
    """The lines of each file, checked to be equally many.

    A blank line is an empty text. Those after the last text of all the files do not count.
    """
    text_files.check_encoding(encoding)
    lines_by_file = [_stripped_lines(path, encoding) for path in paths]
    count = max(map(_last_text_line, lines_by_file), default=0)
    if not count:
        raise UserError(f"{' and '.join(paths)} are empty.")
    lines_by_file = [lines[:count] for lines in lines_by_file]
    if any(len(lines) < count for lines in lines_by_file):
        sizes = [
            f"{path} has {len(lines)}" for path, lines in zip(paths, lines_by_file, strict=True)
        ]
        raise UserError(f"The files differ in their numbers of lines: {', and '.join(sizes)}.")
    return lines_by_file


def bleu(translations: Sequence[str], references: Sequence[str], tokenize: str) -> dict[str, float]:
    """Corpus BLEU out of 100, with and without letter case, by sacreBLEU's tokenizer `tokenize`."""

    def score(lowercase: bool) -> float:
        result = sacrebleu.corpus_bleu(
            translations, [references], tokenize=tokenize, lowercase=lowercase, force=True
        )
        return round(result.score, 6)

    return {"bleu": score(lowercase=False), "bleu_uncased": score(lowercase=True)}
