"""Files on a local disk or in a store that TensorFlow can reach, such as `gs://`.

Only "not found" means that a file is absent. Any other failure of the storage is tried again, and
then ends the job. Ask through `exists`, `is_folder` and `list_folder`: TensorFlow's own functions
of those names answer "no" when the storage fails.
"""

import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeVar

from mtf_lib.compat.cloud import allow_cloud
from mtf_lib.compat.tensorflow import tf
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log

gfile = tf.io.gfile
STORAGE_ERRORS = (OSError, tf.errors.OpError)
# Seconds to wait before each further attempt.
RETRY_PAUSES = (0.5, 2, 8, 30)
_REQUESTS_AT_ONCE = 32

# Trying again would not help with these.
_LASTING_CAUSES = ("No space left", "quota exceeded", "too large", "Read-only", "Permission denied")
# The path itself is at fault, whatever the state of the storage.
_BAD_PATHS = ("not implemented", "name too long", "levels of symbolic links", "Is a directory")

T = TypeVar("T")


def is_remote(path: str) -> bool:
    """Whether a path is a URL, such as `gs://bucket/name`."""
    return "://" in path


def absolute(path: str) -> str:
    """A user's path in a form that holds from any folder. A URL also allows access to the cloud."""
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
    # TensorFlow writes "{{function_node ...}} CAUSE [Op:NAME]".
    _, _, after_node = text.rpartition("}} ")
    cause, _, _ = after_node.partition(" [Op:")
    return cause.strip()


def is_not_found(error: BaseException) -> bool:
    """Whether the storage has answered that there is no such file."""
    not_found = tf.errors.NotFoundError | FileNotFoundError
    return isinstance(error, not_found) or "Not a directory" in reason(error)


def _is_bad_path(error: BaseException) -> bool:
    """Whether a storage error says that the path itself is wrong, so that no retry can help."""
    return any(text in reason(error) for text in _BAD_PATHS)


def retrying(action: str, attempt: Callable[[], T]) -> T:
    """Calls `attempt` until it succeeds, for as long as the storage fails in a way that may pass.

    `action` completes the message "Cannot ...", as "read PATH" does.
    """
    pauses = iter(RETRY_PAUSES)
    while True:
        try:
            return attempt()
        except STORAGE_ERRORS as error:
            cause = reason(error)
            if _is_bad_path(error):
                raise UserError(f"Cannot {action}: {cause}.") from error
            lasting = any(text in cause for text in _LASTING_CAUSES)
            pause = None if lasting else next(pauses, None)
            if pause is None:
                advice = " The disk is full." if "No space left" in cause else ""
                raise JobError(f"Cannot {action}: {cause}.{advice}") from error
            log.warning("Cannot %s: %s. Trying again in %g s.", action, cause, pause)
            time.sleep(pause)


def input_error(name: str, error: BaseException) -> UserError | JobError:
    """What to raise if a user's file cannot be read: their mistake, or the storage's failure."""
    forbidden = isinstance(error, PermissionError | tf.errors.PermissionDeniedError)
    # A library that cannot parse a file may raise an OSError too, but one with no number.
    malformed = isinstance(error, tf.errors.DataLossError) or getattr(error, "errno", 0) is None
    is_mistake = forbidden or malformed or is_not_found(error) or _is_bad_path(error)
    message = f"Cannot read {name}: {reason(error)}."
    return UserError(message) if is_mistake else JobError(message)


@contextmanager
def reading_input(name: str) -> Iterator[None]:
    """Reports a storage error within the block as a failure to read the user's file `name`."""
    try:
        yield
    except STORAGE_ERRORS as error:
        raise input_error(name, error) from error


def _stat_once(path: str) -> Any:
    """The statistics of a file or a folder, or None if there is none. A failure is not retried."""
    try:
        return gfile.stat(path)
    except STORAGE_ERRORS as error:
        if is_not_found(error):
            return None
        raise


