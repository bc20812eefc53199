"""JSON files that carry the version of their format."""

import json
from collections.abc import Mapping
from typing import Any

from mtf_lib.system import files
from mtf_lib.system.errors import UserError


class DamagedError(UserError):
    """A file that we wrote no longer holds what we wrote."""


def check_version(path: str, found: int, supported: int) -> None:
    if found > supported:
        raise UserError(
            f"{path} has format version {found}, but this mtf_lib reads up to {supported}. "
            "Install a newer one."
        )


def write_record(path: str, version: int, fields: Mapping[str, Any]) -> None:
    files.write_atomically(path, json.dumps({"format_version": version, **fields}, indent=1) + "\n")


def read_record(path: str, version: int) -> dict[str, Any] | None:
    """The fields of the record at `path`, or None if there is none."""

    def attempt() -> bytes | None:
        try:
            return files.read_bytes(path)
        except files.MISSING_ERRORS:
            return None

    content = files.retrying(f"read {path}", attempt)
    if content is None:
        return None
    try:
        fields = dict(json.loads(content))
        found = int(fields.pop("format_version"))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {error}.") from error
    check_version(path, found, version)
    return fields
