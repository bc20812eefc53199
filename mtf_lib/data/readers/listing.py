"""The files that a path, a folder or a glob stands for."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from mtf_lib.data.reading import Notes
from mtf_lib.system import files
from mtf_lib.system.errors import UserError

MAX_FOLDER_DEPTH = 64
# What Windows, macOS, Office and Spark leave in a folder.
_CLUTTER = re.compile(
    r"__MACOSX|(eh)?thumbs\.db|desktop\.ini|Icon\r|~\$.*|_SUCCESS|_(common_)?metadata",
    re.IGNORECASE,
)


def absolute_glob(pattern: str) -> str:
    """`pattern` in a form that names the same files from any folder."""
    if files.is_remote(pattern) or os.path.exists(pattern):
        return files.absolute(pattern)
    return os.path.normpath(os.path.join(glob.escape(os.getcwd()), os.path.expanduser(pattern)))


class _FolderWalker:
    """Lists the files under a path in order of name, and collects the clutter that it skips."""

    def __init__(self) -> None:
        """Starts with no `clutter`: what it has skipped on the way, as being no data."""
        self.clutter: set[str] = set()

    def keeps(self, path: str) -> bool:
        """Whether a path is worth reading. If not, it is added to `clutter`."""
        if _CLUTTER.fullmatch(os.path.basename(path.rstrip("/"))):
            self.clutter.add(path)
            return False
        return True

    def files_in(
        self, paths: Sequence[str], seen: dict[str, str] | None = None, depth: int = 0
    ) -> Iterator[str]:
        """Each of `paths` itself if it is a file, and otherwise the files below it at any depth.

        `seen` maps the real path of each folder so far to the path by which it was reached.
        """
        for path, is_folder in zip(paths, files.for_each_path(files.is_folder, paths), strict=True):
            if is_folder:
                yield from self._files_under(path, {} if seen is None else seen, depth)
            else:
                yield path

    def _files_under(self, path: str, seen: dict[str, str], depth: int) -> Iterator[str]:
        """The files below the folder `path`, which lies `depth` folders down."""
        if depth > MAX_FOLDER_DEPTH:
            raise UserError(f"{path} lies deeper than the limit of {MAX_FOLDER_DEPTH} folders.")
        real_path = path if files.is_remote(path) else os.path.realpath(path)
        if seen.setdefault(real_path, path) != path:
            raise UserError(
                f"{path} and {seen[real_path]} are the same folder, so its files would be read "
                "again. Remove the link."
            )
        try:
            names = files.list_folder(path)
        except UnicodeError as error:
            raise UserError(f"{path} holds a name that is not UTF-8. Rename it.") from error
        inner = [f"{path}/{name}" for name in names if not name.startswith(".")]
        yield from self.files_in(list(filter(self.keeps, inner)), seen, depth + 1)


def _expand_glob(pattern: str) -> list[str]:
    """The paths that match a glob. Raises for a folder on the way that cannot be listed."""
    if files.is_remote(pattern):
        return files.retrying(f"list {pattern}", lambda: files.gfile.glob(pattern))
    before_double_star = re.match(r"(.*?/)\*\*(/|$)", pattern)
    if before_double_star:
        # Python's glob would follow a circle of links, or any depth, for as long as it could.
        # Walking the folders first refuses both.
        for folder in glob.glob(before_double_star[1]):
            for _ in _FolderWalker().files_in([os.path.normpath(folder)]):
                pass
    # It would also pass over a folder that it fails to list, where this raises.
    parts = pattern.split("/")
    for depth, part in enumerate(parts):
        if not glob.has_magic(part):
            continue
        for folder in glob.glob("/".join(parts[:depth]) + "/"):
            with files.reading_input(folder):
                os.listdir(folder)
    return list(map(files.absolute, glob.glob(pattern, recursive=True)))


def paths_of(pattern: str, notes: Notes | None = None) -> list[str]:
    """The files that a path, folder or glob names, by name, without hidden files and clutter.

    Clutter is what other programs leave, such as `Thumbs.db`. If `notes` is given, it logs that
    some was left out.
    """
    pattern = absolute_glob(pattern)
    walker = _FolderWalker()
    if files.exists(pattern):
        matches = [pattern]
    else:
        matches = [path for path in _expand_glob(pattern) if walker.keeps(path)]
    paths = list(dict.fromkeys(walker.files_in(sorted(matches))))
    if not paths:
        problem = "holds no file" if matches else "does not exist, and matches no file"
        raise UserError(f"The data {pattern} {problem}.")
    if walker.clutter and notes:
        notes.info(
            f"Left out {len(walker.clutter)} system file(s) of {pattern}, "
            f"such as {min(walker.clutter)}"
        )
    return paths


def file_identities(paths: Iterable[str]) -> list[str]:
    """For each file, a text that is cheap to get, and changes whenever the file may have."""
    return files.for_each_path(_file_identity, list(paths))


def _file_identity(path: str) -> str:
    if files.is_remote(path):
        remote = files.stat(path)
        if remote is None:
            raise UserError(f"The data {path} does not exist.")
        return f"{path} {remote.length} {remote.mtime_nsec}"
    if not os.path.isfile(path):
        raise UserError(f"The data {path} is not a regular file. Save it to one first.")
    with files.reading_input(path):
        local = os.stat(path)
    return f"{path} {local.st_size} {local.st_mtime_ns} {local.st_ctime_ns}"
