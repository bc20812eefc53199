"""Writing checkpoints from many hosts, and deleting those that are no longer wanted."""

import os
import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from mtf_lib.checkpoint import reading
from mtf_lib.checkpoint.objective_state import write_state
from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.roles import Roles
from mtf_lib.checkpoint.slices import Slice, merge_parts, write_slices
from mtf_lib.cluster.hosts import Hosts
from mtf_lib.compat.tensorflow import tf1
from mtf_lib.system import files, stored
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log
from mtf_lib.system.settings import Count, CountOrZero, Settings

# `write_stream` writes a file whenever it has gathered this much.
_PART_BYTES = 64 * 2**20
# What a save leaves in a checkpoint's folder, with its own and TensorFlow's temporary endings.
_CHECKPOINT_FILE = re.compile(
    r"((model|part-\d+)\.(index|data-\d+-of-\d+)|progress\.json|objective\.npz|unfinished)"
    r"(\.tempstate\d+|\.[0-9a-f]{32}\.tmp)?"
)


@dataclass(frozen=True)
class Retention(Settings):
    """Which checkpoints stay when a new one is saved.

    Attributes:
        keep_last: How many of the newest.
        keep_best: The one with the lowest evaluation loss.
        keep_every: Milestones: every multiple of this step is saved, and kept. 0 for none.
    """

    keep_last: Count = 5
    keep_best: bool = True
    keep_every: CountOrZero = 0

    def steps_to_keep(self, steps: Sequence[int], best_step: int | None) -> set[int]:
        """The steps whose checkpoints stay, out of the saved `steps` in rising order.

        They are the newest, the multiples of `keep_every`, and with `keep_best` also `best_step`,
        which had the lowest evaluation loss.
        """
        milestones = {step for step in steps if self.keep_every and step % self.keep_every == 0}
        best = {step for step in steps if self.keep_best and step == best_step}
        return milestones | best | set(steps[-self.keep_last :])


def check_model_dir(model_dir: str) -> None:
    """Refuses a folder from which TensorFlow could not read checkpoints back."""
    if set(model_dir) & set("[\\"):
        raise UserError(
            f"The model directory {model_dir} has '[' or '\\' in its path, which TensorFlow's "
            "checkpoints take for a pattern. Choose another name."
        )


def _sync(prefix: str) -> None:
    """Flushes a local checkpoint's files to the disk, before a marker says that it is complete."""
    if not files.is_remote(prefix):
        folder, name = os.path.split(prefix)
        for entry in os.scandir(folder):
            if entry.name.startswith(f"{name}."):
                files.sync(entry.path)


def _flag_unfinished(checkpoint: Checkpoint) -> None:
    """Notes that a checkpoint is being written or deleted, so a crash is not taken for damage."""
    files.write_atomically(f"{checkpoint.folder}/{reading.UNFINISHED}", b"")


def _delete(checkpoint: Checkpoint) -> None:
    """Deletes the files of a checkpoint, and its folder unless someone has put more in it."""
    names = files.list_folder(checkpoint.folder)
    checkpoint_files = [name for name in names if _CHECKPOINT_FILE.fullmatch(name)]
    if checkpoint_files:
        _flag_unfinished(checkpoint)
        files.remove(checkpoint.marker)
        for name in checkpoint_files:
            if name != reading.UNFINISHED:
                files.remove(f"{checkpoint.folder}/{name}")
        files.remove(f"{checkpoint.folder}/{reading.UNFINISHED}")
    if files.is_folder(checkpoint.folder) and not files.list_folder(checkpoint.folder):
        files.gfile.rmtree(checkpoint.folder)


def _begin(checkpoint: Checkpoint) -> None:
    """Makes room for a checkpoint, where an earlier attempt may have left a part of it."""
    if checkpoint.complete:
        raise JobError(f"{checkpoint.folder} was written by another job meanwhile.")
    _delete(checkpoint)
    files.gfile.makedirs(checkpoint.folder)
    _flag_unfinished(checkpoint)


def set_aside(checkpoint: Checkpoint) -> None:
    """Moves a damaged checkpoint out of the way of the one that will replace it."""
    new_name = f"{checkpoint.folder}-damaged-{uuid.uuid4().hex[:6]}"
    files.retrying(
        f"rename {checkpoint.folder}", lambda: files.gfile.rename(checkpoint.folder, new_name)
    )
    log.warning("Moved the damaged checkpoint of step %d to %s.", checkpoint.step, new_name)


def _step_slice(progress: Progress) -> Slice:
    """The step counter, as the variable that TensorFlow's tools look for."""
    return Slice(reading.STEP_VARIABLE, (), (), np.array(progress.step, np.int64))


def write_stream(
    model_dir: str, progress: Progress, slices: Iterable[Slice], roles: Roles = Roles()
) -> None:
    """Writes a checkpoint from one process, which holds only a few of its slices at a time.

    `slices` are the variables' values, whole or in parts. `progress` is the run's step and its
    place in its data, which are saved with them, as are their `roles`.
    """
    checkpoint = Checkpoint(model_dir, progress.step)
    action = f"save the checkpoint {checkpoint.folder}"
    part_prefixes: list[str] = []
    unwritten = [_step_slice(progress)]

    def write_part() -> None:
        """Writes the slices gathered so far as one more part of the checkpoint, and drops them."""
        prefix = f"{checkpoint.folder}/part-{len(part_prefixes)}"
        files.retrying(action, lambda: write_slices(prefix, unwritten))
        part_prefixes.append(prefix)
        unwritten.clear()

    files.retrying(action, lambda: _begin(checkpoint))
    for new_slice in slices:
        unwritten.append(new_slice)
        if sum(waiting.value.nbytes for waiting in unwritten) >= _PART_BYTES:
            write_part()
    if unwritten:
        write_part()
    files.retrying(action, lambda: merge_parts(part_prefixes, checkpoint.prefix))
    files.retrying(action, lambda: _sync(checkpoint.prefix))
    CheckpointWriter(model_dir, Retention(), Hosts(), roles).mark(progress)


