import re
import sys

import gin
import pytest

import mtf_lib
from mtf_lib.cli.arguments import build_parser
from tests.commands import ROOT, TINY, losses, mtf, slow
from tests.manual.pages import PAGES, commands, snippets


def test_every_command_parses():
    for arguments in commands():
        options = build_parser().parse_args(arguments)
        if options.command == "launch":
            assert build_parser().parse_args(options.job).model_dir


def test_the_readme_lists_every_page():
    assert all(f"](docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target).read_text(errors="replace")  # It may be a picture.
            headings = re.findall("(?m)^#+ (.*)", text)
            assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(snippets("gin"))))
def test_a_gin_snippet_trains(number, tmp_path, text_file):
    (tmp_path / "a.gin").write_text(snippets("gin")[number])
    small = [*TINY[1:], "--gin_param=num_layers=2", "--mesh=batch:1", "--steps=1"]
    result = mtf(
        "train",
        f"--model_dir={tmp_path}",
        f"--data={text_file}",
        f"--gin_file={tmp_path}/a.gin",
        *small,
    )
    assert result.status == 0, result.err
    assert len(losses(tmp_path)) == 1


def test_the_sublayer_of_ones_own_trains_and_samples(tmp_path, monkeypatch):
    page = [ROOT / "docs/python.md"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_layers.py").write_text(snippets("python", page)[1])
    result = mtf(*commands(page)[0], *TINY, "--steps=1", "--holdout=0")
    assert result.status == 0, result.err
    assert "import my_layers" in (tmp_path / "runs/own/config.gin").read_text()
    assert mtf("sample", "--model_dir=runs/own", "--mesh=model:2", "--max_new_tokens=2").status == 0


@pytest.mark.parametrize(
    "name",
    [
        "concepts",
        *map(slow, ["python", "extending", "contributing", "sequence_models", "generative"]),
        slow("video"),
    ],
)
def test_a_pages_python_runs(name, monkeypatch):
    """The snippets hold their own assertions."""
    monkeypatch.setattr(gin, "configurable", lambda cls: cls)  # Its names are for the process.
    found, names = snippets("python", [ROOT / f"docs/{name}.md"]), {"__name__": "__main__"}
    assert "assert" in "".join(found)
    for snippet in found:
        exec(snippet, names)


def test_the_public_names_are_those_in_the_reference():
    text = (ROOT / "docs/reference.md").read_text().split("## Python")[1]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]*", text)))
    assert sorted(listed) == sorted(mtf_lib.__all__)
    assert all(getattr(mtf_lib, name) for name in listed)
