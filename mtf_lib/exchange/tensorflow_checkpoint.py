"""Finding and reading a checkpoint that another TensorFlow program has written."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.system import files
from mtf_lib.system.errors import UserError


def checkpoint_prefix(path: str) -> str | None:
    """The prefix of the TensorFlow checkpoint that `path` stands for, or None if there is none.

    `path` may be a prefix, one of a checkpoint's files, or a folder, which stands for its latest.
    """
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)
    if files.exists(f"{prefix}.index"):
        return prefix
    # The list in the file `checkpoint` has the paths of the machine that wrote it.
    names = [
        name.removesuffix(".index") for name in files.list_folder(path) if name.endswith(".index")
    ]
    names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    return f"{path}/{names[-1]}" if names else None


class CheckpointReader:
    """The tensors of the checkpoint at `prefix`. `shapes` has each one's, in order of name."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        with self._reading():
            self._reader = tf1.train.NewCheckpointReader(prefix)
        stored = self._reader.get_variable_to_shape_map()
        self.shapes = {name: tuple(shape) for name, shape in sorted(stored.items())}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, RuntimeError, IndexError) as error:
            raise UserError(f"Cannot read {self._prefix}: {files.reason(error)}.") from error

    def read(self, name: str) -> np.ndarray:
        """One tensor's value."""
        with self._reading():
            return self._reader.get_tensor(name)
