"""What `--data` names: files, globs, folders, TFDS data sets, made-up pairs, or built-in text."""

import functools
import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from mtf_lib.data.examples import Document, Example, Pair, Preprocessor, Record
from mtf_lib.data.readers import generated, tfds
from mtf_lib.data.readers.formats import examples_in, records_in
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, progress_bar

MAX_FOLDER_DEPTH = 64
# What Windows, macOS and Office leave in a folder.
_CLUTTER = re.compile(r"__MACOSX|(eh)?thumbs\.db|desktop\.ini|Icon\r|~\$.*", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """Examples that can be read again and again.

    Attributes:
        identity: Cheap to get, and changes whenever the examples may have.
    """

    name: str
    identity: str
    examples: Callable[[], Iterable[Example]]

    def documents(self) -> Iterator[Document]:
        """All its text. A pair counts as two documents."""
        for x in self.examples():
            yield from ([x.inputs], [x.targets]) if isinstance(x, Pair) else [x]

    def alike_examples(self) -> Iterator[Example]:
        """All pairs, or all documents."""
        pair, documents = None, False
        for example in self.examples():
            if isinstance(example, Pair):
                pair = example
            else:
                documents = True
            if pair and documents:
                raise UserError(
                    f"The data {self.name} has both documents and pairs ({pair.where}). To train "
                    "on both, make them two of Data.tasks."
                )
            yield example


def absolute_pattern(pattern: str) -> str:
    """`pattern` in a form that names the same data from any folder."""
    if pattern.startswith((tfds.PREFIX, generated.PREFIX)):
        return pattern
    if files.is_remote(pattern) or os.path.exists(pattern):
        return files.absolute(pattern)
    return os.path.normpath(os.path.join(glob.escape(os.getcwd()), os.path.expanduser(pattern)))


def built_in_source() -> Source:
    """The language reference that ships with Python, for `help()`."""
    from pydoc_data.topics import topics

    # Several topics repeat others, which would leak training text into the held-out part.
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = "\n\n".join(dict.fromkeys(paragraphs))
    return Source("the built-in text", hashlib.sha256(text.encode()).hexdigest(), lambda: [[text]])


class _Walk:
    """Lists the files under a path, by name, and keeps count of the clutter."""

    def __init__(self) -> None:
        self.clutter: set[str] = set()

    def keeps(self, path: str) -> bool:
        if is_clutter := _CLUTTER.fullmatch(os.path.basename(path.rstrip("/"))):
            self.clutter.add(path)
        return not is_clutter

    def files_under(self, path: str, seen: dict[str, str], depth: int = 0) -> Iterator[str]:
        """`seen` has the path by which each folder was reached."""
        if not files.gfile.isdir(path):
            yield path
            return
        if depth > MAX_FOLDER_DEPTH:
            raise UserError(f"{path} lies deeper than the limit of {MAX_FOLDER_DEPTH} folders.")
        real = path if files.is_remote(path) else os.path.realpath(path)
        if seen.setdefault(real, path) != path:
            raise UserError(
                f"{path} and {seen[real]} are the same folder, so its files would be read again. "
                "Remove the link."
            )
        try:
            names = sorted(name.rstrip("/") for name in files.gfile.listdir(path))
        except UnicodeError as error:
            raise UserError(f"{path} holds a name that is not UTF-8. Rename it.") from error
        for name in names:
            if not name.startswith(".") and self.keeps(f"{path}/{name}"):
                yield from self.files_under(f"{path}/{name}", seen, depth + 1)


def _globbed(pattern: str) -> list[str]:
    if files.is_remote(pattern):
        return files.gfile.glob(pattern)
    if start := re.match(r"(.*?/)\*\*(/|$)", pattern):
        # Python's glob would follow a circle of links, or any depth, for as long as it could.
        for folder in glob.glob(start[1]):
            for _ in _Walk().files_under(os.path.normpath(folder), {}):
                pass
    return list(map(files.absolute, glob.glob(pattern, recursive=True)))


@functools.cache  # Data is listed several times.
def _report_clutter(pattern: str, count: int, first: str) -> None:
    log.info("Left out %d system file(s) of %s, such as %s", count, pattern, first)


def _matches(pattern: str) -> list[str]:
    walk = _Walk()
    found = [pattern] if files.gfile.exists(pattern) else [*filter(walk.keeps, _globbed(pattern))]
    paths = list(dict.fromkeys(x for match in sorted(found) for x in walk.files_under(match, {})))
    if not paths:
        problem = "holds no file" if found else "does not exist, and matches no file"
        raise UserError(f"The data {pattern} {problem}.")
    if walk.clutter:
        _report_clutter(pattern, len(walk.clutter), min(walk.clutter))
    return paths


def paths_of(pattern: str) -> list[str]:
    try:
        return _matches(absolute_pattern(pattern))
    except files.STORAGE_ERRORS as error:
        raise UserError(f"Cannot read the data {pattern}: {files.reason(error)}.") from error


def _file_identity(path: str) -> str:
    if files.is_remote(path):
        remote = files.gfile.stat(path)
        return f"{path} {remote.length} {remote.mtime_nsec}"
    if not os.path.isfile(path):
        raise UserError(f"The data {path} is not a regular file. Save it to one first.")
    local = os.stat(path)
    return f"{path} {local.st_size} {local.st_mtime_ns} {local.st_ctime_ns}"


def _preprocessed(
    name: str, records: Callable[[], Iterable[Record]], preprocessor: Preprocessor
) -> Source:
    """Nothing tells whether code has changed, so the identity is a digest of what it gives."""
    digest, left_out = hashlib.sha256(), 0
    for record in progress_bar("Preprocessing", iterable=records(), unit=" records", leave=False):
        examples = list(record.preprocessed(preprocessor))
        left_out += not examples
        for x in examples:
            digest.update(repr((x.inputs, x.targets) if isinstance(x, Pair) else x).encode())
    if left_out:
        log.warning("The preprocessor left out %d record(s) of %s.", left_out, name)
    return Source(
        name,
        digest.hexdigest(),
        lambda: (x for record in records() for x in record.preprocessed(preprocessor)),
    )


def _one_source(
    pattern: str, split: str, fields: Sequence[str], preprocessor: Preprocessor | None
) -> Source:
    if pattern.startswith(tfds.PREFIX):
        dataset = tfds.Dataset(pattern, split)
        if preprocessor:
            return _preprocessed(pattern, dataset.records, preprocessor)
        chosen = dataset.choose_features(fields)
        return Source(
            pattern,
            f"{dataset.identity} {chosen}",
            lambda: (record.example(chosen) for record in dataset.records(chosen)),
        )
    if pattern.startswith(generated.PREFIX):
        records = generated.generated_records(pattern, split)
        if preprocessor:
            return _preprocessed(pattern, records, preprocessor)
        return Source(
            pattern, f"{pattern} {split} {fields}", lambda: (x.example(fields) for x in records())
        )
    paths = paths_of(pattern)
    try:
        identity = "\n".join([*map(_file_identity, paths), *fields])
    except files.STORAGE_ERRORS as error:
        raise UserError(f"Cannot read the data {pattern}: {files.reason(error)}.") from error
    if preprocessor:
        return _preprocessed(
            pattern, lambda: (x for path in paths for x in records_in(path, fields)), preprocessor
        )
    return Source(
        pattern, identity, lambda: (x for path in paths for x in examples_in(path, fields))
    )


def joined(parts: Sequence[Source]) -> Source:
    others = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
    return Source(
        parts[0].name + others,
        "\n".join(part.identity for part in parts),
        lambda: (example for part in parts for example in part.examples()),
    )


def open_source(
    patterns: Sequence[str],
    split: str = "train",
    fields: Sequence[str] = (),
    preprocessor: Preprocessor | None = None,
) -> Source:
    """The examples of all `patterns`, in order. `split` is the default for a TFDS data set."""
    if patterns:
        return joined([_one_source(pattern, split, fields, preprocessor) for pattern in patterns])
    if preprocessor:
        raise UserError("A preprocessor needs data to read. Name some with --data.")
    return built_in_source()
