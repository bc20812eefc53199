"""Checks of one value, with messages that name its setting."""

import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

from mtf_lib.system.errors import UserError


def check_count(setting: str, value: object, least: int = 1, most: int = 2**31 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise UserError(f"{setting} must be a whole number from {least} to {most}, not {value!r}.")


def check_number(
    setting: str, value: object, below: float = float("inf"), positive: bool = False
) -> None:
    number = value if isinstance(value, int | float) and not isinstance(value, bool) else -1
    if not 0 <= number < below or (positive and not number):
        least = "above 0" if positive else "of at least 0"
        bound = f" and below {below:g}" if below < float("inf") else ""
        raise UserError(f"{setting} must be a number {least}{bound}, not {value!r}.")


def check_switch(setting: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UserError(f"{setting} must be True or False, not {value!r}.")


def check_switches(settings: Any) -> None:
    """Every bool field of a dataclass, since a value such as the string 'False' counts as true."""
    for field in dataclasses.fields(settings):
        if field.type in (bool, "bool"):
            check_switch(f"{type(settings).__name__}.{field.name}", getattr(settings, field.name))


def check_part(setting: str, value: object, kind: type | str = "__call__") -> None:
    """Checks a setting that takes an object: one of the class `kind`, or with that attribute."""
    if inspect.isclass(value):
        raise UserError(f"{setting} needs parentheses after {value.__name__}, to make an object.")
    if hasattr(value, kind) if isinstance(kind, str) else isinstance(value, kind):
        return
    wanted = "" if isinstance(kind, str) else f" of the kind {kind.__name__}"
    is_object = type(value).__module__ != "builtins" or inspect.isfunction(value)
    if is_object and isinstance(kind, str) and not dataclasses.is_dataclass(value):
        name = getattr(value, "__name__", type(value).__name__)
        raise UserError(f"{setting} takes an object with `{kind}`, which {name} lacks.")
    if is_object:
        raise UserError(
            f"{setting} takes an object{wanted}, and cannot use {type(value).__name__}."
        )
    raise UserError(f"{setting} takes an object{wanted}, written @Name() in gin, not {value!r}.")


def check_callable(setting: str, value: Any, *arguments: str) -> None:
    """For a part that may be any function of those `arguments`."""
    check_part(setting, value)
    try:
        inspect.signature(value).bind(*arguments)
    except TypeError:
        name = getattr(value, "__name__", type(value).__name__)
        raise UserError(f"{setting} must take ({', '.join(arguments)}), unlike {name}.") from None


def check_method(setting: str, value: Any, method: str, *arguments: str) -> None:
    """For a part that may be any object with that method."""
    is_object = type(value).__module__ != "builtins" and not inspect.isclass(value)
    if is_object and not hasattr(value, method):
        raise UserError(
            f"{setting} takes an object with the method {method}({', '.join(arguments)}), and "
            f"cannot use {type(value).__name__}, which lacks it."
        )
    check_part(setting, value, method)
    check_callable(f"The method `{method}` of {setting}", getattr(value, method), *arguments)


def as_list(setting: str, value: object) -> list[str]:
    items = [value] if isinstance(value, str) else value or []
    if not isinstance(items, list | tuple) or not all(isinstance(x, str) and x for x in items):
        raise UserError(f"{setting} must be a string or a list of strings, not {value!r}.")
    return list(items)


def check_choice(setting: str, value: object, choices: Iterable[str]) -> None:
    names = list(choices)
    if value not in names:
        raise UserError(f"{setting} must be one of {', '.join(map(repr, names))}, not {value!r}.")
