"""Data as people have it: which fields are read, from which kinds of files, and what is said."""

import csv
import datetime
import gzip
import io
import json
import sys

import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from mtf_lib.data.readers.formats import prompts_in
from mtf_lib.data.readers.sources import absolute_pattern, open_source
from mtf_lib.data.reading import Reading
from mtf_lib.data.records import Pair
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError
from mtf_lib.tools.bleu import aligned_lines, bleu
from tests.commands import TINY, TINY_T5, mtf

INSTRUCTIONS = [
    {"id": "a", "instruction": "Name a café drink.", "input": "", "output": "Tea"},
    {"id": "b", "instruction": "Reverse it.", "input": "plum\npie", "output": "eip\nmulp"},
]
INSTRUCTED = [("Name a café drink.", "Tea"), ("Reverse it.\nplum\npie", "eip\nmulp")]


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([rows[0], *(x.values() for x in rows)])
    return text.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(list(row))
    book.save(path)


def write_stream(path, rows):
    with pa.ipc.new_stream(path, pa.Table.from_pylist(rows).schema) as writer:
        writer.write_table(pa.Table.from_pylist(rows))


def with_nulls(rows):
    return pa.Table.from_pylist([{k: x or None for k, x in row.items()} for row in rows])


WRITERS = {
    "a.json": lambda path, rows: path.write_text(json.dumps(rows)),
    "a.jsonl": lambda path, rows: path.write_text(json_lines(rows)),
    "a.jsonl.zst": lambda path, rows: path.write_bytes(
        b"".join(text_files.zstd.compress(json_lines([row]).encode()) for row in rows)
    ),
    "a.csv": lambda path, rows: path.write_bytes(table(rows).encode()),
    "mac.csv": lambda path, rows: path.write_bytes(table(rows).replace("\r\n", "\r").encode()),
    "a.tsv.gz": lambda path, rows: path.write_bytes(gzip.compress(table(rows, "\t").encode())),
    "a.XLSX": lambda path, rows: write_workbook(path, data=[rows[0], *(x.values() for x in rows)]),
    "a.parquet": lambda path, rows: pa.parquet.write_table(with_nulls(rows), path, 1),
    "a.feather": lambda path, rows: pa.feather.write_feather(with_nulls(rows), path),
    "a.arrow": write_stream,
}


def read(*patterns, **settings):
    """The examples, and what was said of them."""
    source = open_source(list(map(str, patterns)), reading=Reading(**settings))
    examples = [
        (x.inputs, x.targets) if isinstance(x, Pair) else "".join(x) for x in source.examples()
    ]
    return examples, "\n".join(source.notes.levels)


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("name", WRITERS)
def test_instructions_in_each_format(tmp_path, name):
    WRITERS[name](tmp_path / name, INSTRUCTIONS)
    for path in tmp_path / name, f"file://{tmp_path}/{name}":
        examples, said = read(path)
        assert examples == INSTRUCTED
        assert "'instruction' and then 'input' as the input, and 'output' as the target" in said
        assert "Empty: 'input' in 1. Left unread: 'id'." in said
    assert list(prompts_in(str(tmp_path / name))) == [prompt for prompt, _ in INSTRUCTED]
    assert read(tmp_path / name, fields=["Input", "output"])[0][0] == ("", "Tea")


@pytest.mark.parametrize("name", WRITERS)
def test_an_id_beside_a_text_gives_documents(tmp_path, name):
    WRITERS[name](tmp_path / name, [{"id": 1, "text": "First"}, {"id": 2, "text": "Second"}])
    assert read(tmp_path / name)[0] == ["First", "Second"]


