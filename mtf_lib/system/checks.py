"""Checks of one value, with messages that name its setting."""

import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

from mtf_lib.system.errors import UserError


def check_count(setting: str, value: object, least: int = 1, most: int = 2**31 - 1) -> None:
    """Refuses anything but a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise UserError(f"{setting} must be a whole number from {least} to {most}, not {value!r}.")


def check_number(
    setting: str, value: object, below: float = float("inf"), positive: bool = False
) -> None:
    """Refuses anything but a number under `below` that is at least 0, or if `positive` above 0."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        is_large_enough = value > 0 if positive else value >= 0
        if is_large_enough and value < below:
            return
    lower_limit = "above 0" if positive else "of at least 0"
    upper_limit = f" and below {below:g}" if below < float("inf") else ""
    raise UserError(f"{setting} must be a number {lower_limit}{upper_limit}, not {value!r}.")


def check_switch(setting: str, value: object) -> None:
    """Refuses anything but True and False, since the string 'False' would count as true."""
    if not isinstance(value, bool):
        raise UserError(f"{setting} must be True or False, not {value!r}.")


def _display_name(value: object) -> str:
    """A function's name, or that of an object's class."""
    return getattr(value, "__name__", type(value).__name__)


def _is_builtin_value(value: object) -> bool:
    """Whether its type is built into Python, as those of numbers, strings and functions are."""
    return type(value).__module__ == "builtins"


def check_part(setting: str, value: object, kind: type | str = "__call__") -> None:
    """Checks a setting that takes an object, such as a layer or an optimizer.

    `kind` is the class that the object must have, or the name of an attribute that it must have.
    """
    if inspect.isclass(value):
        raise UserError(f"{setting} needs parentheses after {value.__name__}, to make an object.")
    if isinstance(kind, str):
        is_accepted = hasattr(value, kind)
        wanted = "an object"
    else:
        is_accepted = isinstance(value, kind)
        wanted = f"an object of the kind {kind.__name__}"
    if is_accepted:
        return
    if _is_builtin_value(value) and not inspect.isfunction(value):
        raise UserError(f"{setting} takes {wanted}, written @Name() in gin, not {value!r}.")
    # Our own parts are dataclasses. Anything else is the user's code, which can gain the attribute.
    if isinstance(kind, str) and not dataclasses.is_dataclass(value):
        raise UserError(
            f"{setting} takes an object with `{kind}`, which {_display_name(value)} lacks."
        )
    raise UserError(f"{setting} takes {wanted}, and cannot use {type(value).__name__}.")


def check_callable(setting: str, value: Any, *arguments: str) -> None:
    """Refuses anything that cannot be called with as many values as `arguments` names."""
    check_part(setting, value)
    try:
        inspect.signature(value).bind(*arguments)
    except TypeError:
        name = _display_name(value)
        raise UserError(f"{setting} must take ({', '.join(arguments)}), unlike {name}.") from None


def check_method(setting: str, value: Any, method: str, *arguments: str) -> None:
    """Refuses anything but an object whose `method` can be called with these `arguments`."""
    is_object = not _is_builtin_value(value) and not inspect.isclass(value)
    if is_object and not hasattr(value, method):
        raise UserError(
            f"{setting} takes an object with the method {method}({', '.join(arguments)}), and "
            f"cannot use {type(value).__name__}, which lacks it."
        )
    check_part(setting, value, method)
    check_callable(f"The method `{method}` of {setting}", getattr(value, method), *arguments)


def as_list(setting: str, value: object) -> list[str]:
    """The strings of a setting that takes one string, a list of them, or None."""
    items = [value] if isinstance(value, str) else value or []
    if not isinstance(items, list | tuple) or not all(isinstance(x, str) and x for x in items):
        raise UserError(f"{setting} must be a string or a list of strings, not {value!r}.")
    return list(items)


def check_choice(setting: str, value: object, choices: Iterable[str]) -> None:
    """Refuses anything but one of `choices`."""
    names = list(choices)
    if value not in names:
        raise UserError(f"{setting} must be one of {', '.join(map(repr, names))}, not {value!r}.")
