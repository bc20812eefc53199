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
    try:
        return checkpoint.progress.final
    except DamagedError:
        return False


def _wait(model_dir: str, after: float, timeout: float) -> int | None:
    """The first step saved after `after`. None if the run is over, or has been idle too long."""
    end, announced = time.monotonic() + timeout, False
    while True:
        found = checkpoints(model_dir)
        for checkpoint in found:
            if checkpoint.step > after:
                return checkpoint.step
        if found and _is_final(found[-1]) and not is_leased(model_dir):
            return None
        if time.monotonic() >= end:
            log.warning("No new checkpoint in %s for %g s.", model_dir, timeout)
            return None
        if not announced:
            log.info("Waiting for a checkpoint in %s", model_dir)
        announced = True
        time.sleep(POLL_SECONDS)


def wait_for_a_checkpoint(model_dir: str, timeout: float) -> None:
    _wait(model_dir, -1, timeout)


def new_checkpoints(
    model_dir: str, after: float, timeout: float, hosts: Hosts
) -> Iterator[Checkpoint]:
    while True:
        step = _wait(model_dir, after, timeout) if hosts.leads else None
        step = hosts.exchange("watch", step, patient=True)[0]
        if step is None:
            return
        yield Checkpoint(model_dir, step)
        after = step
