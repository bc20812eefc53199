"""Every reader, on files as people save them."""

import gzip
import os
import unicodedata

import gin
import numpy as np
import pytest

from mtf_lib.cli.results import write_file
from mtf_lib.config import parsing
from mtf_lib.data.images.pictures import as_png
from mtf_lib.data.images.sources import open_images
from mtf_lib.data.readers.formats import prompts_in
from mtf_lib.data.readers.listing import paths_of
from mtf_lib.data.readers.sources import open_source
from mtf_lib.data.reading import Reading
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.tools.bleu import aligned_lines
from tests.commands import mtf

TEXTS = ['café, "x"', "two"]
PAIRS = [('café, "x"', "un"), ("two", "deux")]
LINES = 'café, "x"\ntwo\n'
CSV, TSV = '"café, ""x""",un\ntwo,deux\n', 'café, "x"\tun\ntwo\tdeux\n'
OBJECTS = [
    '{"prompt": "café, \\"x\\"", "completion": "un", "source": "web"}',
    '{"prompt": "two", "completion": "deux", "source": "web"}',
]


def documents(path):
    return ["".join(document) for document in open_source([path]).documents()]


def pairs(path, *fields):
    return [
        (x.inputs, x.targets)
        for x in open_source([path], reading=Reading(fields)).examples_of_one_kind()
    ]


def prompts(path):
    return list(prompts_in(path))


def gin_value(path):
    gin.clear_config()
    parsing.parse_file(path)
    return gin.query_parameter("%texts")


READERS = {
    "text": ("a.txt", LINES, lambda x: [y.strip() for y in documents(x)], [LINES.strip()]),
    "documents": ("a.jsonl", '{"text": "café, \\"x\\""}\n{"text": "two"}\n', documents, TEXTS),
    "json lines": ("a.jsonl", "\n".join(OBJECTS) + "\n", pairs, PAIRS),
    "json array": ("a.json", "[\n" + ",\n".join(OBJECTS) + "\n]\n", pairs, PAIRS),
    "csv": ("a.csv", CSV, pairs, PAIRS),
    "tsv": ("a.tsv", TSV, pairs, PAIRS),
    "prompts": ("a.txt", LINES, prompts, TEXTS),
    "prompts in json": ("a.jsonl", "\n".join(OBJECTS) + "\n", prompts, TEXTS),
    "prompts in a column": ("a.csv", 'Prompt\n"café, ""x"""\ntwo\n', prompts, TEXTS),
    "bleu": ("a.de", LINES, aligned_lines, [TEXTS]),
    "gin": ("a.gin", "texts = ['café, \"x\"',\n  'two']\n", gin_value, TEXTS),
}
VARIANTS = {
    "clean": lambda name, text: (name, text),
    "bom": lambda name, text: (name, "\ufeff" + text),
    "crlf": lambda name, text: (name, text.replace("\n", "\r\n")),
    "blank lines": lambda name, text: (name, text + "\n \n"),
    "no final newline": lambda name, text: (name, text.rstrip()),
    "upper case": lambda name, text: (name.upper(), text),
    "gzip": lambda name, text: (name + ".GZ", text),
    "path": lambda name, text: (f"my été [2] {name}", text),
}
TABLES = {
    "header": ("a.csv", "Input,Target\n" + CSV),
    "declared separator": ("a.csv", 'sep=;\n"café, ""x""";un\ntwo;deux\n'),
    "title": ("a.csv", 'My, best, pairs;\n;\ninput;target\n"café, ""x""";un\ntwo;deux\n'),
    "empty rows": ("a.csv", ';;\n"café, ""x""";un;\n;;\ntwo;deux;\n;;\n'),
    "empty columns": ("a.csv", 'input,target,,\n"café, ""x""",un\ntwo,deux,,,\n'),
    "spaces": ("a.csv", 'id, input, target\n1, "café, ""x""", un\n2, two, deux\n'),
    "quoted tabs": ("a.tsv", 'Title\n\ninput\ttarget\n"café, ""x"""\tun\t\ntwo\tdeux\n'),
    "origin": ("a.csv", 'source,question,answer\nweb,"café, ""x""",un\nweb,two,deux\n'),
}


