"""What `--data` names: files, globs, folders, TFDS data sets, or the built-in text."""

import glob
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from mtf_lib.core import files
from mtf_lib.core.errors import UserError
from mtf_lib.data import tfds_source
from mtf_lib.data.formats import Document, documents_in


@dataclass(frozen=True)
class Source:
    """Documents that can be read again and again.

    Attributes:
        identity: Cheap to get, and changes whenever the documents may have.
    """

    name: str
    identity: str
    documents: Callable[[], Iterable[Document]]


def absolute_pattern(pattern: str) -> str:
    """`pattern` in a form that names the same data from any folder."""
    if pattern.startswith(tfds_source.PREFIX):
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


def _files_under(path: str) -> Iterator[str]:
    if not files.gfile.isdir(path):
        yield path
        return
    for name in sorted(name.rstrip("/") for name in files.gfile.listdir(path)):
        if not name.startswith("."):
            yield from _files_under(f"{path}/{name}")


def _matches(pattern: str) -> list[str]:
    if files.gfile.exists(pattern):
        found = [pattern]
    elif files.is_remote(pattern):
        found = files.gfile.glob(pattern)
    else:
        found = glob.glob(pattern, recursive=True)
    paths = list(dict.fromkeys(path for match in sorted(found) for path in _files_under(match)))
    if not paths:
        problem = "holds no file" if found else "does not exist, and matches no file"
        raise UserError(f"The data {pattern} {problem}.")
    return paths


def _file_identity(path: str) -> str:
    if files.is_remote(path):
        remote = files.gfile.stat(path)
        return f"{path} {remote.length} {remote.mtime_nsec}"
    if not os.path.isfile(path):
        raise UserError(f"The data {path} is not a regular file. Save it to one first.")
    local = os.stat(path)
    return f"{path} {local.st_size} {local.st_mtime_ns} {local.st_ctime_ns}"


def _one_source(pattern: str, split: str) -> Source:
    if pattern.startswith(tfds_source.PREFIX):
        dataset = tfds_source.Dataset(pattern, split)
        return Source(pattern, dataset.identity, dataset.documents)
    try:
        paths = _matches(absolute_pattern(pattern))
        identity = "\n".join(map(_file_identity, paths))
    except files.STORAGE_ERRORS as error:
        raise UserError(f"Cannot read the data {pattern}: {files.reason(error)}.") from error
    return Source(
        pattern, identity, lambda: itertools.chain.from_iterable(map(documents_in, paths))
    )


def open_source(patterns: Sequence[str], split: str = "train") -> Source:
    """The documents of all `patterns`, in order. `split` is the default for a TFDS data set."""
    if not patterns:
        return built_in_source()
    parts = [_one_source(pattern, split) for pattern in patterns]
    others = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
    return Source(
        parts[0].name + others,
        "\n".join(part.identity for part in parts),
        lambda: (document for part in parts for document in part.documents()),
    )
