"""JSON files that carry the version of their format and, from version 2 on, a checksum."""

import dataclasses
import hashlib
import json
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from mtf_lib.system import files
from mtf_lib.system.errors import UserError

_FIRST_VERSION_WITH_CHECKSUM = 2

T = TypeVar("T")


class DamagedError(UserError):
    """A file that we wrote no longer holds what we wrote."""


def check_version(path: str, version: int, supported: int) -> None:
    """Refuses a file whose format is newer than the newest that we can read."""
    if version > supported:
        raise UserError(
            f"{path} has format version {version}, but this mtf_lib reads up to {supported}. "
            "Install a newer one."
        )


def _checksum(fields: Mapping[str, Any]) -> str:
    """A hash of a record's values, which another indentation or line end does not change."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def write_record(path: str, version: int, fields: Mapping[str, Any]) -> None:
    """Writes `fields` as a JSON file, with the version of its format and its checksum."""
    record = {"format_version": version, **fields}
    if version >= _FIRST_VERSION_WITH_CHECKSUM:
        as_read_back = json.loads(json.dumps(record))  # JSON turns every key into a string.
        record["sha256"] = _checksum(as_read_back)
    files.write_atomically(path, json.dumps(record, indent=1) + "\n")


def read_versioned(path: str, supported: int) -> tuple[int, dict[str, Any]] | None:
    """The version and the fields of the record at `path`, or None if there is none.

    A record is a JSON file from `write_record`. One that is damaged, or of a newer format than the
    version `supported`, is refused.
    """
    content = files.read_if_present(path)
    if content is None:
        return None
    try:
        record = dict(json.loads(content))
        version = int(record["format_version"])
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        raise DamagedError(f"{path} is damaged, or is not mtf_lib's: {error}.") from error
    check_version(path, version, supported)
    checksum = record.pop("sha256", None)
    is_checked = checksum is not None or version >= _FIRST_VERSION_WITH_CHECKSUM
    if is_checked and checksum != _checksum(record):
        raise DamagedError(f"{path} is damaged: it has changed since it was written.")
    del record["format_version"]
    return version, record


def read_record(path: str, version: int) -> dict[str, Any] | None:
    """The fields of the record at `path`, of format `version` or older. None if there is none."""
    record = read_versioned(path, version)
    if record is None:
        return None
    _, fields = record
    return fields


def as_dataclass(kind: type[T], fields: Any, path: str) -> T:
    """Makes a dataclass of plain values from the fields of the record at `path`.

    It checks their names and types, since a record of version 1 has no checksum to show damage.
    """
    try:
        instance: Any = kind(**fields)
    except TypeError:
        raise DamagedError(f"{path} is damaged: it lacks a field, or has a strange one.") from None
    types = typing.get_type_hints(kind)
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        is_negative_count = type(value) is int and value < 0
        if not isinstance(value, types[field.name]) or is_negative_count:
            raise DamagedError(f"{path} is damaged: '{field.name}' cannot be {value!r}.")
    return instance
