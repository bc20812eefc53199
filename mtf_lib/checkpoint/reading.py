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

from mtf_lib.checkpoint.base import BaseRecord
from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.roles import Roles
from mtf_lib.checkpoint.slices import Index, read_slice
from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.core.narrow_form import NarrowForm
from mtf_lib.system import files, stored
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

FORMAT_VERSION = 2
STEP_VARIABLE = "global_step"
MARKER = "progress.json"
UNFINISHED = "unfinished"
_INDEX = "model.index"
# TensorFlow's own list of a run's checkpoints.
STATE_FILE = "checkpoint"
_DATA_FILE = re.compile(r"model\.data-\d+-of-(?P<total>\d+)")
# Only the names that we give: `step-100` is someone else's.
_STEP_FOLDER = re.compile(r"step-(?P<step>\d{8}|[1-9]\d{8,})")
# The settings of a Hugging Face model, and of a run of Mesh TensorFlow's own trainer.
_FOREIGN_CONFIGS = ("config.json", "operative_config.gin")
# A checksum that fails, and a file that ends too soon.
_BAD_CONTENT = (tf.errors.DataLossError, tf.errors.OutOfRangeError)

T = TypeVar("T")


class _Record(NamedTuple):
    """What `progress.json` holds. `roles` is None in a checkpoint that did not record them."""

    progress: Progress
    index_digest: str
    roles: Roles | None