@pytest.mark.parametrize(
    "name", [x for x in WRITERS if x.endswith(("zst", "XLSX", "parquet", "feather"))]
)
def test_a_file_that_was_cut_short_is_refused(tmp_path, name):
    WRITERS[name](tmp_path / name, INSTRUCTIONS)
    saved(tmp_path, name, (tmp_path / name).read_bytes()[:-9])
    with pytest.raises(UserError, match=name):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("record", "pair"),
    [
        ({"instruction": "Do", "output": "Done"}, ("Do", "Done")),
        ({"instruction": "Do", "input": None, "output": "Done", "source": "web"}, ("Do", "Done")),
        ({"instruction": "Do", "context": "this", "response": "Done"}, ("Do\nthis", "Done")),
        ({"instruction": "Do", "inputs": "Do this", "targets": "Done"}, ("Do this", "Done")),
        ({"instruction": "Do", "input": "this", "target": "Done"}, ("Do\nthis", "Done")),
        ({"instruction": "Do", "src": "this", "tgt": "Done"}, ("Do\nthis", "Done")),
        ({"prompt": "Do", "response": "Done"}, ("Do", "Done")),
    ],
)
def test_other_kinds_of_instruction_records(tmp_path, record, pair):
    assert read(saved(tmp_path, "a.jsonl", json_lines([record])))[0] == [pair]


def test_instructions_beside_a_text_are_read_as_the_warning_says(tmp_path):
    rows = [row | {"text": "All of it"} for row in INSTRUCTIONS]
    examples, said = read(path := saved(tmp_path, "a.jsonl", json_lines(rows)))
    assert examples == ["All of it"] * 2 and "--fields instruction+input,output" in said
    for either in path, saved(tmp_path, "a.csv", table(rows)):
        assert read(either, fields=["instruction+input", "output"])[0] == INSTRUCTED


@pytest.mark.parametrize(
    ("header", "example", "warns"),
    [("text,mood", ("a", "b"), True), ("title,text", "b", True), ("text,url", "a", False)],
)
def test_a_text_beside_one_other_column(tmp_path, header, example, warns):
    examples, said = read(saved(tmp_path, "a.csv", f"{header}\na,b\n"))
    assert (examples, f"--fields '{header}'" in said) == ([example], warns)


def test_missing_values_count_as_empty(tmp_path):
    (tmp_path / "spark").mkdir()
    saved(tmp_path, "spark/_SUCCESS", "")
    WRITERS["a.parquet"](tmp_path / "spark/a.parquet", [{"input": "a", "target": float("nan")}])
    write_workbook(tmp_path / "a.xlsx", data=[["input", "target"], ["a", "#N/A"], ["b", "=1+1"]])
    examples, said = read(tmp_path / "spark", tmp_path / "a.xlsx")
    assert examples == [("a", ""), ("a", ""), ("b", "")]
    assert "'target' in 1" in said and "'target' in 2" in said and "no saved value" in said


def test_a_preprocessor_sees_a_tables_pair_under_the_usual_names(tmp_path):
    path, seen = saved(tmp_path, "a.csv", table(INSTRUCTIONS[:1])), []
    source = open_source([str(path)], preprocessor=lambda record: seen.append(record) or record)
    assert seen == [
        {"id": "a", "instruction": "Name a café drink.", "inputs": "", "targets": "Tea"}
    ]
    assert [(x.inputs, x.targets) for x in source.examples()] == [("", "Tea")]


def test_a_text_beside_a_summary_stays_a_document_and_is_warned_of_each_time(tmp_path):
    path = saved(tmp_path, "a.jsonl", json_lines([{"text": "Long story", "summary": "Story"}]))
    for _ in "tokenized", "cached":
        result = mtf("inspect", *TINY, f"--data={path}", "--json")
        assert result.records[0]["text"] == "<start>⟦Long story<end>⟧"
        (warning,) = (line for line in result.err.splitlines() if line.startswith("Warning"))
        assert "Left unread: 'summary'" in warning and "--fields text,summary" in warning


