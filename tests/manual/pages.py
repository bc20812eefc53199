"""The manual's pages, and the code in them."""

import re
import shlex

from tests.commands import ROOT

TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
# The tutorials are run whole, and the code of the other pages at small sizes.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/**/*.md")) - set(TUTORIALS))]


def snippets(language, pages=PAGES):
    return [
        x for page in pages for x in re.findall(f"(?s)```{language}\n(.*?)```", page.read_text())
    ]


def commands(pages=PAGES):
    lines = "".join(snippets("sh", pages)).replace("\\\n", " ").splitlines()
    return [
        shlex.split(re.split(r" \| | &$", line)[0])[1:] for line in lines if line.startswith("mtf ")
    ]
