"""Reading gin files and bindings, and turning gin's complaints into messages."""

import dataclasses
import importlib
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import gin

from mtf_lib.compat.gin import BindingStatement, ConfigParser, ReferenceMaker
from mtf_lib.config.registry import CONFIGURABLES, STANDARD_MACROS
from mtf_lib.system import files, text_files
from mtf_lib.system.errors import UserError, suggest
from mtf_lib.system.progress import log

MAX_INCLUDE_DEPTH = 32

_PACKAGE = Path(__file__).parent.parent
# Inside the package in a wheel, and beside it in a checkout.
SHIPPED = _PACKAGE / "gin" if (_PACKAGE / "gin").is_dir() else _PACKAGE.parent / "gin"
_BINDING = re.compile(r"^([\w/.]+) = (.*(?:\n .*)*)", re.MULTILINE)
_INCLUDE = re.compile(r"""include\s+(['"])(.+?)\1\s*(#.*)?""")


def search_current_folder() -> None:
    """For modules, as `python -m` would."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_module(name: str) -> None:
    try:
        importlib.import_module(name)
    except (ImportError, ValueError, TypeError) as error:
        raise UserError(f"Cannot import the module '{name}': {error}.") from error


def _advice(message: str) -> str:
    if message.startswith("No module named"):
        return " Run this from the module's folder, or add that to PYTHONPATH."
    if match := re.search(r"[Cc]onfigurable matching (?:reference )?'@?([\w./]+)", message):
        return suggest(match[1].split("/")[-1], CONFIGURABLES)
    if match := re.search(r"'(\w+)' doesn't have a parameter named '(\w+)'", message):
        cls = CONFIGURABLES.get(match[1])
        return suggest(match[2], [field.name for field in dataclasses.fields(cls)] if cls else [])
    return ""


def _parse(text: str, where: str, numbered: bool = True) -> None:
    try:
        gin.parse_config(text)
    except (SyntaxError, TokenError, ValueError, ImportError, RecursionError, TypeError) as error:
        if isinstance(error, SyntaxError):
            line = error.lineno
            cause = f"gin cannot read this ({error.msg.splitlines()[0].rstrip('.')})"
            advice = " Write name = value, with quotes around a string."
        else:
            match = re.search(r"line (\d+)", str(error))
            line = int(match[1]) if match else None
            cause, advice = str(error).splitlines()[0].rstrip("."), _advice(str(error))
        place = f"{where}, line {line}" if numbered and line else where
        raise UserError(f"{place}: {cause}.{advice}") from error


def parse_binding(binding: str) -> None:
    _parse(binding.strip(), f"--gin_param {binding!r}", numbered=False)


def _find(name: str, beside: str | None) -> str:
    places = [f"{os.path.dirname(beside)}/{name}"] if beside and not os.path.isabs(name) else []
    places += [files.absolute(name), str(SHIPPED / name), str(SHIPPED.parent / name)]
    for path in places:
        if files.gfile.exists(path) and not files.gfile.isdir(path):
            return path
    shipped = [path.relative_to(SHIPPED).as_posix() for path in SHIPPED.glob("*/*.gin")]
    origin = f", which {beside} includes," if beside else ""
    raise UserError(f"The gin file {name}{origin} does not exist.{suggest(name, shipped)}")


def parse_file(name: str, including: tuple[str, ...] = ()) -> None:
    """Looks beside the including file, then in the current folder, then among the shipped files.

    Gin's own reader would trip over a byte order mark, so includes are followed here.
    """
    path = _find(name, including[-1] if including else None)
    if path in including or len(including) >= MAX_INCLUDE_DEPTH:
        raise UserError(
            f"Gin files include each other in a circle, or over {MAX_INCLUDE_DEPTH} deep: "
            f"{' -> '.join([*including, path])}."
        )
    lines: list[str] = []
    for number, line in text_files.read_lines(path):
        if match := _INCLUDE.fullmatch(line.strip()):
            _parse("\n".join(lines), path)
            parse_file(match[2], (*including, path))
            lines = [""] * number  # Keeps the line numbers of what follows.
        else:
            lines.append(line)
    _parse("\n".join(lines), path)


def bound_texts() -> dict[str, str]:
    """Each binding and macro, with its value as gin writes it."""
    found = _BINDING.findall(gin.config_str())
    return {name: " ".join(value.lstrip("\\").split()) for name, value in found}


def unbind(pattern: str) -> None:
    """Drops the bindings whose names match. Gin has no call for that."""
    text = _BINDING.sub(lambda x: "" if re.fullmatch(pattern, x[1]) else x[0], gin.config_str())
    gin.clear_config()
    gin.parse_config(text)


def unused_macros(inherited: Collection[str] = ()) -> set[str]:
    """Refuses a macro or scope that looks misspelt. Returns the standard macros that are unused.

    What is `inherited` from a saved run may have lost its use, and is no mistake.
    """
    text, bound = gin.config_str(), set(bound_texts())
    code = re.sub(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|#.*""", "", text)
    defined, used = (
        {name for name in bound if "." not in name},
        set(re.findall(r"%([\w/.]+)", code)),
    )
    for name in sorted(defined - used - STANDARD_MACROS - set(inherited)):
        advice = suggest(name, used | STANDARD_MACROS)
        raise UserError(f"The gin macro '{name}' is set, but nothing uses it.{advice}")
    for name in sorted(name for name in used - defined if "." not in name):
        raise UserError(f"The gin macro '%{name}' is used, but never set.{suggest(name, defined)}")
    # A reference's scope replaces the one around it. Bindings for its outer parts apply too.
    paths = (path.split("/") for path in re.findall(r"@([\w/]+)/", code))
    scopes = {"/".join(parts[: n + 1]) for parts in paths for n in range(len(parts))}
    for name in sorted(bound - defined - set(inherited)):
        if (scope := name.rpartition("/")[0]) and scope not in scopes:
            raise UserError(
                f"The gin binding '{name}' has no effect: no reference such as "
                f"@{scope}/... opens its scope.{suggest(scope, scopes)}"
            )
    return defined - used


def warn_of_scoped(given: Collection[str]) -> None:
    """A binding with a scope beats one without, even one that comes later."""
    others = [name for name in bound_texts() if name not in given]
    for name in sorted(given):
        if stronger := [other for other in others if other.endswith(f"/{name}")]:
            log.warning("The gin binding '%s' does not replace %s.", name, ", ".join(stronger))


def bind_defaults() -> None:
    """Those that have been used. They get no scope, so that any later binding replaces them."""
    for found in ConfigParser(gin.operative_config_str(), ReferenceMaker()):
        if isinstance(found, BindingStatement) and found.arg_name:
            name = f"{found.scope}/{found.selector}".lstrip("/")
            if found.arg_name not in gin.get_bindings(name, resolve_references=False):
                gin.bind_parameter(f"{found.selector}.{found.arg_name}", found.value)


@contextmanager
def configuring() -> Iterator[None]:
    """Around calls to configurables. Gin adds lines of its own to what they raise."""
    try:
        yield
    except RecursionError:
        raise UserError("The gin bindings refer to each other in a circle.") from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(str(error).splitlines()[0]) from error
