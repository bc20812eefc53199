"""Writing Python objects as the gin bindings that would make them again.

This is how a `Trainer` saves its model, so that the command line and `Predictor` can open its run.
"""

import inspect
import math
import os
import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtf_lib import parts
from mtf_lib.config.constructors import constructor_arguments, has_gin_bindings, init_fields
from mtf_lib.config.own_parts import find_in, is_users_code, may_construct, script_name

# The first line of such bindings.
FROM_PYTHON = "# Written by mtf_lib.Trainer."
_OWN_PART = "OwnPart"
# These are made by the command line itself, and so are never referred to.
_JOB_SETTINGS = ("Data", "Training")


class CannotDescribe(Exception):
    """A value that gin has no words for. The message says which, and what would help."""


@dataclass
class _Object:
    """A call of one of gin's configurables. Its `settings` hold plain values and other objects."""

    configurable: str
    settings: dict[str, Any]


def _reference_to(definition: Any) -> dict[str, Any]:
    """The gin arguments by which a saved run can import a user's class or function again.

    They are for the configurable `OwnPart`. One that cannot be imported raises `CannotDescribe`.
    """
    name = definition.__qualname__
    home = sys.modules.get(definition.__module__)
    if home is None or find_in(home, name) is not definition:
        raise CannotDescribe(f"{name} is not defined at the top level of a module")
    if not is_users_code(home):
        raise CannotDescribe(f"{name} is from {home.__name__}, which does not import mtf_lib")
    is_script = definition.__module__ == "__main__"
    module = script_name() if is_script else definition.__module__
    return {"name": f"{module}:{name}", "is_script": is_script}


def _is_shipped(cls: type) -> bool:
    """Whether a class is one of ours that gin knows by its name."""
    is_named = cls.__name__ in parts.__all__ or cls.__name__ in _JOB_SETTINGS
    return is_named and cls.__module__.startswith("mtf_lib.")


class Description:
    """Collects objects, and then writes their bindings.

    A setting in which all objects of a class agree is bound with no scope, so that a `--gin_param`
    can change it. Where they differ, each object gets a scope, named for the place where it stands.
    """

    def __init__(self) -> None:
        """Starts with no objects, which are kept by gin scope, and no settings of `Run`."""
        self._scopes: dict[str, _Object] = {}
        self._of_the_run: dict[str, Any] = {}

    def _register(self, described: _Object, place: str) -> _Object:
        """Records a described object under a new gin scope, unless an equal one has one already.

        The scope is named after `place`, the setting that holds the object. Returns `described`.
        """
        if described not in self._scopes.values():
            stem = re.sub(r"\W", "_", place, flags=re.ASCII)
            names = (stem if n == 1 else f"{stem}_{n}" for n in range(1, len(self._scopes) + 2))
            self._scopes[next(x for x in names if x not in self._scopes)] = described
        return described

    def _describe(self, value: Any, place: str) -> Any:
        """Converts a setting's value into a form that can be written as gin bindings.

        Plain values stay, and each object becomes an `_Object`, a record of the call that makes it.
        `place` is the setting's name, for gin scopes and error messages.
        """
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, float) and not math.isfinite(value):
            raise CannotDescribe(f"gin cannot write {value}, which '{place}' has")
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) in (list, tuple):
            is_named = len(value) > 1 and isinstance(value[0], str) and value[0].isidentifier()
            return type(value)(self._describe(x, value[0] if is_named else place) for x in value)
        if type(value) is dict and all(type(key) in (int, str) for key in value):
            return {k: self._describe(x, place) for k, x in value.items()}
        if inspect.isfunction(value) or inspect.isclass(value):
            if has_gin_bindings(value):
                raise CannotDescribe(f"{value.__name__} takes arguments from this program's gin")
            return self._register(_Object(_OWN_PART, _reference_to(value)), place)
        return self._register(self._describe_object(value), place)

    def _describe_object(self, part: Any) -> _Object:
        """The gin configurable and the arguments that would make the object `part` again.

        A class of this library goes by its name, and a user's through the configurable `OwnPart`.
        """
        cls = type(part)
        if _is_shipped(cls):
            fields = init_fields(part)
            return _Object(cls.__name__, {k: self._describe(x, k) for k, x in fields.items()})
        if cls.__module__ == "builtins":
            raise CannotDescribe(f"gin cannot write the {cls.__name__} {str(part)[:60]}")
        reference = _reference_to(cls)
        arguments = constructor_arguments(part) if may_construct(cls) else None
        if arguments is None:
            raise CannotDescribe(
                f"the arguments of a {cls.__name__} cannot be told from it. A dataclass of plain "
                "values can be saved"
            )
        described = {name: self._describe(x, name) for name, x in arguments.items()}
        return _Object(_OWN_PART, {**reference, "arguments": described})

    def add(self, settings: Any) -> None:
        """Records a settings object, such as the optimizer's `Update`, to be written as bindings.

        It is for those that no binding refers to, since the command line makes them by itself.
        """
        self._describe(settings, "run")

    def add_run(self, model: Any, **settings: Any) -> None:
        """Records the bindings of `Run`, the top configurable: its model, and such as its seed."""
        self._model = self._register(self._describe_object(model), "model")
        self._of_the_run = {name: self._describe(x, name) for name, x in settings.items()}

    def _has_shared_value(self, described: _Object, setting: str) -> bool:
        """Whether every object of this one's class has the same value for a setting.

        If so, one binding without a gin scope serves them all.
        """
        if described.configurable == _OWN_PART:
            return False
        others = (x for x in self._scopes.values() if x.configurable == described.configurable)
        return all(x.settings.get(setting) == described.settings[setting] for x in others)

    def _selector(self, described: _Object) -> str:
        """An object's name in gin, with its scope if it has any binding of its own."""
        if all(self._has_shared_value(described, setting) for setting in described.settings):
            return described.configurable
        scope = next(name for name, x in self._scopes.items() if x == described)
        return f"{scope}/{described.configurable}"

    def _in_gin(self, value: Any) -> str:
        """A described value as gin writes it."""
        if isinstance(value, _Object):
            return f"@{self._selector(value)}()"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{k!r}: {self._in_gin(x)}" for k, x in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(map(self._in_gin, value)) + "]"
        if isinstance(value, tuple):
            comma = "," if len(value) == 1 else ""
            return "(" + ", ".join(map(self._in_gin, value)) + comma + ")"
        return repr(value)

    def text(self) -> str:
        """The gin text that would make the recorded model and settings again."""
        bindings = {"Run.model": f"@{self._selector(self._model)}"}
        bindings |= {f"Run.{name}": self._in_gin(x) for name, x in self._of_the_run.items()}
        for scope, described in self._scopes.items():
            for setting, value in described.settings.items():
                name = f"{described.configurable}.{setting}"
                is_shared = self._has_shared_value(described, setting)
                bindings[name if is_shared else f"{scope}/{name}"] = self._in_gin(value)
        lines = [FROM_PYTHON, *(f"{name} = {value}" for name, value in bindings.items())]
        return "\n".join(lines) + "\n"
