"""Finding and reading the checkpoints of a run.

`checkpoints/step-N/model.*` is a TensorFlow checkpoint. It counts only once `progress.json`,
which is written last, stands beside it. While it is written or deleted, the folder has an empty
file `unfinished`, which tells a save that was cut short from a checkpoint that has lost its marker.
"""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.roles import Roles
from mtf_lib.checkpoint.slices import Index, read_slice
from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.system import files, stored
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

FORMAT_VERSION = 2
STEP_VARIABLE = "global_step"
MARKER, UNFINISHED, _INDEX = "progress.json", "unfinished", "model.index"
STATE_FILE = "checkpoint"
_DATA_FILE = re.compile(r"model\.data-\d+-of-(\d+)")
# A checksum that fails, and a file that ends too soon.
_BAD_CONTENT = (tf.errors.DataLossError, tf.errors.OutOfRangeError)

T = TypeVar("T")


class _Record(NamedTuple):
    """What `progress.json` holds. `roles` is None in a checkpoint that did not record them."""

    progress: Progress
    index_digest: str
    roles: Roles | None


@dataclass(frozen=True)
class Checkpoint:
    """The variables and the progress that a run saved at one step."""

    model_dir: str
    step: int

    @property
    def folder(self) -> str:
        return f"{self.model_dir}/checkpoints/step-{self.step:08d}"

    @property
    def prefix(self) -> str:
        return f"{self.folder}/model"

    @property
    def marker(self) -> str:
        return f"{self.folder}/{MARKER}"

    @property
    def complete(self) -> bool:
        return MARKER in files.list_folder(self.folder)

    @property
    def has_lost_marker(self) -> bool:
        """Whether its weights were written to the end, and `progress.json` is gone."""
        names = files.list_folder(self.folder)
        return _INDEX in names and MARKER not in names and UNFINISHED not in names

    @cached_property
    def _record(self) -> _Record:
        found = stored.read_versioned(self.marker, FORMAT_VERSION)
        if found is None:
            raise stored.DamagedError(f"{self.folder} is damaged: its {MARKER} is gone.")
        version, fields = found
        digest = fields.pop("index_sha256", "")
        roles = fields.pop("roles", None)
        if version == 1:
            fields["reading_rules"] = 1
        progress = stored.as_dataclass(Progress, fields, self.marker)
        if progress.step != self.step:
            raise stored.DamagedError(f"{self.marker} is damaged: it has step {progress.step}.")
        return _Record(progress, digest, roles and stored.as_dataclass(Roles, roles, self.marker))

    @property
    def progress(self) -> Progress:
        return self._record.progress

    def index_digest(self) -> str:
        """The index has a checksum for each slice, so this vouches for the whole."""
        content = files.read_if_present(f"{self.folder}/{_INDEX}")
        if content is None:
            raise stored.DamagedError(f"{self.folder} is damaged: its {_INDEX} is gone.")
        return hashlib.sha256(content).hexdigest()

    def _lacks_a_file(self) -> bool:
        names = files.list_folder(self.folder)
        counts = [int(match[1]) for match in map(_DATA_FILE.fullmatch, names) if match]
        return _INDEX not in names or not counts or len(counts) < max(counts)

    def _reading(self, read: Callable[[], T]) -> T:
        """Calls `read`, and tells damage from a storage that fails.

        TensorFlow reports both in the same words. So bad content must show twice, and a file
        counts as gone only if the folder's listing lacks it.
        """

        def attempt() -> T:
            with suppress(*_BAD_CONTENT):
                return read()
            try:
                return read()
            except _BAD_CONTENT as error:
                cause = files.reason(error)
                raise stored.DamagedError(f"{self.folder} is damaged: {cause}.") from error

        def attempt_if_whole() -> T:
            try:
                return attempt()
            except files.STORAGE_ERRORS as error:
                if self._lacks_a_file():
                    raise stored.DamagedError(
                        f"{self.folder} is damaged: one of its files is gone."
                    ) from error
                raise

        return files.retrying(f"read {self.folder}", attempt_if_whole)

    @cached_property
    def _variables(self) -> dict[str, tuple[tuple[int, ...], str]]:
        def read() -> dict[str, tuple[tuple[int, ...], str]]:
            reader = tf1.train.NewCheckpointReader(self.prefix)
            shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
            return {name: (tuple(shapes[name]), dtypes[name].name) for name in sorted(shapes)}

        if self.index_digest() != self._record.index_digest:
            raise stored.DamagedError(f"{self.folder} is damaged: its index has changed.")
        return self._reading(read)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: x[0] for name, x in self._variables.items() if name != STEP_VARIABLE}

    @cached_property
    def roles(self) -> Roles:
        """Which of its variables only training needs."""
        return self._record.roles or Roles.by_prefix(self.shapes)

    def read(self, name: str, index: Index | None = None) -> np.ndarray:
        shape, dtype = self._variables[name]
        part = index or (slice(None),) * len(shape)
        return self._reading(lambda: read_slice(self.prefix, name, shape, dtype, part))