def saved(folder, name, content):
    content = content.encode() if isinstance(content, str) else content
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if name.lower().endswith(".gz") else content)
    return str(path)


@pytest.fixture
def logged(monkeypatch):
    lines = []
    monkeypatch.setattr(log, "isEnabledFor", lambda level: True)
    monkeypatch.setattr(log, "handle", lambda record: lines.append(record.getMessage()))
    return lines


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("reader", READERS)
def test_a_variant_gives_the_clean_files_values(tmp_path, reader, variant):
    name, text, read, values = READERS[reader]
    assert read(saved(tmp_path, *VARIANTS[variant](name, text))) == values


@pytest.mark.parametrize("table", TABLES)
def test_a_spreadsheets_table(tmp_path, table):
    path = saved(tmp_path, *TABLES[table])
    assert (pairs(path), prompts(path)) == (PAIRS, TEXTS)


def test_rows_that_are_left_out_are_counted(tmp_path, logged):
    path = saved(tmp_path, "a.csv", "Report,\nDate,today\n,\nen,fr\n" + CSV + ",\n")
    assert pairs(path, "en", "fr") == PAIRS
    assert logged[:2] == [
        f"Left out 2 row(s) above the header of {path}.",
        f"Left out 2 empty row(s) of {path}.",
    ]
    assert list(prompts_in(path, Reading(["fr", "en"]))) == ["un", "deux"]


@pytest.mark.parametrize("read", [documents, prompts, aligned_lines])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.XLS", "Save it as CSV"),
        ("a.jsonl.bz2", "Unpack it"),
        ("a.tar.gz", "Unpack it"),
        ("a.pkl", "Convert it to JSON Lines"),
        ("a.pdf", "Save it as plain text"),
    ],
)
def test_a_file_that_is_not_text_is_named(tmp_path, read, name, message):
    with pytest.raises(UserError, match=f"{name} is .*{message}"):
        read(saved(tmp_path, name, "%PDF-1.4\n"))


def test_bleu_refuses_a_table(tmp_path):
    path = saved(tmp_path, "a.csv", CSV)
    result = mtf("bleu", f"--translation={path}", f"--reference={path}")
    assert (result.status, result.out) == (2, "")
    assert "a.csv is named as a table" in result.err


@pytest.mark.parametrize("pattern", ["", "/*", "/**/*.*"])
def test_a_folder_of_images(tmp_path, logged, pattern):
    content, accent = as_png(np.full((2, 2, 1), 7)), unicodedata.normalize("NFD", "été")
    for name in "a b/1.PNG", f"{accent}/2.png.gz", "__MACOSX/a b/._1.PNG", "a b/Thumbs.db":
        saved(tmp_path, name, content)
    (found,) = open_images([f"{tmp_path}{pattern}"], "train")
    read = [(image.getpixel((0, 0)), label) for image, label in map(found.read, range(found.size))]
    assert read == [(7, "a b"), (7, "été")]
    assert len(logged) == 1
    assert "system file(s)" in logged[0]


def test_an_image_that_is_gone_is_named_at_once(tmp_path):
    (tmp_path / "a.png").symlink_to("nothing")
    with pytest.raises(UserError, match=r"a\.png: No such file"):
        open_images([str(tmp_path)], "train")[0].read(0)


def test_a_name_that_is_not_utf8_is_named(tmp_path):
    path = saved(tmp_path, os.fsdecode(b"caf\xe9.txt"), "a")
    for pattern in path, str(tmp_path), f"{tmp_path}/*":
        with pytest.raises(UserError, match=r"not UTF-8\. Rename it"):
            paths_of(pattern)


def test_results_are_gzipped_if_their_name_says_so(tmp_path):
    write_file(str(tmp_path / "a.txt.gz"), LINES)
    assert gzip.decompress((tmp_path / "a.txt.gz").read_bytes()).decode() == LINES
