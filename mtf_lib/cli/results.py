"""Writing a command's results, without harm to any other file."""

import gzip
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mtf_lib.config import parsing
from mtf_lib.data.readers.sources import input_files
from mtf_lib.runners.base import Runner
from mtf_lib.system import files, text_files
from mtf_lib.system.checks import as_list
from mtf_lib.system.errors import UserError

# The files of a model directory that the run needs.
_RUN_FILES = (
    "config.gin",
    "vocab.json",
    "vocab.model",
    "metrics.jsonl",
    "checkpoint",
    "lease.json",
)
# What the pages of `mtf plan` and of `mtf inspect` begin with.
_OWN_PAGE = re.compile(
    rb'<!doctype html>\s*<html lang="en"><meta charset="utf-8">(<meta name="viewport"[^>]*>\s*)?'
    rb"<title>(Attention|[\d,]+ parameters on [^<]*)</title>"
)


def _files_read(options: Namespace) -> Iterator[str]:
    """The files that a command reads."""
    for pattern in as_list("--input", options.input):
        yield from input_files(pattern)
    for name in options.gin_file:
        yield from parsing.files_of(name)
    for name in options.module_import:
        module_path = getattr(sys.modules.get(name), "__file__", None)
        if module_path:
            yield module_path
    if options.vocab:
        yield options.vocab
    model_dir = files.absolute(options.model_dir)
    yield from (f"{model_dir}/{name}" for name in _RUN_FILES)
    for step in files.list_folder(f"{model_dir}/checkpoints"):
        folder = f"{model_dir}/checkpoints/{step}"
        yield from (f"{folder}/{name}" for name in files.list_folder(folder))


def check_output(options: Namespace) -> None:
    """Refuses an `--output` that is one of the command's inputs, under any name."""
    if options.output is None or files.is_pipe(options.output):
        return
    if not files.exists(files.absolute(options.output)):
        return
    for path in _files_read(options):
        if files.is_same_file(options.output, path):
            raise UserError(f"--output would overwrite {path}, which this command reads.")


def check_page(path: str | None) -> None:
    """Refuses an `--html` that would replace anything but a page of ours."""
    if path is None or files.is_pipe(path):
        return
    status = files.stat(files.absolute(path))
    if status is None or status.is_directory or not status.length:
        return
    with text_files.reading_bytes(files.absolute(path)) as file:
        if not _OWN_PAGE.match(file.read(1024)):
            raise UserError(f"--html would overwrite {path}, which mtf_lib did not write.")


@contextmanager
def _open_output(path: str) -> Iterator[Callable[[str], Any]]:
    """Gives a function that writes text to `path`, compressed if it ends in .gz or .zst."""
    try:
        with ExitStack() as stack:
            file = stack.enter_context(files.gfile.GFile(files.absolute(path), "wb"))
            file.write(b"")  # Opens it, so that a bad path is reported before the work.
            if path.lower().endswith(".gz"):
                file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file, mtime=0))
            elif path.lower().endswith(".zst"):
                file = stack.enter_context(text_files.zstd.ZstdFile(file, "w"))
            yield lambda text: file.write(text.encode())
    except files.STORAGE_ERRORS as error:
        raise UserError(f"Cannot write {path}: {files.reason(error)}.") from error


def write_file(path: str, content: str) -> None:
    """Writes a text to `path`, compressed if it ends in .gz or .zst."""
    with _open_output(path) as write:
        write(content)


@contextmanager
def results_file(options: Namespace, runner: Runner) -> Iterator[Callable[[str], None]]:
    """Gives a function that writes a line to `--output`, or else to standard output.

    On any host but the leader, the function does nothing.
    """
    if not runner.hosts.is_leader:
        yield lambda _: None
    elif options.output is None:
        yield lambda line: print(line, flush=True)
    else:
        check_output(options)
        with _open_output(options.output) as write:
            yield lambda line: write(line + "\n")
