"""The arrays that an objective keeps on the host, in a file of each checkpoint."""

import io
import zipfile
from collections.abc import Mapping

import numpy as np

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.system import files, stored

FILE_NAME = "objective.npz"
FORMAT_VERSION = 1
_VERSION = "format_version"


def write_state(checkpoint: Checkpoint, state: Mapping[str, np.ndarray]) -> None:
    """Writes them as an `.npz`, whose entries each have a checksum."""
    content = io.BytesIO()
    np.savez(content, **{**state, _VERSION: np.asarray(FORMAT_VERSION)})  # type: ignore[arg-type]
    files.write_atomically(f"{checkpoint.folder}/{FILE_NAME}", content.getvalue())


def read_state(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Those of a checkpoint. It is empty if the objective has kept none."""
    path = f"{checkpoint.folder}/{FILE_NAME}"
    content = files.read_if_present(path)
    if content is None:
        return {}
    try:
        state = dict(np.load(io.BytesIO(content), allow_pickle=False))
        version = int(state.pop(_VERSION))
    except (ValueError, KeyError, EOFError, OSError, zipfile.BadZipFile):
        raise stored.DamagedError(
            f"{path} is damaged. Delete it to go on from these weights without what it held, or "
            "delete its folder to go on from the checkpoint before."
        ) from None
    stored.check_version(path, version, FORMAT_VERSION)
    return state