class _SavedVariable(NamedTuple):
    """What a checkpoint's index says of one variable."""

    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Checkpoint:
    """The variables and the progress that a run saved at one step.

    `shapes` and `read` give every weight in floats, also if it is narrow or held by a LoRA base.
    """

    model_dir: str
    step: int

    @property
    def folder(self) -> str:
        return f"{self.model_dir}/checkpoints/step-{self.step:08d}"

    @property
    def prefix(self) -> str:
        """The path by which TensorFlow knows the checkpoint. Its files' names begin with this."""
        return f"{self.folder}/model"

    @property
    def marker(self) -> str:
        """The path of `progress.json`, whose presence marks the checkpoint as complete."""
        return f"{self.folder}/{MARKER}"

    @property
    def complete(self) -> bool:
        """Whether its folder has the marker file, which is written after all else."""
        return MARKER in files.list_folder(self.folder)

    @property
    def has_lost_marker(self) -> bool:
        """Whether its weights were written to the end, and `progress.json` is gone.

        That is damage, unlike a save that was cut short, which leaves the file `unfinished`.
        """
        names = files.list_folder(self.folder)
        return _INDEX in names and MARKER not in names and UNFINISHED not in names

    @cached_property
    def _record(self) -> _Record:
        """The content of `progress.json`, checked for damage."""
        record = stored.read_versioned(self.marker, FORMAT_VERSION)
        if record is None:
            raise stored.DamagedError(f"{self.folder} is damaged: its {MARKER} is gone.")
        version, fields = record
        digest = fields.pop("index_sha256", "")
        role_fields = fields.pop("roles", None)
        if version == 1:
            fields["reading_rules"] = 1
        progress = stored.as_dataclass(Progress, fields, self.marker)
        if progress.step != self.step:
            raise stored.DamagedError(f"{self.marker} is damaged: it has step {progress.step}.")
        roles = stored.as_dataclass(Roles, role_fields, self.marker) if role_fields else None
        return _Record(progress, digest, roles)

    @property
    def progress(self) -> Progress:
        """Where the run stood, in its steps and its data, when this was saved."""
        return self._record.progress

    def index_digest(self) -> str:
        """A hash of the index file. That has a checksum for each slice, so this covers them all."""
        content = files.read_if_present(f"{self.folder}/{_INDEX}")
        if content is None:
            raise stored.DamagedError(f"{self.folder} is damaged: its {_INDEX} is gone.")
        return hashlib.sha256(content).hexdigest()

    def _lacks_a_file(self) -> bool:
        """Whether the index or one of the data files is missing from the folder."""
        names = files.list_folder(self.folder)
        # Each data file's name says how many there are in all.
        totals = [int(match["total"]) for match in map(_DATA_FILE.fullmatch, names) if match]
        return _INDEX not in names or not totals or len(totals) < max(totals)

    def _read_with_retries(self, read: Callable[[], T]) -> T:
        """Calls `read`, and tells damage from a storage that fails.

        TensorFlow reports both in the same words. So bad content must show twice, and a file
        counts as gone only if the folder's listing lacks it.
        """

        def read_or_report_bad_content() -> T:
            with suppress(*_BAD_CONTENT):
                return read()
            try:
                return read()
            except _BAD_CONTENT as error:
                cause = files.reason(error)
                raise stored.DamagedError(f"{self.folder} is damaged: {cause}.") from error

        def attempt() -> T:
            try:
                return read_or_report_bad_content()
            except files.STORAGE_ERRORS as error:
                if self._lacks_a_file():
                    raise stored.DamagedError(
                        f"{self.folder} is damaged: one of its files is gone."
                    ) from error
                raise

        return files.retrying(f"read {self.folder}", attempt)

    @cached_property
    def _variables(self) -> dict[str, _SavedVariable]:
        """The shape and the type of everything in the index, by name."""

        def read_index() -> dict[str, _SavedVariable]:
            reader = tf1.train.NewCheckpointReader(self.prefix)
            shapes = reader.get_variable_to_shape_map()
            dtypes = reader.get_variable_to_dtype_map()
            return {
                name: _SavedVariable(tuple(shapes[name]), dtypes[name].name)
                for name in sorted(shapes)
            }

        if self.index_digest() != self._record.index_digest:
            raise stored.DamagedError(f"{self.folder} is damaged: its index has changed.")
        return self._read_with_retries(read_index)

    @cached_property
    def _base(self) -> "Checkpoint":
        """The checkpoint that holds a LoRA run's untrained weights.

        Raises if that is not intact.
        """
        record = stored.as_dataclass(BaseRecord, self.progress.base, self.marker)
        changed = None
        for folder in record.places(self.model_dir):
            base = Checkpoint(folder, record.step)
            if base.complete:
                if base.index_digest() == record.digest:
                    return base
                changed = folder
        raise record.not_found(self.model_dir, changed)

    def _from_base(self, read: Callable[["Checkpoint"], T]) -> T:
        """Calls `read` on a LoRA run's base.

        Damage there must not count against this checkpoint.
        """
        try:
            return read(self._base)
        except stored.DamagedError as error:
            message = f"The base of the LoRA run {self.model_dir} cannot be read. {error}"
            raise UserError(message) from error

    @cached_property
    def narrow(self) -> dict[str, NarrowForm]:
        """The form of each of its narrow weights, by name."""
        return {name: NarrowForm.from_record(x) for name, x in self.roles.narrow.items()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each variable by its name, apart from the step counter."""
        saved = dict(self._variables)
        if self.progress.base:
            in_base = self._from_base(lambda base: base._variables)  # noqa: SLF001
            saved |= {name: in_base[name] for name in self.roles.in_base}
        shapes = {name: x.shape for name, x in saved.items() if name != STEP_VARIABLE}
        for name, form in self.narrow.items():
            for array_name in form.array_names(name).values():
                del shapes[array_name]
            shapes[name] = form.shape
        return dict(sorted(shapes.items()))

    @cached_property
    def roles(self) -> Roles:
        """What its variables are for, such as the optimizer's state."""
        return self._record.roles or Roles.by_prefix(self._variables)

    def array_shape(self, name: str) -> tuple[int, ...]:
        """The shape of an array that this checkpoint holds itself, such as an adapter's matrix."""
        return self._variables[name].shape

    def read_array(self, name: str, index: Index | None = None) -> np.ndarray:
        """An array as it is stored, such as a narrow weight's values, or the part `index` of it."""
        if name not in self._variables and self.progress.base:
            return self._from_base(lambda base: base.read_array(name, index))
        shape, dtype = self._variables[name]
        part = index or (slice(None),) * len(shape)
        return self._read_with_retries(lambda: read_slice(self.prefix, name, shape, dtype, part))

    def read(self, name: str, index: Index | None = None) -> np.ndarray:
        """The value of a variable, or the part of it that `index` selects."""
        form = self.narrow.get(name)
        if form is None:
            return self.read_array(name, index)
        block, within = form.block_around(index or (slice(None),) * len(form.shape))
        arrays = {
            part: self.read_array(array_name, form.array_index(block))
            for part, array_name in form.array_names(name).items()
        }
        return np.ascontiguousarray(form.decode(arrays)[within])


def all_checkpoints(model_dir: str) -> list[Checkpoint]:
    """All of a run's checkpoints, complete or not, oldest first."""
    names = files.list_folder(f"{model_dir}/checkpoints")
    steps = [int(match["step"]) for match in map(_STEP_FOLDER.fullmatch, names) if match]
    return [Checkpoint(model_dir, step) for step in sorted(steps)]


def checkpoints(model_dir: str) -> list[Checkpoint]:
    """A run's complete checkpoints, oldest first."""
    return [checkpoint for checkpoint in all_checkpoints(model_dir) if checkpoint.complete]


def check_markers(model_dir: str) -> None:
    """Refuses a run that has lost all its complete checkpoints, lest it be taken for a new run.

    A checkpoint is complete if it has its marker, the file `progress.json`.
    """
    begun = all_checkpoints(model_dir)
    if any(checkpoint.complete for checkpoint in begun):
        return
    unmarked = [checkpoint for checkpoint in begun if checkpoint.has_lost_marker]
    if unmarked:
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


def _no_checkpoint_error(model_dir: str) -> UserError:
    """The error for a model directory that has nothing to load."""
    problem = "holds no checkpoint" if files.exists(model_dir) else "does not exist"
    message = f"The model directory {model_dir} {problem}."
    if any(files.exists(f"{model_dir}/{name}") for name in _FOREIGN_CONFIGS):
        message += " To make a run of another program's model, use mtf import."
    return UserError(message)


def candidates(model_dir: str, which: str = "latest") -> list[Checkpoint]:
    """The checkpoints that may serve as 'latest', 'best' or a step, in the order to try them.

    `which` is 'latest', 'best' (by evaluation loss) or a step's number. Only 'latest' gives
    several, newest first, so that an older one can stand in for a damaged one.
    """
    complete = checkpoints(model_dir)
    if not complete:
        check_markers(model_dir)
        raise _no_checkpoint_error(model_dir)
    newest = complete[-1]
    if which == "latest":
        for checkpoint in all_checkpoints(model_dir):
            if checkpoint.step > newest.step and checkpoint.has_lost_marker:
                log.warning("%s is damaged: its %s is gone.", checkpoint.folder, MARKER)
        return complete[::-1]
    step = str(newest.progress.best_step) if which == "best" else which
    for checkpoint in complete:
        if step.isdecimal() and checkpoint.step == int(step):
            return [checkpoint]
    steps = ", ".join(str(checkpoint.step) for checkpoint in complete)
    raise UserError(f"{model_dir} has no checkpoint '{which}'. It has the steps {steps}.")