class CheckpointWriter:
    """Saves a run's checkpoints, and deletes old ones. Every host makes the same calls."""

    def __init__(
        self, model_dir: str, retention: Retention, hosts: Hosts, roles: Roles = Roles()
    ) -> None:
        """`retention` says which checkpoints to keep, and `roles` what the variables are for.

        `hosts` are the job's processes, which each write a part of every checkpoint.
        """
        self._model_dir = model_dir
        self._retention = retention
        self._hosts = hosts
        self._roles = roles

    def _run_and_share_failure(self, action: Callable[[], None], runs_here: bool) -> None:
        """Runs `action` if `runs_here`, and waits for the other hosts.

        If the storage fails on one host, this raises on all, so that they try again together.
        """
        failure = None
        try:
            if runs_here:
                action()
        except files.STORAGE_ERRORS as error:
            failure = files.reason(error)
        causes = [cause for cause in self._hosts.exchange("checkpoint", failure) if cause]
        if causes:
            raise OSError(causes[0])

    def write(
        self,
        progress: Progress,
        slices: Sequence[Slice],
        state: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """Saves a checkpoint. Each host writes its own `slices`, and host 0 merges the files.

        `slices` are parts of variables. `progress` is the run's step and its place in its data.
        `state` is any arrays that the objective keeps on the host.
        """
        hosts = self._hosts
        checkpoint = Checkpoint(self._model_dir, progress.step)
        part_prefixes = [f"{checkpoint.folder}/part-{host}" for host in range(hosts.count)]
        if hosts.is_leader:
            slices = [*slices, _step_slice(progress)]
        writing_hosts = np.flatnonzero(hosts.exchange("checkpoint", bool(slices)))

        def write_part() -> None:
            write_slices(part_prefixes[hosts.index], slices)
            _sync(part_prefixes[hosts.index])

        def merge() -> None:
            merge_parts([part_prefixes[host] for host in writing_hosts], checkpoint.prefix)
            _sync(checkpoint.prefix)
            if state:
                write_state(checkpoint, state)

        def attempt() -> None:
            """Tries the whole save once. If it fails on any host, it fails on all."""
            self._run_and_share_failure(lambda: _begin(checkpoint), runs_here=hosts.is_leader)
            try:
                self._run_and_share_failure(write_part, runs_here=bool(slices))
                self._run_and_share_failure(merge, runs_here=hosts.is_leader)
            except OSError:
                # The disk may be full, so the space is given back.
                self._run_and_share_failure(lambda: _delete(checkpoint), runs_here=hosts.is_leader)
                raise

        files.retrying(f"save the checkpoint {checkpoint.folder}", attempt)
        self.mark(progress)

    def mark(self, progress: Progress) -> None:
        """Completes the checkpoint of `progress.step`, or changes what it records.

        Host 0 writes `progress.json`, whose presence marks a checkpoint as complete, and then
        deletes the old checkpoints. The other hosts wait for it.
        """
        checkpoint = Checkpoint(self._model_dir, progress.step)
        if self._hosts.is_leader:
            record = asdict(progress)
            record["index_sha256"] = checkpoint.index_digest()
            record["roles"] = asdict(self._roles)
            stored.write_record(checkpoint.marker, reading.FORMAT_VERSION, record)
            files.remove(f"{checkpoint.folder}/{reading.UNFINISHED}")
            files.retrying(f"tidy {self._model_dir}", lambda: self._apply_retention(progress))
        self._hosts.exchange("checkpoint")

    def _apply_retention(self, progress: Progress) -> None:
        """Deletes the checkpoints that are no longer wanted, and lists the others.

        `progress` is that of the checkpoint just saved. The list is TensorFlow's file `checkpoint`.
        """
        begun = reading.all_checkpoints(self._model_dir)
        steps = {checkpoint.step for checkpoint in begun if checkpoint.complete}
        # The one that was just marked stays, even if a listing lags behind.
        steps.add(progress.step)
        kept = self._retention.steps_to_keep(sorted(steps), progress.best_step) | {progress.step}
        self._write_state_file(sorted(kept))
        for checkpoint in begun:
            if checkpoint.step in kept:
                continue
            if checkpoint.has_lost_marker:
                set_aside(checkpoint)
            else:
                _delete(checkpoint)

    def _write_state_file(self, steps: Sequence[int]) -> None:
        """Writes the list in which `tf.train.latest_checkpoint` looks. The newest step is last."""
        paths = [Checkpoint(".", step).prefix.removeprefix("./") for step in steps]
        state = tf1.train.generate_checkpoint_state_proto("/", paths[-1], paths)
        files.write_atomically(f"{self._model_dir}/{reading.STATE_FILE}", str(state))