def test_a_column_of_numbers_under_an_unknown_header_is_not_an_input(tmp_path):
    for header in "id,body", ",body":
        path = saved(tmp_path, "a.csv", f"{header}\n1,First\n2,Second\n")
        with pytest.raises(UserError, match="--fields 'body'"):
            read(path)
        assert read(path, fields=["body"])[0] == ["First", "Second"]
    examples, said = read(saved(tmp_path, "b.csv", "en,fr\ntext,texte\n"))
    assert examples == [("en", "fr"), ("text", "texte")] and "--fields 'en,fr'" in said


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
def test_a_quotation_swallows_no_rows(tmp_path, name):
    rows = [
        ("one", "un"),
        ('"two', "deux"),
        ("three", "trois"),
        ('four"', "quatre"),
        ("five", "cinq"),
    ]
    path = saved(tmp_path, name, "".join(f"{a}\t{b}\n" for a, b in rows))
    examples, said = read(path)
    assert examples == rows and "5 row(s)" in said and "there are 3: give --quotes csv" in said
    assert len(read(path, quotes="csv")[0]) == 3


def test_quotes_that_a_spreadsheet_would_not_need_are_reported(tmp_path):
    path = saved(tmp_path, "a.tsv", '"Go."\t"Va."\n')
    examples, said = read(path)
    assert examples == [("Go.", "Va.")] and "--quotes text" in said
    assert read(path, quotes="text")[0] == [('"Go."', '"Va."')]


def test_only_a_line_feed_ends_a_line_of_a_file_that_has_them(tmp_path):
    lines = ["the small cat\r sat on the mat", "the old dog\u2028ran to\x85the\x0cgate"]
    path = str(saved(tmp_path, "a.txt", "\r\n".join(lines) + "\r\r\n"))
    assert list(prompts_in(path)) == lines
    plain = saved(tmp_path, "b.txt", "the small cat sat on the mat\nthe old dog ran to the gate\n")
    assert bleu(*aligned_lines(str(plain), path), "intl")["bleu"] == 100
    assert list(prompts_in(str(saved(tmp_path, "mac.txt", "a\rb\rc\r\n")))) == ["a", "b", "c"]
    for name, separator in ("a.csv", ","), ("a.tsv", "\t"):
        path = saved(tmp_path, name, f"a\rb{separator}c\nd{separator}e\n")
        assert read(path)[0] == [("a\rb", "c"), ("d", "e")]


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_crlf_is_a_line_feed_wherever_a_block_ends(tmp_path, size):
    path = saved(tmp_path, "a.txt", "\ufeffab\r\n\r\nc\rd\r\nlong line\r\n")
    assert "".join(text_files.read_blocks(str(path), size)) == "ab\n\nc\rd\nlong line\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize(("name", "write"), [("a.csv", table), ("a.json", json.dumps)])
def test_another_encoding_is_read_once_it_is_named(tmp_path, encoding, name, write):
    path = saved(tmp_path, name, write(INSTRUCTIONS).replace("\\u00e9", "é").encode(encoding))
    with pytest.raises(UserError, match="--encoding"):
        read(path)
    assert read(path, encoding=encoding)[0] == INSTRUCTED


@pytest.mark.parametrize(
    ("encoding", "content", "message"),
    [
        ("cp1252", b"a\n\x81\n", "line 2: this is not cp1252"),
        ("utf-16", "a\nb".encode("utf-16")[:-1], "line 2: this is not utf-16"),
        ("utf-16", b"plain text\n", "not utf-16"),
        ("klingon", b"a", "no text encoding"),
        ("base64", b"a", "no text encoding"),
    ],
)
def test_a_wrong_encoding_is_named(tmp_path, encoding, content, message):
    result = mtf("inspect", f"--data={saved(tmp_path, 'a.txt', content)}", f"--encoding={encoding}")
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_nested_fields(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path, [{"translation": {"en": "Yes.", "de": "Ja."}}])
    with pytest.raises(UserError, match=r"--fields translation\.en,translation\.de"):
        read(path)
    assert read(path, fields=["translation.de", "translation.en"])[0] == [("Ja.", "Yes.")]
    assert list(prompts_in(str(path), Reading(["translation.de"]))) == ["Ja."]
    WRITERS[name](path, [{"a.b": "Who?", "answers": {"text": ["Me", "I"], "start": [3, 4]}}])
    examples, said = read(path, fields=["a.b", "answers.text.0"])
    assert examples == [("Who?", "Me")] and "Left unread: 'answers.start.0'" in said


