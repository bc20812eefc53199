"""Dataclasses of settings, whose annotations say which values each field may take.

    @dataclass(frozen=True)
    class FeedForward(Settings):
        d_ff: Count
        dropout_rate: Rate = 0.0
        activation: Annotated[str, OneOf("relu", "gelu")] = "relu"

A `bool` must be True or False, and `| None` also allows None. A rule that involves several fields
goes in `__post_init__`, after the call to `super()`.
"""

import dataclasses
import types
import typing
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.system import checks
from mtf_lib.system.errors import UserError


class Constraint(ABC):
    """A rule for a field's value, written in its annotation."""

    @property
    def can_be_off(self) -> bool:
        """Whether False, 0 or an empty value turns an optional setting off, as None does."""
        return False

    @abstractmethod
    def check(self, setting: str, value: Any) -> None:
        """Raises a `UserError` that names `setting`, unless `value` keeps the rule."""


@dataclass(frozen=True)
class Whole(Constraint):
    """A whole number from `least` to `most`."""

    least: int = 1
    most: int = 2**31 - 1

    def check(self, setting: str, value: Any) -> None:
        """Refuses a value of `setting` that is no whole number from `least` to `most`."""
        checks.check_count(setting, value, self.least, self.most)


@dataclass(frozen=True)
class Number(Constraint):
    """A number under `below` that is at least 0, or if `positive` above 0."""

    below: float = float("inf")
    positive: bool = False

    @property
    def can_be_off(self) -> bool:
        """Whether False or 0 turns an optional setting off like None. Not if `positive`."""
        return not self.positive

    def check(self, setting: str, value: Any) -> None:
        """Refuses a value of `setting` that is no number from 0, or above it, to under `below`."""
        checks.check_number(setting, value, self.below, self.positive)


class UpToOne(Constraint):
    """A number from 0 to 1."""

    def check(self, setting: str, value: Any) -> None:
        """Refuses a value of `setting` that is no number, or lies outside that range."""
        checks.check_number(setting, value)
        if value > 1:
            raise UserError(f"{setting} is at most 1, not {value}.")


class OneOf(Constraint):
    """One of some strings."""

    def __init__(self, *choices: str) -> None:
        """A rule that a setting must be one of `choices`."""
        self._choices = choices

    @property
    def can_be_off(self) -> bool:
        """False or an empty value may stand for None, where the field is optional."""
        return True

    def check(self, setting: str, value: Any) -> None:
        """Refuses a value of `setting` that is not one of the choices."""
        checks.check_choice(setting, value, self._choices)


@dataclass(frozen=True)
class InstanceOf(Constraint):
    """An object of the class `kind`. If that is a string, any object with that attribute."""

    kind: type | str

    @property
    def can_be_off(self) -> bool:
        """False or an empty value may stand for None, where the field is optional."""
        return True

    def check(self, setting: str, value: Any) -> None:
        """Refuses a value of `setting` that is not of the class `kind`, or lacks that attribute."""
        checks.check_part(setting, value, self.kind)


class Takes(Constraint):
    """Anything that can be called with these arguments."""

    def __init__(self, *arguments: str) -> None:
        """A rule that a setting must be callable with arguments such as these names describe."""
        self._arguments = arguments

    def check(self, setting: str, value: Any) -> None:
        """Refuses a value of `setting` that cannot be called with these arguments."""
        checks.check_callable(setting, value, *self._arguments)


@dataclass(frozen=True)
class KnownAs:
    """The name that messages give a field, where users set it by a flag or a gin macro."""

    name: str


Count = Annotated[int, Whole()]
CountOrZero = Annotated[int, Whole(least=0)]
NonNegative = Annotated[float, Number()]
Positive = Annotated[float, Number(positive=True)]
# From 0 up to, but not including, 1.
Rate = Annotated[float, Number(below=1)]
Share = Annotated[float, UpToOne()]


def _check_field(setting: str, annotation: Any, value: Any) -> None:
    """Checks a value against whatever constraints its field's annotation holds."""
    is_optional = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    if is_optional:
        alternatives = [x for x in typing.get_args(annotation) if x is not type(None)]
        if len(alternatives) > 1 or value is None:
            return
        (annotation,) = alternatives
    if typing.get_origin(annotation) is Sequence:
        (each,) = typing.get_args(annotation)
        if hasattr(each, "__metadata__"):
            if not isinstance(value, list | tuple):
                raise UserError(f"{setting} takes a list, not {value!r}.")
            for entry in value:
                _check_field(f"Each of {setting}", each, entry)
    if annotation in (bool, "bool"):
        checks.check_switch(setting, value)
    markers = getattr(annotation, "__metadata__", ())
    setting = next((x.name for x in markers if isinstance(x, KnownAs)), setting)
    for marker in markers:
        if not isinstance(marker, Constraint):
            continue
        is_off = is_optional and marker.can_be_off and value in (False, 0, "", (), [])
        if not is_off:
            marker.check(setting, value)


class Settings:
    """The base of a dataclass whose fields are checked against their annotations."""

    def __post_init__(self: Any) -> None:
        """Checks each field of the dataclass against the constraints in its annotation."""
        for field in dataclasses.fields(self):
            setting = f"{type(self).__name__}.{field.name}"
            _check_field(setting, field.type, getattr(self, field.name))
