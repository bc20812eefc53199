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
    """The steps that `--profile` names, as 'FIRST:LAST' or as one step. Empty for None."""
    if text is None:
        return range(0)
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:[:,-]\s*(\d{1,18})\s*)?", str(text))
    if match:
        first = int(match[1])
        last = int(match[2] or first)
        if 0 < first <= last:
            return range(first, last + 1)
    raise UserError(f"--profile takes a first and a last step, as in 10:12, not {text!r}.")


class Profiler:
    """Traces some `steps` into the model directory, where TensorBoard looks for profiles."""

    def __init__(self, runner: Runner, model_dir: str, steps: range) -> None:
        """Will trace these `steps` into `model_dir`. No trace is open until they are reached."""
        self._runner = runner
        self._model_dir = model_dir
        self._steps = steps
        self._open_trace: ExitStack | None = None

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """Traces the steps that run inside it, and then copies the trace to the run's folder."""
        with tempfile.TemporaryDirectory() as scratch:  # JAX cannot write to remote folders.
            with self._runner.tracing(scratch):
                yield
            for path in Path(scratch).glob("plugins/profile/*/*"):
                folder = f"{self._model_dir}/plugins/profile/step-{self._steps.start:08d}"
                file_name = f"host{self._runner.hosts.index}.{path.name}"
                files.make_folder(folder)
                files.write_atomically(f"{folder}/{file_name}", path.read_bytes())
        log.info("The profile is in %s/plugins/profile", self._model_dir)

    def reach(self, done: int, goal: int) -> int:
        """Starts or ends the trace, as is due after `done` steps.

        Gives the step to stop at next: `goal`, or before it where the trace starts or ends.
        """
        if done + 1 not in self._steps:
            self.close()
        elif not self._open_trace:
            self._open_trace = ExitStack()
            self._open_trace.enter_context(self._tracing())
        # The trace starts once the step before its first is done, and ends after its last.
        boundaries = (self._steps.start - 1, self._steps.stop - 1)
        ahead = [step for step in boundaries if step > done]
        return min([goal, *ahead])

    def close(self) -> None:
        """Ends the trace and saves it, if one is running."""
        trace = self._open_trace
        self._open_trace = None
        if trace:
            trace.close()
