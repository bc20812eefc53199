"""Reading prompts from the keyboard."""

import io
import itertools
import sys
from collections.abc import Iterator

from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


def typed_lines() -> Iterator[str]:
    """Each line that is typed, until the end of the input. Blank ones are passed over."""
    log.info("Type a prompt and Enter. Ctrl-D ends")
    if isinstance(sys.stdin, io.TextIOWrapper):  # So that a bad byte costs only its own line.
        sys.stdin.reconfigure(errors="surrogateescape")
    for number in itertools.count(1):
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        try:
            text_files.check_text("The typed text", line, number)
        except UserError as error:
            log.error("Error: %s", error)
            continue
        if line.strip():
            yield line.rstrip("\r\n")
