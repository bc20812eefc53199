"""Working out the arguments that a user's object was made from, without running its code."""

import ast
import dataclasses
import inspect
import re
import textwrap
from typing import Any

import gin

from mtf_lib.interfaces.remembering import RemembersArguments


def init_fields(part: Any) -> dict[str, Any]:
    """The values of those fields of a dataclass that its constructor takes."""
    return {x.name: getattr(part, x.name) for x in dataclasses.fields(part) if x.init}


def has_gin_bindings(definition: Any) -> bool:
    """Whether the program has bound, in any scope, an argument of a function or class in gin.

    If so, gin may supply arguments that a run's saved settings would miss.
    """
    return bool(re.search(rf"(?m)^[\w/.]*\b{definition.__name__}\.\w+ =", gin.config_str()))


def _parameter_names(cls: type) -> list[str] | None:
    """The names that a constructor takes. None if it takes any number of arguments."""
    constructor = cls.__init__  # type: ignore[misc]
    if inspect.unwrap(constructor) is object.__init__:
        return []
    _, *parameters = inspect.signature(constructor).parameters.values()
    if any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD, x.POSITIONAL_ONLY) for x in parameters):
        return None
    return [x.name for x in parameters]


def _remembered_arguments(part: RemembersArguments) -> dict[str, Any] | None:
    """The arguments, by name, that an object recorded when it was constructed.

    None if they may not make it again: some have no name, gin supplies others, or an attribute has
    changed since.
    """
    args, kwargs = part.constructed_with
    names = _parameter_names(type(part)) or []
    if len(args) > len(names) or has_gin_bindings(type(part)):
        return None
    arguments = dict(zip(names, args, strict=False)) | kwargs
    for name, given in arguments.items():
        now = getattr(part, name, given)
        if type(now) is type(given) and isinstance(given, int | float | str) and now != given:
            return None  # It may have been changed since.
    return arguments


def _kept_unchanged(cls: type) -> set[str]:
    """The parameters that a constructor's source keeps as they are, with `self.name = name`.

    Their values can be read back from an instance, to make it again.
    """
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(cls.__init__)))  # type: ignore[misc]
    except (OSError, TypeError, SyntaxError):
        return set()
    kept = set()
    for statement in (x for x in ast.walk(tree) if isinstance(x, ast.Assign)):
        targets = getattr(statement.targets[0], "elts", statement.targets[:1])
        values = getattr(statement.value, "elts", [statement.value])
        for target, value in zip(targets, values, strict=False):
            if isinstance(value, ast.Name) and ast.unparse(target) == f"self.{value.id}":
                kept.add(value.id)
    names = (x for x in ast.walk(tree) if isinstance(x, ast.Name))
    return kept - {x.id for x in names if isinstance(x.ctx, ast.Store)}


def constructor_arguments(part: Any) -> dict[str, Any] | None:
    """Keyword arguments that would make an object again. None if they cannot be told."""
    if isinstance(part, tuple) and hasattr(part, "_asdict"):
        return dict(part._asdict())
    names = _parameter_names(type(part))
    if dataclasses.is_dataclass(part) and set(init_fields(part)) == set(names or ()):
        return init_fields(part)
    if isinstance(part, RemembersArguments):
        return _remembered_arguments(part)
    if names is not None and set(names) <= _kept_unchanged(type(part)):
        return {name: getattr(part, name) for name in names}
    return None
