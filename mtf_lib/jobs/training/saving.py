"""Saving while training goes on."""

import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future

import numpy as np

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.slices import Slice
from mtf_lib.checkpoint.writing import CheckpointWriter
from mtf_lib.runners.base import Runner
from mtf_lib.system.errors import UserError


class DivergedError(UserError):
    """Training has left the finite numbers."""


def _diverged(what: str, saved_step: int | None) -> DivergedError:
    kept = "No checkpoint was written"
    if saved_step is not None:
        kept = f"The last good checkpoint, of step {saved_step}, is kept"
    return DivergedError(f"{what}. {kept}. Try a lower learning rate, or Update.clip_norm.")


class BackgroundSaver:
    """Copies the variables `names` to the host, and writes them from there, one save at a time."""

    def __init__(
        self,
        runner: Runner,
        writer: CheckpointWriter,
        names: Collection[str],
        saved_step: int | None,
    ) -> None:
        """Will save the variables `names`. `saved_step` is that of the last checkpoint, if any."""
        self._runner = runner
        self._writer = writer
        self._names = names
        self._writing: Future[None] | None = None
        self.saved_step = saved_step

    def diverged(self, what: str) -> DivergedError:
        """The error for a run in which `what` has happened. It says which checkpoint is left."""
        self.wait()
        return _diverged(what, self.saved_step)

    def _check_finite(self, slices: Sequence[Slice], step: int, last_good_step: int | None) -> None:
        """Raises on every host, if any has a value that is not finite among its `slices`."""
        broken = next((part.name for part in slices if not np.isfinite(part.value).all()), None)
        broken = next(filter(None, self._runner.hosts.exchange("save", broken)), None)
        if broken:
            raise _diverged(f"Step {step} made '{broken}' non-finite", last_good_step)

    def save(self, progress: Progress, state: Mapping[str, np.ndarray] | None = None) -> None:
        """Copies the variables, and starts to write them if they turn out to be finite."""
        self.wait()
        slices = self._runner.snapshot(self._names)
        last_good_step = self.saved_step
        writing: Future[None] = Future()
        self._writing = writing

        def write() -> None:
            try:
                self._check_finite(slices, progress.step, last_good_step)
                self._writer.write(progress, slices, state)
                writing.set_result(None)
            except Exception as error:
                writing.set_exception(error)

        # A daemon, so that a save that waits for a lost host cannot keep the process alive.
        threading.Thread(target=write, name="save", daemon=True).start()
        self.saved_step = progress.step

    def amend(self, progress: Progress) -> None:
        """Rewrites the last checkpoint's progress record, as after an evaluation of its weights."""
        self.wait()
        self._writer.mark(progress)

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the save that is running, if any, and raises its error."""
        writing = self._writing
        self._writing = None
        if writing:
            with self._runner.hosts.deadline("saving"):
                writing.result()
