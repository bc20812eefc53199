"""Reading another program's settings so that none is dropped unnoticed, and writing ours."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError

# Of a file of settings. The largest are tokenizers, and the indices of models with many experts.
MAX_CHARACTERS = 2**28
_REQUIRED: Any = object()
_FINE_TUNING = "parts/fine_tuning.gin"


class Gin(str):
    """A binding's value that is written as it stands, such as `@Rotary()`, and not quoted."""


@dataclass
class Recipe:
    """A model as a shipped gin file, and the bindings that go over it.

    Attributes:
        later_files: More shipped gin files, which come after the defaults for fine-tuning.
    """

    gin_file: str
    bindings: dict[str, Any] = field(default_factory=dict)
    later_files: tuple[str, ...] = ()

    @property
    def as_start(self) -> tuple[list[str], list[str]]:
        """The gin files, with the defaults for fine-tuning, and the bindings that go over them."""
        return [self.gin_file, _FINE_TUNING, *self.later_files], self.lines

    @property
    def lines(self) -> list[str]:
        """The bindings as lines of a gin file."""
        return [
            f"{name} = {value if isinstance(value, Gin) else repr(value)}"
            for name, value in self.bindings.items()
        ]


def read_json_object(path: str) -> dict[str, Any]:
    """The values in another program's JSON file."""
    try:
        values = json.loads(text_files.read_text(path, MAX_CHARACTERS))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {error}.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return values


class ForeignSettings:
    """The values in another program's config file, at `path`.

    It remembers which have been read, so that `unread` can list the rest. It also collects the
    values that mtf_lib cannot honour, so that `check` reports them all in one message.
    """

    def __init__(
        self, path: str, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> None:
        """Holds the `values` of another program's config file at `path`, and their `defaults`."""
        self.path = path
        self.values = values
        self._defaults = defaults or {}
        self._read: set[str] = set()
        self._refusals: list[str] = []

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        """A setting's value in the file, or if the file lacks it, in the program's defaults.

        Where that gives nothing or None, the result is `default`. With no `default`, a setting that
        has no entry in the program's defaults is an error.
        """
        self._read.add(name)
        value = self.values.get(name, self._defaults.get(name))
        if value is not None:
            return value
        if default is not _REQUIRED:
            return default
        if name not in self._defaults:
            raise UserError(f"{self.path} lacks '{name}'.")
        return self._defaults[name]

    def count(self, name: str, default: Any = _REQUIRED) -> int:
        """Like `get`, for a setting that must be a whole number above 0."""
        value = self.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise UserError(f"{self.path}: '{name}' must be a whole number above 0, not {value!r}.")
        return value

    def number(self, name: str, default: Any = _REQUIRED) -> Any:
        """Like `get`, for a setting that must be a number above 0, or else a `default` of None."""
        value = self.get(name, default)
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and value > 0
        if not (is_number or value is default):
            raise UserError(f"{self.path}: '{name}' must be a number above 0, not {value!r}.")
        return value

    def refuse(self, name: str) -> None:
        """Notes that a setting's value cannot be honoured. `check` raises the error later."""
        self._refusals.append(f"{name} = {self.values.get(name)!r}")

    def expect(self, name: str, value: Any) -> None:
        """Refuses a setting unless it is absent or equals `value`."""
        if self.get(name, value) != value:
            self.refuse(name)

    def choice(self, name: str, choices: Mapping[Any, Any], default: Any = _REQUIRED) -> Any:
        """Translates a setting by `choices`, which maps their values to ours.

        Any other value is refused. The first choice then stands in for it, so that reading can go
        on and find further refusals.
        """
        value = self.get(name, default)
        for theirs, ours in choices.items():
            if value == theirs:
                return ours
        self.refuse(name)
        return next(iter(choices.values()))

    def ignore(self, names: Iterable[str]) -> None:
        """Marks settings as read, so that the import does not report them as passed over."""
        self._read.update(names)

    @property
    def unread(self) -> list[str]:
        """The names of the settings that have a value and that nothing has asked for.

        An import reports them, since they are not carried over.
        """
        return [
            name
            for name, value in self.values.items()
            if name not in self._read and value is not None
        ]

    def check(self) -> None:
        """Raises one `UserError` that lists every setting refused so far, if there is any."""
        if self._refusals:
            listed = "; ".join(dict.fromkeys(self._refusals))
            raise UserError(f"{self.path} has settings that mtf_lib cannot honour: {listed}.")
