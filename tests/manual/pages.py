"""The manual's pages, and the code in them."""

import re
import shlex

from tests.commands import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(language, pages=PAGES):
    return [
        x for page in pages for x in re.findall(f"(?s)```{language}\n(.*?)```", page.read_text())
    ]


def commands(pages=PAGES):
    lines = "".join(snippets("sh", pages)).replace("\\\n", " ").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("mtf ")]
