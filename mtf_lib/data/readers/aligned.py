"""`aligned:SOURCE,TARGET`: two files in which each line translates the same line of the other."""

import itertools
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress

from mtf_lib.data.readers.formats import holds_records
from mtf_lib.data.readers.listing import absolute_glob, paths_of
from mtf_lib.data.reading import Notes, Reading
from mtf_lib.data.records import Record
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError

PREFIX = "aligned:"
# Counting the lines of more files, or of longer ones, would delay the start for a mere hint.
_MOST_COMPARED_FILES = 16
_MOST_COUNTED_LINES = 100_000


def split_pattern(pattern: str) -> tuple[str, str]:
    """The path or glob of the sources, and that of the targets.

    If they hold commas themselves, the pattern is cut at the comma where both sides exist.
    """
    text = pattern.removeprefix(PREFIX)
    commas = [index for index, character in enumerate(text) if character == ","]
    cuts = [(text[:comma].strip(), text[comma + 1 :].strip()) for comma in commas]
    cuts = [(source, target) for source, target in cuts if source and target]
    if len(cuts) == 1:
        return cuts[0]
    for source, target in cuts:
        with suppress(UserError):
            if paths_of(source) and paths_of(target):
                return source, target
    raise UserError(f"{pattern} must name two files that exist, as in {PREFIX}train.en,train.de.")


def absolute_aligned(pattern: str) -> str:
    """An `aligned:SOURCE,TARGET` pattern with both paths made absolute."""
    return PREFIX + ",".join(map(absolute_glob, split_pattern(pattern)))


def aligned_paths(pattern: str, notes: Notes | None = None) -> list[tuple[str, str]]:
    """Each file of sources with its file of targets. Several are matched in order of name.

    `pattern` is `aligned:SOURCE,TARGET`, where each side is a path or a glob of parallel text.
    """
    source_pattern, target_pattern = split_pattern(pattern)
    sources = paths_of(source_pattern, notes)
    targets = paths_of(target_pattern, notes)
    if len(sources) != len(targets):
        raise UserError(
            f"{pattern} names {len(sources)} file(s) of sources, and {len(targets)} of targets."
        )
    for path in sources + targets:
        if holds_records(path):
            raise UserError(
                f"{path} is named as a table or as JSON, but {PREFIX} reads plain text."
            )
    return list(zip(sources, targets, strict=True))


def aligned_records(source: str, target: str, reading: Reading, notes: Notes) -> Iterator[Record]:
    """An input-target record for each line of the file `source` and the same line of `target`.

    Lines that are blank in both are skipped. It raises if one file has text past the other's end.
    """
    source_lines = text_files.read_lines(source, reading.text_format)
    target_lines = text_files.read_lines(target, reading.text_format)
    source_length = target_length = num_blank = 0
    is_uneven = False
    pairs = itertools.zip_longest(source_lines, target_lines)
    for number, (source_line, target_line) in enumerate(pairs, 1):
        inputs = targets = ""
        if source_line:
            source_length, inputs = source_line
        if target_line:
            target_length, targets = target_line
        if not (inputs.strip() or targets.strip()):
            num_blank += 1
        elif source_line is None or target_line is None:
            is_uneven = True  # Reading goes on, to count the longer file's lines.
        else:
            yield Record(f"{source}, line {number}", {"inputs": inputs, "targets": targets})
    if is_uneven:
        raise UserError(
            f"{source} has {source_length:,} lines and {target} has {target_length:,}, so they "
            "are not aligned."
        )
    if num_blank:
        notes.info(f"Left out {num_blank} line(s) that are blank in both {source} and {target}.")


def _stem(path: str) -> str:
    """The path without any suffix: `train.en` and `train.de.txt.gz` both give `train`."""
    folder, name = posixpath.split(path)
    return f"{folder}/{name.partition('.')[0]}"


def _count_lines(path: str, reading: Reading) -> int:
    """How many of a file's first `_MOST_COUNTED_LINES` lines are not blank."""
    lines = text_files.read_lines(path, reading.text_format)
    try:
        return sum(1 for _, line in itertools.islice(lines, _MOST_COUNTED_LINES) if line.strip())
    except UserError:  # A line is too long to be a sentence. Running text may have such.
        return 0


def note_if_aligned(paths: Sequence[str], reading: Reading, notes: Notes) -> None:
    """Warns of two files of running text that look like the two sides of a set of pairs.

    The sign is an equal number of lines, as in parallel text that was given without `aligned:`.
    """
    text_paths = [path for path in paths if not holds_records(path)]
    if len(text_paths) > _MOST_COMPARED_FILES:
        return
    for first, second in itertools.combinations(text_paths, 2):
        if len(text_paths) > 2 and _stem(first) != _stem(second):
            continue
        num_lines = _count_lines(first, reading)
        if num_lines == _MOST_COUNTED_LINES and _stem(first) != _stem(second):
            continue
        if num_lines > 1 and num_lines == _count_lines(second, reading):
            notes.warning(
                f"{first} and {second} are read as two documents. If each line of one goes with "
                f"that line of the other, give --data '{PREFIX}{first},{second}'."
            )
            return
