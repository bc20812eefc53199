import errno
import gzip
import os

import pytest

from mtf_lib.system import files, stored, text_files
from mtf_lib.system.errors import JobError, UserError


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "é\nb\n".encode()),
        ("with space é.txt", "\ufeffé\r\nb".encode()),
        ("a.TXT.GZ", gzip.compress("é\rb\r".encode(), mtime=0)),
    ],
    ids=["clean", "bom and crlf", "gzip"],
)
def test_lines_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    for path in f"{tmp_path}/{name}", f"file://{tmp_path}/{name}":
        assert list(text_files.read_lines(path)) == [(1, "é"), (2, "b")]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a\n\xe9\n", "line 2: this is not UTF-8"), ("ab".encode("utf-16-le"), "UTF-16")],
)
def test_another_encoding_is_named(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    for read in text_files.read_lines, text_files.read_blocks:
        with pytest.raises(UserError, match=message):
            list(read(str(tmp_path / "a")))


def test_a_line_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_CHARACTERS", 5)
    (tmp_path / "a").write_text("abc\nabcdefg\n")
    with pytest.raises(UserError, match="line 2: longer than the limit"):
        list(text_files.read_lines(str(tmp_path / "a")))


@pytest.mark.parametrize(("code", "tries"), [(errno.EIO, 3), (errno.ENOSPC, 1)])
def test_only_a_failure_that_may_pass_is_retried(monkeypatch, code, tries):
    monkeypatch.setattr(files, "RETRY_PAUSES", (0, 0))
    calls = []

    def attempt():
        calls.append(1)
        raise OSError(code, os.strerror(code))

    with pytest.raises(JobError, match="Cannot write x"):
        files.retrying("write x", attempt)
    assert len(calls) == tries


def test_a_record_from_a_later_release_is_refused(tmp_path):
    path = str(tmp_path / "a.json")
    assert stored.read_record(path, 1) is None
    stored.write_record(path, 2, {"a": 1})
    assert stored.read_record(path, 2) == {"a": 1}
    with pytest.raises(UserError, match="format version 2"):
        stored.read_record(path, 1)
