"""Runs a tutorial. `python -m tests.manual.tutorials [NAME ...]` puts its output into its page.

A block of `sh` is run, unless the line before it is `<!-- not run -->`. A block of `text` after it
shows its standard output, and one of `log` the ends of its standard error. A block that begins with
a comment such as `# my_model.py` is written to that file.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.commands import ROOT
from tests.manual.pages import TUTORIALS

_BLOCK = re.compile(r"(?s)(<!-- not run -->\n)?```(\w+)\n(.*?)```")
_FILE = re.compile(r"# (\w+\.(?:py|gin))\n")
_LOG_ENDS = 7, 3


def _script(text):
    """One for all the blocks, so that a server of one is still there for the next."""
    lines = ["set -euo pipefail", "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT"]
    for block in _BLOCK.finditer(text):
        is_skipped, language, code = block.groups()
        if language == "sh" and not is_skipped:
            lines.append(f"{{\n{code}}} >.{block.start()}.text 2>.{block.start()}.log")
        elif name := _FILE.match(code):
            lines.append(f"cat >>{name[1]} <<'END_OF_FILE'\n{code}END_OF_FILE")
    return "\n".join(lines)


def with_fresh_output(page, folder):
    """The text of a page, with what its commands print when they are run in `folder`."""
    text = page.read_text()
    for name in "examples", "tests":
        (folder / name).symlink_to(ROOT / name)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # A reader has neither the tests' virtual devices nor their compiled programs.
    environment = os.environ | {"PATH": path, "XLA_FLAGS": "", "MTF_CACHE_DIR": f"{folder}/.cache"}
    environment.pop("JAX_NUM_CPU_DEVICES", None)
    result = subprocess.run(["bash", "-c", _script(text)], cwd=folder, env=environment, check=False)
    assert result.returncode == 0, max(folder.glob(".*.log"), key=os.path.getmtime).read_text()
    last_run = None

    def refreshed(block):
        nonlocal last_run
        if block[2] == "sh":
            last_run = block.start()
        if block[2] not in ("text", "log"):
            return block[0]
        printed = (folder / f".{last_run}.{block[2]}").read_text().replace(f"{folder}/", "")
        lines = [line.rstrip() for line in printed.rstrip().splitlines()]
        first, last = _LOG_ENDS
        if block[2] == "log" and len(lines) > first + last + 1:
            lines[first:-last] = ["..."]
        return "\n".join([f"```{block[2]}", *lines, "```"])

    return _BLOCK.sub(refreshed, text)


if __name__ == "__main__":
    for tutorial in TUTORIALS:
        if tutorial.stem in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                tutorial.write_text(with_fresh_output(tutorial, Path(scratch)))
