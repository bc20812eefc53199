"""Writing checkpoints from many hosts, and deleting those that are no longer wanted."""

import functools
import os
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from mtf_lib.checkpoint import reading
from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.roles import Roles
from mtf_lib.checkpoint.slices import Slice, merge_parts, write_slices
from mtf_lib.cluster.hosts import Hosts
from mtf_lib.compat.tensorflow import tf1
from mtf_lib.system import files, stored
from mtf_lib.system.checks import check_count, check_switches
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log

_PART_BYTES = 64 * 2**20
# What a save leaves in a checkpoint's folder, with its own and TensorFlow's temporary endings.
_OWN_FILE = re.compile(
    r"((model|part-\d+)\.(index|data-\d+-of-\d+)|progress\.json|unfinished)"
    r"(\.tempstate\d+|\.[0-9a-f]{32}\.tmp)?"
)


@dataclass(frozen=True)
class Retention:
    """Which checkpoints stay.

    Attributes:
        keep_best: The one with the lowest evaluation loss.
        keep_every: Milestones: every multiple of this step is saved, and kept. 0 for none.
    """

    keep_last: int = 5
    keep_best: bool = True
    keep_every: int = 0

    def __post_init__(self) -> None:
        check_switches(self)
        check_count("Retention.keep_last", self.keep_last)
        check_count("Retention.keep_every", self.keep_every, least=0)

    def kept(self, steps: Sequence[int], best_step: int | None) -> set[int]:
        milestones = {step for step in steps if self.keep_every and step % self.keep_every == 0}
        best = {step for step in steps if self.keep_best and step == best_step}
        return milestones | best | set(steps[-self.keep_last :])


def check_model_dir(model_dir: str) -> None:
    if set(model_dir) & set("[\\"):
        raise UserError(
            f"The model directory {model_dir} has '[' or '\\' in its path, which TensorFlow's "
            "checkpoints take for a pattern. Choose another name."
        )


def _sync(prefix: str) -> None:
    """Puts the files on the disk before a marker vouches for them."""
    if not files.is_remote(prefix):
        folder, name = os.path.split(prefix)
        for entry in os.scandir(folder):
            if entry.name.startswith(f"{name}."):
                files.sync(entry.path)


def _flag_unfinished(checkpoint: Checkpoint) -> None:
    files.write_atomically(f"{checkpoint.folder}/{reading.UNFINISHED}", b"")


def _delete(checkpoint: Checkpoint) -> None:
    """Deletes the files of a checkpoint, and its folder unless someone has put more in it."""
    names = files.list_folder(checkpoint.folder)
    own = [name for name in names if _OWN_FILE.fullmatch(name)]
    if own:
        _flag_unfinished(checkpoint)
        files.remove(checkpoint.marker)
        for name in own:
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
    return Slice(reading.STEP_VARIABLE, (), (), np.array(progress.step, np.int64))


def write_stream(model_dir: str, progress: Progress, slices: Iterable[Slice]) -> None:
    """Writes a checkpoint from one process, which holds only a few of its slices at a time."""
    checkpoint, parts = Checkpoint(model_dir, progress.step), list[str]()
    action, held = f"save the checkpoint {checkpoint.folder}", [_step_slice(progress)]

    def write_held() -> None:
        parts.append(f"{checkpoint.folder}/part-{len(parts)}")
        files.retrying(action, functools.partial(write_slices, parts[-1], held))
        held.clear()

    files.retrying(action, lambda: _begin(checkpoint))
    for part in slices:
        held.append(part)
        if sum(x.value.nbytes for x in held) >= _PART_BYTES:
            write_held()
    if held:
        write_held()
    files.retrying(action, lambda: merge_parts(parts, checkpoint.prefix))
    files.retrying(action, lambda: _sync(checkpoint.prefix))
    CheckpointWriter(model_dir, Retention(), Hosts()).mark(progress)


class CheckpointWriter:
    """Every host calls `write` with its own slices."""

    def __init__(
        self, model_dir: str, retention: Retention, hosts: Hosts, roles: Roles = Roles()
    ) -> None:
        self._model_dir = model_dir
        self._retention = retention
        self._hosts = hosts
        self._roles = roles

    def _together(self, action: Callable[[], None], acts: bool = True) -> None:
        """If `action` fails on one host it fails on all, so that they try again in step."""
        failure = None
        try:
            if acts:
                action()
        except files.STORAGE_ERRORS as error:
            failure = files.reason(error)
        for cause in filter(None, self._hosts.exchange("checkpoint", failure)):
            raise OSError(cause)

    def write(self, progress: Progress, slices: Sequence[Slice]) -> None:
        hosts, checkpoint = self._hosts, Checkpoint(self._model_dir, progress.step)
        parts = [f"{checkpoint.folder}/part-{host}" for host in range(hosts.count)]
        if hosts.leads:
            slices = [*slices, _step_slice(progress)]

        def write_part() -> None:
            write_slices(parts[hosts.index], slices)
            _sync(parts[hosts.index])

        def merge() -> None:
            merge_parts([parts[host] for host in writers], checkpoint.prefix)
            _sync(checkpoint.prefix)

        def attempt() -> None:
            self._together(lambda: _begin(checkpoint), hosts.leads)
            try:
                self._together(write_part, bool(slices))
                self._together(merge, hosts.leads)
            except OSError:
                self._together(lambda: _delete(checkpoint), hosts.leads)  # Gives the space back.
                raise

        writers = np.flatnonzero(hosts.exchange("checkpoint", bool(slices)))
        files.retrying(f"save the checkpoint {checkpoint.folder}", attempt)
        self.mark(progress)

    def mark(self, progress: Progress) -> None:
        """Completes the checkpoint of `progress.step`, or changes what it records."""
        hosts, checkpoint = self._hosts, Checkpoint(self._model_dir, progress.step)
        if hosts.leads:
            record = asdict(progress)
            record["index_sha256"] = checkpoint.index_digest()
            record["roles"] = asdict(self._roles)
            stored.write_record(checkpoint.marker, reading.FORMAT_VERSION, record)
            files.remove(f"{checkpoint.folder}/{reading.UNFINISHED}")
            files.retrying(f"tidy {self._model_dir}", lambda: self._prune(progress))
        hosts.exchange("checkpoint")

    def _prune(self, progress: Progress) -> None:
        begun = reading.begun_checkpoints(self._model_dir)
        # The one that was just marked stays, even if a listing lags behind.
        steps = sorted({progress.step, *(x.step for x in begun if x.complete)})
        kept = self._retention.kept(steps, progress.best_step) | {progress.step}
        # This file lets tf.train.latest_checkpoint and tf.train.load_checkpoint find them.
        paths = [Checkpoint(".", step).prefix.removeprefix("./") for step in sorted(kept)]
        state = tf1.train.generate_checkpoint_state_proto("/", paths[-1], paths)
        files.write_atomically(f"{self._model_dir}/{reading.STATE_FILE}", str(state))
        for checkpoint in (x for x in begun if x.step not in kept):
            if checkpoint.has_lost_marker:
                set_aside(checkpoint)
            else:
                _delete(checkpoint)
