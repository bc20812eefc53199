"""Rendering a template, in the process that `sandbox.py` describes."""

import json
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mtf_lib.data.chat import sandbox
from mtf_lib.system.errors import UserError


class TemplateError(UserError):
    """A template has refused its variables, or has failed on them."""


def _end(process: "subprocess.Popen[str]") -> None:
    """Ends the sandbox's process, and closes its pipes."""
    process.kill()
    with suppress(OSError):  # A request may be left unsent.
        process.communicate()


class Renderer:
    """Starts the sandbox when it is first needed, and ends it when this object goes."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def _running_process(self) -> "subprocess.Popen[str]":
        """The sandbox's process: a new one at first, and after one has ended."""
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, sandbox.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Ctrl-C is for us to handle.
            )
            weakref.finalize(self, _end, self._process)
        return self._process

    def _exchange(self, request: str) -> tuple[str, int | None]:
        """Sends a request. Gives the answer, or else '' and the status that the process left."""
        with self._lock:
            process = self._running_process()
            assert process.stdin and process.stdout
            answer = ""
            try:
                with suppress(BrokenPipeError):
                    print(request, file=process.stdin, flush=True)
                    answer = process.stdout.readline()
            finally:
                if not answer:  # After an interruption, the next caller would get this answer.
                    _end(process)
            return answer, process.returncode

    def __call__(self, source: str, variables: Mapping[str, Any], date: str, where: str) -> str:
        """The text of the template `source`. `date` is its today, and `where` begins any error."""
        request = json.dumps({"source": source, "variables": variables, "date": date}, default=str)
        answer, status = self._exchange(request)
        if status == -signal.SIGPROF:
            raise UserError(
                f"{where}: the chat template has run for {sandbox.MAX_SECONDS} s, which is the "
                "limit. It may loop without end."
            )
        if not answer:
            raise UserError(f"{where}: the chat template's process has ended, with {status}.")
        result = json.loads(answer)
        if "error" in result:
            raise TemplateError(f"{where}: the chat template fails: {result['error'].rstrip('.')}.")
        return result["text"]
