"""Finding and reading the checkpoints of a run.

`checkpoints/step-N/model.*` is a TensorFlow checkpoint. It counts only once `progress.json`,
which is written last, stands beside it.
"""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.slices import Index, read_slice
from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.system import files, stored
from mtf_lib.system.errors import UserError

FORMAT_VERSION = 1
STEP_VARIABLE = "global_step"

_DAMAGE = (
    tf.errors.DataLossError,
    tf.errors.OutOfRangeError,
    tf.errors.NotFoundError,
    tf.errors.InvalidArgumentError,
)

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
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
        return f"{self.folder}/progress.json"

    @property
    def complete(self) -> bool:
        return files.retrying(f"read {self.folder}", lambda: files.gfile.exists(self.marker))

    @cached_property
    def _record(self) -> tuple[Progress, str]:
        record = stored.read_record(self.marker, FORMAT_VERSION) or {}
        try:
            digest = record.pop("index_sha256")
            return Progress(**record), digest
        except (TypeError, KeyError):
            raise stored.DamagedError(f"{self.marker} is damaged or gone.") from None

    @property
    def progress(self) -> Progress:
        return self._record[0]

    def index_digest(self) -> str:
        """The index has a checksum for each slice, so this vouches for the whole."""
        content = self._reading(lambda: files.read_bytes(f"{self.prefix}.index"))
        return hashlib.sha256(content).hexdigest()

    def _reading(self, read: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return read()
            except _DAMAGE as error:
                cause = files.reason(error)
                raise stored.DamagedError(f"{self.folder} is damaged: {cause}.") from error

        return files.retrying(f"read {self.folder}", attempt)

    @cached_property
    def _variables(self) -> dict[str, tuple[tuple[int, ...], str]]:
        def read() -> dict[str, tuple[tuple[int, ...], str]]:
            reader = tf1.train.NewCheckpointReader(self.prefix)
            shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
            return {name: (tuple(shapes[name]), dtypes[name].name) for name in sorted(shapes)}

        if self.index_digest() != self._record[1]:
            raise stored.DamagedError(f"{self.folder} is damaged: its index has changed.")
        return self._reading(read)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: x[0] for name, x in self._variables.items() if name != STEP_VARIABLE}

    def read(self, name: str, index: Index | None = None) -> np.ndarray:
        shape, dtype = self._variables[name]
        part = index or (slice(None),) * len(shape)
        return self._reading(lambda: read_slice(self.prefix, name, shape, dtype, part))


def begun_checkpoints(model_dir: str) -> list[Checkpoint]:
    """Complete or not, oldest first."""
    folder = f"{model_dir}/checkpoints"
    names: list[str] = files.retrying(
        f"read {folder}", lambda: files.gfile.listdir(folder) if files.gfile.isdir(folder) else []
    )
    matches = filter(None, (re.fullmatch(r"step-(\d+)/?", name) for name in names))
    return [Checkpoint(model_dir, step) for step in sorted(int(match[1]) for match in matches)]


def checkpoints(model_dir: str) -> list[Checkpoint]:
    """The complete ones, oldest first."""
    return [checkpoint for checkpoint in begun_checkpoints(model_dir) if checkpoint.complete]


def check_unused(model_dir: str, flag: str = "--model_dir") -> None:
    if checkpoints(model_dir):
        raise UserError(f"{model_dir} already holds a run. Choose a new {flag}.")


def candidates(model_dir: str, which: str = "latest") -> list[Checkpoint]:
    """The checkpoints that may serve as 'latest', 'best' or a step, in the order to try them."""
    found = checkpoints(model_dir)
    if not found:
        problem = "holds no checkpoint" if files.gfile.exists(model_dir) else "does not exist"
        foreign = any(
            files.gfile.exists(f"{model_dir}/{name}")
            for name in ("config.json", "operative_config.gin")
        )
        advice = " To make a run of another program's model, use mtf import." * foreign
        raise UserError(f"The model directory {model_dir} {problem}.{advice}")
    if which == "latest":
        return found[::-1]
    step = str(found[-1].progress.best_step) if which == "best" else which
    chosen = [
        checkpoint for checkpoint in found if step.isdecimal() and checkpoint.step == int(step)
    ]
    if not chosen:
        steps = ", ".join(str(checkpoint.step) for checkpoint in found)
        raise UserError(f"{model_dir} has no checkpoint '{which}'. It has the steps {steps}.")
    return chosen
