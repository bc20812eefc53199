"""A trace of some steps, for TensorBoard's profiler."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mtf_lib.runners.base import Runner
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


def step_range(text: str | None) -> range:
    """From 'FIRST:LAST', or one step."""
    if text is None:
        return range(0)
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:[:,-]\s*(\d{1,18})\s*)?", str(text))
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise UserError(f"--profile takes a first and a last step, as in 10:12, not {text!r}.")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


class Profiler:
    """Traces some `steps` into the model directory, where TensorBoard looks for profiles."""

    def __init__(self, runner: Runner, model_dir: str, steps: range) -> None:
        self._runner, self._model_dir, self._steps = runner, model_dir, steps
        self._open: ExitStack | None = None

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as scratch:  # JAX cannot write to remote folders.
            with self._runner.tracing(scratch):
                yield
            for path in Path(scratch).glob("plugins/profile/*/*"):
                folder = f"{self._model_dir}/plugins/profile/step-{self._steps.start:08d}"
                own = f"host{self._runner.hosts.index}.{path.name}"
                files.make_folder(folder)
                files.write_atomically(f"{folder}/{own}", path.read_bytes())
        log.info("The profile is in %s/plugins/profile", self._model_dir)

    def reach(self, done: int, goal: int) -> int:
        """Starts or ends the trace, as is due after `done` steps.

        Gives the step to stop at next: `goal`, or before it where the trace starts or ends.
        """
        if done + 1 not in self._steps:
            self.close()
        elif not self._open:
            self._open = ExitStack()
            self._open.enter_context(self._tracing())
        ends = (x - 1 for x in (self._steps.start, self._steps.stop))
        return min([goal, *(x for x in ends if x > done)])

    def close(self) -> None:
        tracing, self._open = self._open, None
        if tracing:
            tracing.close()