def stat(path: str) -> Any:
    """TensorFlow's statistics of a file or a folder, or None if there is none."""
    return retrying(f"read {path}", lambda: _stat_once(path))


def exists(path: str) -> bool:
    return stat(path) is not None


def is_folder(path: str) -> bool:
    status = stat(path)
    return status is not None and status.is_directory


def for_each_path(fn: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """`fn(path)` for each of `paths`. Remote ones are asked about many at a time."""
    if not any(map(is_remote, paths)):
        return list(map(fn, paths))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "storage") as threads:
        return list(threads.map(fn, paths))


def is_pipe(path: str) -> bool:
    """Whether a path is neither a file nor a folder, and so may be readable only once."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def list_folder(path: str) -> list[str]:
    """The names in a folder, sorted. Empty if there is no such folder."""

    def attempt() -> list[str]:
        try:
            return gfile.listdir(path)
        except tf.errors.NotFoundError:
            # TensorFlow also says this when the storage fails.
            status = _stat_once(path)
            if status is not None and status.is_directory:
                return gfile.listdir(path)
            return []

    return sorted(name.rstrip("/") for name in retrying(f"read {path}", attempt))


def is_same_file(first: str, second: str) -> bool:
    """Whether two paths lead to one file, also through links or another letter case."""
    first = absolute(first.removeprefix("file://"))
    second = absolute(second.removeprefix("file://"))
    with suppress(OSError):
        return os.path.samefile(first, second)
    return first == second


def opened(path: str) -> IO[bytes]:
    """Opens a local or remote file for reading bytes, at any offset."""
    return gfile.GFile(path, "rb") if is_remote(path) else open(path, "rb")


def read_range(path: str, offset: int, size: int) -> bytes:
    """Up to `size` bytes of a file, from `offset` on. A failure is not retried."""
    with opened(path) as file:
        file.seek(offset)
        return file.read(size)


def read_bytes(path: str) -> bytes:
    """The content of a file. A failure is not retried."""
    with gfile.GFile(path, "rb") as file:
        return file.read()


def read_if_present(path: str) -> bytes | None:
    """The content of a file, or None if there is none."""

    def attempt() -> bytes | None:
        try:
            return read_bytes(path)
        except STORAGE_ERRORS as error:
            if not is_not_found(error):
                raise
            # TensorFlow also says "not found" when the storage fails.
            return None if _stat_once(path) is None else read_bytes(path)

    return retrying(f"read {path}", attempt)


def sync(path: str) -> None:
    """Puts a local file on the disk, so that it outlasts a loss of power."""
    if not is_remote(path):
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def write_atomically(path: str, content: str | bytes) -> None:
    """Writes a file so that readers see the old content or the new, never a part."""
    temporary = f"{path}.{uuid.uuid4().hex}.tmp"

    def attempt() -> None:
        try:
            with gfile.GFile(temporary, "wb") as file:
                file.write(content)
            sync(temporary)
            gfile.rename(temporary, path, overwrite=True)
        except BaseException:
            with suppress(*STORAGE_ERRORS):
                gfile.remove(temporary)
            raise

    retrying(f"write {path}", attempt)


def remove(path: str) -> None:
    """Deletes a file, if it is there."""

    def attempt() -> None:
        with suppress(tf.errors.NotFoundError):
            gfile.remove(path)

    retrying(f"delete {path}", attempt)


def make_folder(path: str) -> None:
    """Makes a folder and its parents, unless it exists."""

    def attempt() -> None:
        try:
            gfile.makedirs(path)
        except STORAGE_ERRORS as error:
            cause = reason(error)
            if is_not_found(error) or "Permission denied" in cause or "Read-only" in cause:
                raise UserError(f"Cannot make the folder {path}: {cause}.") from error
            raise

    status = stat(path)
    if status is None:
        retrying(f"make the folder {path}", attempt)
    elif not status.is_directory:
        raise UserError(f"{path} is a file, not a folder.")
