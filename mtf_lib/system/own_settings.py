"""Telling settings that are made only of our own classes from those that hold a user's code."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

_PLAIN = (str, bytes, int, float, type(None))


def parts_of(value: Any) -> Iterator[Any]:
    """Every object but plain numbers and texts in a value, in its lists and in its fields."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from parts_of(item)
    elif isinstance(value, Mapping):
        yield from parts_of(list(value.items()))
    elif not isinstance(value, _PLAIN):
        yield value
        if dataclasses.is_dataclass(value):
            yield from parts_of([getattr(value, field.name) for field in dataclasses.fields(value)])


def is_our_class(value: Any) -> bool:
    """Whether this package defines a value's class."""
    return type(value).__module__.startswith("mtf_lib.")


def is_ours(value: Any) -> bool:
    """Whether a value holds only plain data and our dataclasses, so that its `repr` tells all."""
    return all(dataclasses.is_dataclass(part) and is_our_class(part) for part in parts_of(value))