def test_a_workbook_with_notes_a_title_a_margin_and_values(tmp_path):
    rows = [[None, "My pairs"], [], [None, "Question", "Answer"], [None, "2 + 2", 4.0]]
    rows += [[None, "0.1 + 0.2", 0.1 + 0.2], [], [None, 1999, datetime.date(1999, 12, 31)]]
    write_workbook(tmp_path / "a.xlsx", notes=[["Read me"]], pairs=rows, more=[["a", "b"]], none=[])
    examples, said = read(tmp_path / "a.xlsx")
    assert examples == [("2 + 2", "4"), ("0.1 + 0.2", "0.3"), ("1999", "1999-12-31")]
    assert "left ['notes', 'more']" in said and "1 row(s) above" in said and "2 empty row" in said
    assert read(tmp_path / "a.xlsx", sheet="more")[0] == [("a", "b")]
    with pytest.raises(UserError, match="Did you mean 'pairs'"):
        read(tmp_path / "a.xlsx", sheet="pair")


def test_aligned_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, "a, b.en", 'One,\t"two"\n\nThree\nFour\n\n')
    saved(tmp_path, "a, b.de.gz", gzip.compress(b"Eins\r\n\r\n\r\nVier"))
    pattern = absolute_pattern("aligned:a, b.en,a, b.de.gz")
    monkeypatch.chdir("/")
    examples, said = read(pattern)
    assert examples == [('One,\t"two"', "Eins"), ("Three", ""), ("Four", "Vier")]
    assert "'targets' in 1" in said and "2 line(s) that are blank in both" in said
    saved(tmp_path, "short.de", "Eins\n")
    with pytest.raises(UserError, match=r"has 5 lines and .*short\.de has 1,"):
        read(f"aligned:{tmp_path}/*.en,{tmp_path}/short.de")


def test_two_sides_given_as_documents_get_a_hint(tmp_path):
    sides = [saved(tmp_path, f"train.{x}", f"{x} one\n{x} two\n") for x in ("en", "de")]
    result = mtf("inspect", *TINY, *TINY_T5, "--data", *sides)
    assert f"--data 'aligned:{sides[0]},{sides[1]}'" in result.err
    assert "holds documents" in result.err and "as pairs" not in result.err


def test_that_hint_sets_no_limit_to_a_line_of_running_text(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_CHARACTERS", 3)
    assert read(*(saved(tmp_path, name, "one line") for name in "ab"))[0] == ["one line"] * 2


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"pip install '\.\[datasets\]'"):
        read("hf:some/name")


def test_a_data_set_of_hugging_face(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    WRITERS["a.parquet"](tmp_path / "set/train.parquet", INSTRUCTIONS)
    WRITERS["a.parquet"](tmp_path / "set/test.parquet", INSTRUCTIONS[1:])
    assert read(f"hf:{tmp_path}/set")[0] == INSTRUCTED
    assert read(f"hf:{tmp_path}/set@train[:1]#output,id")[0] == [("Tea", "a")]
    assert len(list(open_source([f"hf:{tmp_path}/set"], "validation").examples())) == 1
    with pytest.raises(UserError, match="dev"):
        read(f"hf:{tmp_path}/set@dev")

    labelled = datasets.Dataset.from_dict({"sentence": ["Fine"], "label": [1]})
    labelled.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).save_to_disk(
        tmp_path / "saved"
    )
    assert read(f"hf:{tmp_path}/saved")[0] == [("Fine", "yes")]
