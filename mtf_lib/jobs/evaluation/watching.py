"""Following a run: its checkpoints, as they appear."""

import time
from collections.abc import Iterator

from mtf_lib.checkpoint.reading import Checkpoint, checkpoints
from mtf_lib.cluster.hosts import Hosts
from mtf_lib.cluster.lease import is_leased
from mtf_lib.system.progress import log
from mtf_lib.system.stored import DamagedError

POLL_SECONDS = 2.0


def _is_final(checkpoint: Checkpoint) -> bool:
    """Whether training ended with this checkpoint. A damaged one is taken not to be the last."""
    try:
        return checkpoint.progress.final
    except DamagedError:
        return False


def _wait_for_step(model_dir: str, after: float, timeout: float) -> int | None:
    """Waits for a checkpoint after step `after`, and returns the step of the first.

    Returns None if the run is over, or if none has come within `timeout` seconds.
    """
    deadline = time.monotonic() + timeout
    announced = False
    while True:
        saved = checkpoints(model_dir)
        for checkpoint in saved:
            if checkpoint.step > after:
                return checkpoint.step
        if saved and _is_final(saved[-1]) and not is_leased(model_dir):
            return None
        if time.monotonic() >= deadline:
            log.warning("No new checkpoint in %s for %g s.", model_dir, timeout)
            return None
        if not announced:
            log.info("Waiting for a checkpoint in %s", model_dir)
        announced = True
        time.sleep(POLL_SECONDS)


def wait_for_a_checkpoint(model_dir: str, timeout: float) -> None:
    """Returns once the run has any checkpoint, or after `timeout` seconds."""
    _wait_for_step(model_dir, after=-1, timeout=timeout)


def new_checkpoints(
    model_dir: str, after: float, timeout: float, hosts: Hosts
) -> Iterator[Checkpoint]:
    """Each checkpoint after step `after`, as it appears, until the run ends or a wait times out.

    The leading host watches the folder, and tells the others.
    """
    while True:
        step = _wait_for_step(model_dir, after, timeout) if hosts.is_leader else None
        step, *_ = hosts.exchange("watch", step, patient=True)  # The leader's comes first.
        if step is None:
            return
        yield Checkpoint(model_dir, step)
        after = step
