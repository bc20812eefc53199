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
_MOST_COMPARED_FILES, _MOST_COUNTED_LINES = 16, 100_000


def _sides(pattern: str) -> tuple[str, str]:
    """The two paths or globs. If they hold commas themselves, the cut is where both exist."""
    text = pattern.removeprefix(PREFIX)
    cuts = [(text[:n].strip(), text[n + 1 :].strip()) for n, x in enumerate(text) if x == ","]
    cuts = [cut for cut in cuts if all(cut)]
    if len(cuts) == 1:
        return cuts[0]
    for source, target in cuts:
        with suppress(UserError):
            if paths_of(source) and paths_of(target):
                return source, target
    raise UserError(f"{pattern} must name two files that exist, as in {PREFIX}train.en,train.de.")


def absolute_aligned(pattern: str) -> str:
    return PREFIX + ",".join(map(absolute_glob, _sides(pattern)))


def aligned_paths(pattern: str, notes: Notes | None = None) -> list[tuple[str, str]]:
    """Each file of sources with its file of targets. Several are matched in order of name."""
    sources, targets = (paths_of(side, notes) for side in _sides(pattern))
    if len(sources) != len(targets):
        raise UserError(
            f"{pattern} names {len(sources)} file(s) of sources, and {len(targets)} of targets."
        )
    for path in filter(holds_records, sources + targets):
        raise UserError(f"{path} is named as a table or as JSON, but {PREFIX} reads plain text.")
    return list(zip(sources, targets, strict=True))


def aligned_records(source: str, target: str, reading: Reading, notes: Notes) -> Iterator[Record]:
    """A record for each line. Blank lines after the end of the other file do not count."""
    paths, counts = (source, target), [0, 0]
    blank, is_uneven = 0, False
    sides = (text_files.read_lines(path, reading.text_format) for path in paths)
    for number, lines in enumerate(itertools.zip_longest(*sides), 1):
        counts = [number if line else count for line, count in zip(lines, counts, strict=True)]
        given, wanted = (line[1] if line else "" for line in lines)
        if not (given.strip() or wanted.strip()):
            blank += 1
        elif None in lines:
            is_uneven = True
        else:
            yield Record(f"{source}, line {number}", {"inputs": given, "targets": wanted})
    if is_uneven:
        raise UserError(
            f"{source} has {counts[0]:,} lines and {target} has {counts[1]:,}, so they are not "
            "aligned."
        )
    if blank:
        notes.info(f"Left out {blank} line(s) that are blank in both {source} and {target}.")


def _stem(path: str) -> str:
    """That of `train.en` and of `train.de.txt.gz` is `train`."""
    folder, name = posixpath.split(path)
    return f"{folder}/{name.partition('.')[0]}"


def _count_lines(path: str, reading: Reading) -> int:
    lines = text_files.read_lines(path, reading.text_format)
    try:
        return sum(1 for _, line in itertools.islice(lines, _MOST_COUNTED_LINES) if line.strip())
    except UserError:  # A line is too long to be a sentence. Running text may have such.
        return 0


def note_if_aligned(paths: Sequence[str], reading: Reading, notes: Notes) -> None:
    """Warns of two files of running text that look like the two sides of a set of pairs."""
    texts = [path for path in paths if not holds_records(path)]
    if len(texts) > _MOST_COMPARED_FILES:
        return
    for first, second in itertools.combinations(texts, 2):
        if len(texts) > 2 and _stem(first) != _stem(second):
            continue
        lines = _count_lines(first, reading)
        if lines == _MOST_COUNTED_LINES and _stem(first) != _stem(second):
            continue
        if lines > 1 and lines == _count_lines(second, reading):
            notes.warning(
                f"{first} and {second} are read as two documents. If each line of one goes with "
                f"that line of the other, give --data '{PREFIX}{first},{second}'."
            )
            return
