"""Files on a local disk or in a store that TensorFlow can reach, such as `gs://`."""

import os
import time
import uuid
from collections.abc import Callable
from typing import IO, TypeVar

from mtf_lib.compat.cloud import allow_cloud
from mtf_lib.compat.tensorflow import tf
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log

gfile = tf.io.gfile
STORAGE_ERRORS = (OSError, tf.errors.OpError)
MISSING_ERRORS = (tf.errors.NotFoundError, tf.errors.FailedPreconditionError)
RETRY_PAUSES = (0.5, 2, 8, 30)

_LASTING_CAUSES = ("No space left", "quota exceeded", "too large", "Read-only", "Permission denied")

T = TypeVar("T")


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str) -> str:
    """A path that the user gave, in a form that holds from any folder."""
    try:
        path.encode()
    except UnicodeEncodeError:
        raise UserError(f"The path {os.fsencode(path)!r} is not UTF-8. Rename it.") from None
    if not is_remote(path):
        return os.path.abspath(os.path.expanduser(path))
    allow_cloud()
    return path.rstrip("/")


def reason(error: BaseException) -> str:
    """A storage error's cause, without the wrapping of the operation that met it."""
    text = getattr(error, "message", None) or getattr(error, "strerror", None) or str(error)
    return text.split("}} ")[-1].split(" [Op:")[0].strip()


def retrying(action: str, attempt: Callable[[], T]) -> T:
    """Repeats `attempt` while the storage fails in a way that may pass."""
    pauses = iter(RETRY_PAUSES)
    while True:
        try:
            return attempt()
        except STORAGE_ERRORS as error:
            cause = reason(error)
            lasting = any(text in cause for text in _LASTING_CAUSES)
            pause = None if lasting else next(pauses, None)
            if pause is None:
                advice = " The disk is full." if "No space left" in cause else ""
                raise JobError(f"Cannot {action}: {cause}.{advice}") from error
            log.warning("Cannot %s: %s. Trying again in %g s.", action, cause, pause)
            time.sleep(pause)


def opened(path: str) -> IO[bytes]:
    """For reading at any place."""
    return gfile.GFile(path, "rb") if is_remote(path) else open(path, "rb")


def read_range(path: str, offset: int, size: int) -> bytes:
    with opened(path) as file:
        file.seek(offset)
        return file.read(size)


def read_bytes(path: str) -> bytes:
    with gfile.GFile(path, "rb") as file:
        return file.read()


def write_atomically(path: str, content: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    temporary = f"{path}.{uuid.uuid4().hex}.tmp"

    def attempt() -> None:
        try:
            with gfile.GFile(temporary, "wb") as file:
                file.write(content)
            gfile.rename(temporary, path, overwrite=True)
        finally:
            if gfile.exists(temporary):
                gfile.remove(temporary)

    retrying(f"write {path}", attempt)


def make_folder(path: str) -> None:
    try:
        gfile.makedirs(path)
    except STORAGE_ERRORS as error:
        raise UserError(f"Cannot make the folder {path}: {reason(error)}.") from error
    if not gfile.isdir(path):
        raise UserError(f"{path} is a file, not a folder.")
