"""Working out the arguments that would make a user's object again."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from mtf_lib.compat.gin import PrivateBindings

_REMEMBERED = "constructed_with"
_MAX_DEPTH = 32


def init_fields(part: Any) -> dict[str, Any]:
    """The values of those fields of a dataclass that its constructor takes."""
    return {x.name: getattr(part, x.name) for x in dataclasses.fields(part) if x.init}


def _candidates(part: Any) -> Iterator[dict[str, Any]]:
    """Sets of keyword arguments that an object may have been made from, the likeliest first."""
    if dataclasses.is_dataclass(part):
        yield init_fields(part)
    if hasattr(part, "_asdict"):
        yield dict(part._asdict())
    constructor = inspect.signature(type(part).__init__)
    if hasattr(part, _REMEMBERED):
        args, kwargs = getattr(part, _REMEMBERED)
        _, *names = constructor.parameters
        yield dict(zip(names, args, strict=False)) | kwargs
    yield {name: getattr(part, name) for name in constructor.parameters if hasattr(part, name)}
    yield {}


def _alike(first: Any, second: Any, depth: int = 0) -> bool:
    """Whether two values hold the same, looking into objects that do not define equality."""
    if first is second:
        return True
    if type(first) is not type(second) or depth > _MAX_DEPTH:
        return False
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    if isinstance(first, Mapping):
        keys = first.keys() - {_REMEMBERED}
        same_keys = keys == second.keys() - {_REMEMBERED}
        return same_keys and all(_alike(first[key], second[key], depth + 1) for key in keys)
    if isinstance(first, list | tuple):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(_alike(x, y, depth + 1) for x, y in pairs)
    if inspect.isfunction(first):
        return first.__code__ is second.__code__
    if hasattr(first, "__dict__"):
        return _alike(vars(first), vars(second), depth + 1)
    return bool(first == second)


def constructor_arguments(part: Any) -> dict[str, Any] | None:
    """Keyword arguments that give an object like `part`, found by trying. None if none do."""
    for arguments in _candidates(part):
        # It is the user's constructor, and may raise anything. Their gin bindings must not help
        # it, since a later process will not have them.
        with suppress(Exception), PrivateBindings().active():
            if _alike(type(part)(**arguments), part):
                return arguments
    return None
