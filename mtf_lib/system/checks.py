"""Checks of a setting's value, with messages that name the setting."""

import inspect
from collections.abc import Iterable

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


def check_part(setting: str, value: object, method: str = "__call__") -> None:
    """Checks a setting that takes an object, such as a layer or an optimizer."""
    if inspect.isclass(value):
        raise UserError(f"{setting} needs parentheses after {value.__name__}, to make an object.")
    if not hasattr(value, method):
        raise UserError(f"{setting} takes an object, written @Name() in gin, not {value!r}.")


def as_list(setting: str, value: object) -> list[str]:
    items = [value] if isinstance(value, str) else value or []
    if not isinstance(items, list | tuple) or not all(isinstance(x, str) and x for x in items):
        raise UserError(f"{setting} must be a string or a list of strings, not {value!r}.")
    return list(items)


def check_choice(setting: str, value: object, choices: Iterable[str]) -> None:
    names = list(choices)
    if value not in names:
        raise UserError(f"{setting} must be one of {', '.join(map(repr, names))}, not {value!r}.")
