"""Saving while training goes on."""

import threading
from collections.abc import Collection
from concurrent.futures import Future

import numpy as np

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.writing import CheckpointWriter
from mtf_lib.runners.base import Runner
from mtf_lib.system.errors import UserError


class DivergedError(UserError):
    """Training has left the finite numbers."""


class BackgroundSaver:
    """Copies the variables to the host, and writes them from there. One save runs at a time."""

    def __init__(
        self,
        runner: Runner,
        writer: CheckpointWriter,
        saved_step: int | None,
        names: Collection[str],
    ) -> None:
        self._names = names
        self._runner, self._writer = runner, writer
        self._writing: Future[None] | None = None
        self.saved_step = saved_step

    def diverged(self, what: str) -> DivergedError:
        self.wait()
        kept = "No checkpoint was written"
        if self.saved_step is not None:
            kept = f"The last good checkpoint, of step {self.saved_step}, is kept"
        return DivergedError(f"{what}. {kept}. Try a lower learning rate, or Update.clip_norm.")

    def save(self, progress: Progress) -> None:
        self.wait()
        slices = [part for part in self._runner.snapshot() if part.name in self._names]
        broken = next((part.name for part in slices if not np.isfinite(part.value).all()), None)
        for name in filter(None, self._runner.hosts.exchange("save", broken)):
            raise self.diverged(f"Step {progress.step} made '{name}' non-finite")
        writing: Future[None] = Future()
        self._writing = writing

        def write() -> None:
            try:
                self._writer.write(progress, slices)
                writing.set_result(None)
            except Exception as error:
                writing.set_exception(error)

        # A daemon, so that a save that waits for a lost host cannot keep the process alive.
        threading.Thread(target=write, name="save", daemon=True).start()
        self.saved_step = progress.step

    def amend(self, progress: Progress) -> None:
        """Changes the record of the step that was saved last."""
        self.wait()
        self._writer.mark(progress)

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            with self._runner.hosts.deadline("saving"):
                writing.result()
