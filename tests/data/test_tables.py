import gzip

import pytest

from mtf_lib.data.readers.sources import open_source
from mtf_lib.data.reading import Reading
from mtf_lib.system.errors import UserError

PAIRS = [("one, two", 'a "b"'), ("é", "2")]
TSV, CSV = 'one, two\ta "b"\né\t2\n', '"one, two","a ""b"""\né,2\n'


def read(path, content, *fields):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [
        (x.inputs, x.targets)
        for x in open_source([str(path)], reading=Reading(fields)).examples_of_one_kind()
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", TSV),
        ("a.TSV", "\ufeffSource\tTarget\r\n\r\n" + TSV.replace("\n", "\r\n\t\r\n")),
        ("a.tsv", 'one, two\t"a ""b"""\né\t2'),
        ("a.tsv.gz", gzip.compress(TSV.encode(), mtime=0)),
        ("a.tsv", TSV.replace("\n", "\t\n")),
        ("a.csv", CSV),
        ("a.csv", "inputs, targets\n" + CSV),
        ("a.csv", 'one, two;"a ""b"""\r\né;2\r\n'),
        ("a.csv", 'id,answer,question\n1,"a ""b""","one, two"\n2,2,é\n'),
        ("a.jsonl", '{"inputs":"one, two","targets":"a \\"b\\""}\n{"Inputs":"é","Targets":2}'),
    ],
)
def test_a_file_as_people_save_it(tmp_path, name, content):
    assert read(tmp_path / name, content) == PAIRS


def test_a_quote_in_a_corpus_is_text_and_a_quoted_field_may_span_lines(tmp_path):
    found = read(tmp_path / "a.tsv", '"Go," he said.\t"Geh\nok\tgut"\n')
    assert found == [('"Go," he said.', '"Geh'), ("ok", 'gut"')]
    assert read(tmp_path / "a.csv", '"a\n\nb",c\n') == [("a\n\nb", "c")]


def test_fields_name_the_columns(tmp_path):
    assert read(tmp_path / "a.tsv", "id\tDE\ten\n1\tja\tyes\n", "en", "de") == [("yes", "ja")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "a\tb\n\nc\n", r"a.tsv, line 3: 1 column\(s\), where line 1 has 2"),
        ("a.csv", "a,b,c\n", "line 1: .*--fields"),
        ("a.csv", "a,b,\nc,d,e\n", r"line 2: 3 column\(s\)"),
        ("a.csv", "My pairs,\n,\na,b\n", "line 1: 'My pairs' .* title"),
        ("a.csv", "Date,today\ninput,target\na,b\n", "line 2: this looks like a header"),
        ("a.csv", "input,target,Target\na,b,c\n", "line 1: two columns are named 'target'"),
        ("a.csv", "input,target,\na,b,c,\n", r"line 2: 4 column\(s\)"),
        ("a.csv", "sep=;\na;b\nc\n", r"line 3: 1 column\(s\), where line 2"),
        ("a.json", '[\n{"text": "a"},\n]', "a.json, line [23]: not JSON"),
        ("a.json", '[{"input": "a", "target": "b"}, 1]', "a.json, item 2: expected an object"),
        ("a.csv", 'a,b\n"c,d\ne,f\n', "line 2: .*quote"),
        ("a.csv", "inputs,targets\n", "a.csv is empty"),
        ("a.jsonl", '{"inputs": "a", "targets": null}', "line 1: 'targets' must be a string"),
        ("a.jsonl", '{"inputs": "a", "targets": "b"}\n{"text": "c"}', "both documents and pairs"),
    ],
)
def test_a_mistake_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)
