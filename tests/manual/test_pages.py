import re
import sys

import gin
import pytest

import mtf_lib
from mtf_lib.cli.arguments import build_parser
from tests.commands import ROOT, TINY, losses, mtf, slow
from tests.manual import reference, tutorials
from tests.manual.pages import PAGES, TUTORIALS, commands, snippets


def test_every_command_parses():
    for arguments in commands(PAGES + TUTORIALS):
        options = build_parser().parse_args(arguments)
        if options.command == "launch":
            assert build_parser().parse_args(options.job).model_dir


def test_the_manuals_contents_list_every_page():
    contents = ROOT / "docs/README.md"
    for page in {*PAGES[1:], *TUTORIALS} - {contents}:
        assert f"]({page.relative_to(contents.parent)})" in contents.read_text()


def test_every_link_leads_somewhere():
    for page in PAGES + TUTORIALS:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            text = path.read_text(errors="replace")  # It may be a picture.
            headings = re.findall("(?m)^#+ (.*)", text)
            anchors = (re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings)
            assert anchor in ["", *anchors], (page.name, target, anchor)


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


@pytest.mark.slow
def test_the_sublayer_of_ones_own_trains_and_samples(tmp_path, monkeypatch):
    page = [ROOT / "docs/guides/python.md"]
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
        "../README",
        "guides/concepts",
        slow("contributing"),
        *(
            slow(f"guides/{x}")
            for x in ("python", "extending", "sequence_models", "generative", "video")
        ),
    ],
)
def test_a_pages_python_runs(name, monkeypatch):
    """The snippets hold their own assertions."""
    monkeypatch.setattr(gin, "configurable", lambda cls: cls)  # Its names are for the process.
    found, names = snippets("python", [ROOT / "docs" / f"{name}.md"]), {"__name__": "__main__"}
    assert "assert" in "".join(found)
    for snippet in found:
        exec(snippet, names)


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_reference_is_that_of_the_code(name):
    written = (ROOT / f"docs/reference/{name}.md").read_text()
    assert written == reference.text_of(name), "Run python -m tests.manual.reference."
    assert name == "python" or not re.findall(r".*\|  \|\n", written), "Say what these mean."


def test_the_reference_has_every_public_name():
    assert sorted(x for names in reference.TOPICS.values() for x in names.split()) == sorted(
        mtf_lib.__all__
    )


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda x: x.stem)
def test_a_tutorial_prints_what_its_page_shows(page, tmp_path):
    """Figures and sampled texts vary with the CPU, so it compares which figures are printed."""
    shown, printed = page.read_text(), tutorials.with_fresh_output(page, tmp_path)
    assert re.findall(r'"(\w+)": ', printed) == re.findall(r'"(\w+)": ', shown)
    assert "```text\n```" not in printed