def begun_checkpoints(model_dir: str) -> list[Checkpoint]:
    """Complete or not, oldest first."""
    names = files.list_folder(f"{model_dir}/checkpoints")
    # Only the names that we give: `step-100` is someone else's.
    matches = filter(None, (re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", name) for name in names))
    return [Checkpoint(model_dir, step) for step in sorted(int(match[1]) for match in matches)]


def checkpoints(model_dir: str) -> list[Checkpoint]:
    """The complete ones, oldest first."""
    return [checkpoint for checkpoint in begun_checkpoints(model_dir) if checkpoint.complete]


def check_markers(model_dir: str) -> None:
    """Refuses a run with no complete checkpoint, if it has had one."""
    begun = begun_checkpoints(model_dir)
    if any(checkpoint.complete for checkpoint in begun):
        return
    if unmarked := [checkpoint for checkpoint in begun if checkpoint.has_lost_marker]:
        raise stored.DamagedError(
            f"{unmarked[-1].folder} has weights, but no {MARKER}, which says where the run stood. "
            "Put that file back, or to start afresh choose another folder."
        )
    # TensorFlow's list is written after a run's first checkpoint is complete.
    state = f"{model_dir}/{STATE_FILE}"
    if not files.is_folder(state) and b"checkpoints/step-" in (files.read_if_present(state) or b""):
        raise stored.DamagedError(
            f"{model_dir} has had checkpoints, but {model_dir}/checkpoints holds none now. Put "
            "them back, or to start afresh choose another folder."
        )


def candidates(model_dir: str, which: str = "latest") -> list[Checkpoint]:
    """The checkpoints that may serve as 'latest', 'best' or a step, in the order to try them."""
    found = checkpoints(model_dir)
    if not found:
        check_markers(model_dir)
        problem = "holds no checkpoint" if files.exists(model_dir) else "does not exist"
        foreign = any(
            files.exists(f"{model_dir}/{name}") for name in ("config.json", "operative_config.gin")
        )
        advice = " To make a run of another program's model, use mtf import." * foreign
        raise UserError(f"The model directory {model_dir} {problem}.{advice}")
    if which == "latest":
        for later in begun_checkpoints(model_dir):
            if later.step > found[-1].step and later.has_lost_marker:
                log.warning("%s is damaged: its %s is gone.", later.folder, MARKER)
        return found[::-1]
    step = str(found[-1].progress.best_step) if which == "best" else which
    chosen = [
        checkpoint for checkpoint in found if step.isdecimal() and checkpoint.step == int(step)
    ]
    if not chosen:
        steps = ", ".join(str(checkpoint.step) for checkpoint in found)
        raise UserError(f"{model_dir} has no checkpoint '{which}'. It has the steps {steps}.")
    return chosen
