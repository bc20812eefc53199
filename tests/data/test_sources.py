import gzip

import pytest

from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.readers.sources import open_source
from mtf_lib.data.tokenizing import cached_corpus
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.system.errors import UserError


def texts(*patterns):
    return ["".join(document) for document in open_source(list(map(str, patterns))).documents()]


def test_files_globs_and_folders(tmp_path):
    folder = tmp_path / "data [1]"
    folder.mkdir()
    (folder / "b.txt").write_text("one\n\ntwo\n")
    (folder / ".hidden").write_bytes(b"\xff")
    lines = '\ufeff{"text": "a\u2028b"}\r\n\r\n{"id": 1, "Text": "c"}'
    (folder / "a.JSONL.gz").write_bytes(gzip.compress(lines.encode()))
    assert texts(folder) == ["a\u2028b", "c", "one\n\ntwo\n"]
    assert texts(tmp_path / "**/*.txt", folder / "a.JSONL.gz") == ["one\n\ntwo\n", "a\u2028b", "c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "a.txt does not exist"),
        ("a.txt", " \n", "a.txt is empty"),
        ("a.jsonl", '{"text": ""}\n', "a.jsonl is empty"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: not JSON"),
        ("a.jsonl", '{"body": "a"}', r"line 1: expected one field 'text'.*\['body'\]"),
        ("a.jsonl", '{"text": null}', "line 1: 'text' must be a string, not null"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: .*surrogate"),
        ("a.jsonl", '["a"]', "line 1: expected an object"),
        pytest.param("a.jsonl", "[" * 10**5, "line 1: .*nested too deeply", id="deep"),
        ("a.txt.gz", "plain", "Cannot read .*a.txt.gz"),
        ("a.csv", "a,b\nc,d,e", "line 2: 3 column"),
        ("a.csv", 'a,b\n"c,d\ne,f', "line 2: .*quote"),
        ("a.csv", "inputs,targets\n", "a.csv is empty"),
        ("a.tsv", "a\tb\tc", "line 1: .*has 3.*--fields"),
        ("a.tsv", "a\tb\n\nc d", "line 3: 1 column"),
        ("a.jsonl", '{"inputs": "a", "targets": ["b"]}', "line 1: 'targets' must be a string"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        texts(tmp_path / name)


def test_an_edited_file_is_tokenized_again(tmp_path):
    for text in "one", "two":
        (tmp_path / "a.txt").write_text(text)
        corpus = cached_corpus(
            open_source([str(tmp_path / "a.txt")]), ByteVocabulary(), ContinuationExamples()
        )
        assert ByteVocabulary().decode(corpus.tokens(0, corpus.size).tolist()) == text
