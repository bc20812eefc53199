"""Reading gin files and bindings, and turning gin's complaints into messages."""

import dataclasses
import graphlib
import importlib
import io
import os
import re
import sys
import tokenize
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gin

from mtf_lib.compat.gin import BindingStatement, ConfigParser, ReferenceMaker
from mtf_lib.config.registry import CONFIGURABLES, STANDARD_MACROS
from mtf_lib.system import files, text_files
from mtf_lib.system.errors import UserError, suggest
from mtf_lib.system.progress import log

MAX_INCLUDE_DEPTH = 32
# These two count a file each time that it is included.
MAX_INCLUDES = 1000
MAX_CHARACTERS = 2**26
MAX_VALUE_DEPTH = 32
MAX_REFERENCES = 2**16

_PACKAGE = Path(__file__).parent.parent
# Inside the package in a wheel, and beside it in a checkout.
SHIPPED = _PACKAGE / "gin" if (_PACKAGE / "gin").is_dir() else _PACKAGE.parent / "gin"
# A binding in `gin.config_str()`, whose value may go on over indented lines.
_BINDING = re.compile(r"^(?P<name>[\w/.]+) = (?P<value>.*(?:\n .*)*)", re.MULTILINE)
_INCLUDE = re.compile(
    r"""^[ \t]*include[ \t]*(['"])(?P<file>[^\n]+?)\1[ \t]*(#.*)?$""", re.MULTILINE
)
# Strings and comments.
_NOT_CODE = re.compile(r"""'[^'\\\n]*(?:\\.[^'\\\n]*)*'|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|#.*""")
_SYNTAX_ERRORS = SyntaxError, tokenize.TokenError


def search_current_folder() -> None:
    """Lets modules be imported from the current folder, as `python -m` would."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_module(name: str) -> None:
    """Imports a user's module, so that its gin configurables are registered."""
    try:
        importlib.import_module(name)
    except (ImportError, ValueError, TypeError) as error:
        raise UserError(f"Cannot import the module '{name}': {error}.") from error


def _advice(message: str) -> str:
    """A sentence of advice to follow one of gin's error messages, or an empty string."""
    if message.startswith("No module named"):
        return " Run this from the module's folder, or add that to PYTHONPATH."
    unknown = re.search(r"[Cc]onfigurable matching (?:reference )?'@?([\w./]+)", message)
    if unknown:
        unscoped_name = unknown[1].split("/")[-1]
        return suggest(unscoped_name, CONFIGURABLES)
    misspelt = re.search(r"'(\w+)' doesn't have a parameter named '(\w+)'", message)
    if misspelt:
        class_name, parameter = misspelt.groups()
        cls = CONFIGURABLES.get(class_name)
        return suggest(parameter, [field.name for field in dataclasses.fields(cls)] if cls else [])
    return ""


@dataclasses.dataclass(frozen=True)
class _Fragment:
    """A stretch of gin text between includes.

    `where` is its file or flag, and `first_line` its line in that file, or None for a flag.
    """

    text: str
    where: str
    first_line: int | None

    def location(self, line: int | None) -> str:
        """Where a `line` of this text stands, for a message."""
        if not (self.first_line and line):
            return self.where
        return f"{self.where}, line {self.first_line + line - 1}"


def _check_tokens(fragment: _Fragment) -> None:
    """Refuses a value that is nested too deeply, and an include that is not on its own line.

    Gin would recurse into any depth, and follow an include that `_INCLUDE` has missed.
    """
    depth = 0
    previous = ""
    with suppress(*_SYNTAX_ERRORS):  # Gin reports those itself.
        for token in tokenize.generate_tokens(io.StringIO(fragment.text).readline):
            line, _ = token.start
            if token.type == tokenize.OP and token.string in "([{":
                depth += 1
            elif token.type == tokenize.OP and token.string in ")]}":
                depth -= 1
            if depth > MAX_VALUE_DEPTH:
                raise UserError(
                    f"{fragment.location(line)}: this value is nested too deeply. The limit "
                    f"is {MAX_VALUE_DEPTH}."
                )
            if previous == "include" and token.type == tokenize.STRING:
                location = fragment.location(line)
                raise UserError(f"{location}: write include 'FILE' on a line of its own.")
            previous = token.string


def _parse(fragment: _Fragment) -> None:
    """Applies a fragment's bindings. Gin's errors become messages with the file and line."""
    _check_tokens(fragment)
    try:
        gin.parse_config(fragment.text)
    except KeyError as error:
        raise UserError(
            f"{fragment.where}: {error.args[0].splitlines()[0]} Give your own configurable a name "
            "that no other has."
        ) from error
    except (*_SYNTAX_ERRORS, ValueError, ImportError, RecursionError, TypeError) as error:
        if isinstance(error, SyntaxError):
            line = error.lineno
            cause = f"gin cannot read this ({error.msg.splitlines()[0].rstrip('.')})"
            advice = " Write name = value, with quotes around a string."
        else:
            match = re.search(r"line (\d+)", str(error))
            line = int(match[1]) if match else None
            cause = str(error).splitlines()[0].rstrip(".")
            advice = _advice(str(error))
        raise UserError(f"{fragment.location(line)}: {cause}.{advice}") from error


def _find_file(name: str, included_by: str | None) -> str:
    """A gin file's path: beside the file that includes it, in the current folder, or shipped."""
    candidates = [files.absolute(name), str(SHIPPED / name), str(SHIPPED.parent / name)]
    if included_by and not os.path.isabs(name):
        candidates.insert(0, f"{os.path.dirname(included_by)}/{name}")
    for path in candidates:
        status = files.stat(path)
        if status and not status.is_directory:
            return path
    shipped = [path.relative_to(SHIPPED).as_posix() for path in SHIPPED.glob("*/*.gin")]
    origin = f", which {included_by} includes," if included_by else ""
    raise UserError(f"The gin file {name}{origin} does not exist.{suggest(name, shipped)}")


class _IncludeResolver:
    """Follows includes, all of them before any parsing, so that too many are refused at once.

    Gin's own reader would trip over a byte order mark, and has no limits.
    """

    def __init__(self) -> None:
        """Starts the counts of included files and of their characters, which both have limits."""
        self._count = 0
        self._characters = 0

    def split_file(self, name: str, including: tuple[str, ...] = ()) -> Iterator[_Fragment]:
        """The fragments of a file and of all that it includes, in order.

        `including` is the chain of files that has led here, outermost first.
        """
        path = _find_file(name, including[-1] if including else None)
        chain = (*including, path)
        if path in including or len(including) > MAX_INCLUDE_DEPTH:
            raise UserError(
                f"Gin files include each other in a circle, or over {MAX_INCLUDE_DEPTH} deep: "
                f"{' -> '.join(chain)}."
            )
        text = text_files.read_text(path, MAX_CHARACTERS)
        if including:
            self._count += 1
        self._characters += len(text)
        if self._count > MAX_INCLUDES or self._characters > MAX_CHARACTERS:
            raise UserError(
                f"{chain[0]} includes more than the limit of {MAX_INCLUDES:,} files or "
                f"{MAX_CHARACTERS:,} characters, where a file counts each time."
            )
        yield from self.split_text(_Fragment(text, path, 1), chain)

    def split_text(self, whole: _Fragment, including: tuple[str, ...] = ()) -> Iterator[_Fragment]:
        """Cuts a text at its includes, and puts the fragments of those files in their place.

        `including` is the chain of gin files that has led here, outermost first.
        """
        start = 0
        line = whole.first_line
        for match in _INCLUDE.finditer(whole.text):
            before = whole.text[start : match.start()]
            yield _Fragment(before, whole.where, line)
            yield from self.split_file(match["file"], including)
            start = match.end()
            if line is not None:
                line += before.count("\n")
        yield _Fragment(whole.text[start:], whole.where, line)


def parse_binding(binding: str) -> None:
    """Applies one `--gin_param`."""
    shown = binding if len(binding) <= 200 else f"{binding[:200]}..."
    whole = _Fragment(binding.strip(), f"--gin_param {shown!r}", first_line=None)
    for fragment in list(_IncludeResolver().split_text(whole)):
        _parse(fragment)


def parse_text(text: str, path: str) -> None:
    """Applies the bindings in `text`, which has been read from the file at `path`."""
    for fragment in list(_IncludeResolver().split_text(_Fragment(text, path, 1), (path,))):
        _parse(fragment)


def files_of(name: str) -> set[str]:
    """A gin file's path, and those of the files that it includes."""
    return {fragment.where for fragment in _IncludeResolver().split_file(name)}


def shipped_name(name: str) -> str:
    """A gin file's name among the shipped ones, such as 'models/t5.gin'. Empty for a user's own."""
    path = Path(_find_file(name, None)).resolve()
    shipped = SHIPPED.resolve()
    return path.relative_to(shipped).as_posix() if path.is_relative_to(shipped) else ""


def text_of(name: str) -> str:
    """A gin file's text, with that of each file that it includes in its place."""
    return "\n".join(fragment.text for fragment in _IncludeResolver().split_file(name))


def parse_file(name: str) -> None:
    """Applies a gin file, from the current folder or else from among the shipped files."""
    for fragment in list(_IncludeResolver().split_file(name)):
        _parse(fragment)


def bound_value(name: str) -> Any:
    """The value that gin has for a setting or a macro, or None."""
    try:
        return gin.query_parameter(name)
    except ValueError:
        return None


def bound_texts() -> dict[str, str]:
    """Each binding and macro, with its value as gin writes it."""
    bindings = _BINDING.findall(gin.config_str())
    return {name: " ".join(value.lstrip("\\").split()) for name, value in bindings}


def unbind(pattern: str) -> None:
    """Drops the bindings whose names match. Gin has no call for that."""
    text = _BINDING.sub(
        lambda binding: "" if re.fullmatch(pattern, binding["name"]) else binding.group(),
        gin.config_str(),
    )
    gin.clear_config()
    gin.parse_config(text)


def _check_scopes(bindings: Collection[str], code: str) -> None:
    """Refuses a binding whose scope no reference in the gin `code` opens.

    Such a binding would have no effect, and is likely misspelt. `bindings` are names.
    """
    # A reference's scope replaces the one around it. Bindings for its outer parts apply too.
    opened: set[str] = set()
    for path in re.findall(r"@([\w/]+)/", code):
        parts = path.split("/")
        opened.update("/".join(parts[: depth + 1]) for depth in range(len(parts)))
    for name in sorted(bindings):
        scope, _, _ = name.rpartition("/")
        if scope and scope not in opened:
            raise UserError(
                f"The gin binding '{name}' has no effect: no reference such as "
                f"@{scope}/... opens its scope.{suggest(scope, opened)}"
            )


def unused_macros(inherited: Collection[str] = ()) -> set[str]:
    """Refuses a gin macro or scope that looks misspelt, and returns the other unused macros.

    Those are standard ones, such as `d_model`, which may be set for any model, and names
    `inherited` from a saved run, which may have lost their use.
    """
    bound = set(bound_texts())
    code = _NOT_CODE.sub("", gin.config_str())
    defined = {name for name in bound if "." not in name}
    used = set(re.findall(r"%([\w/.]+)", code))
    never_used = defined - used - STANDARD_MACROS - set(inherited)
    if never_used:
        name = min(never_used)
        advice = suggest(name, used | STANDARD_MACROS)
        raise UserError(f"The gin macro '{name}' is set, but nothing uses it.{advice}")
    never_set = [name for name in used - defined if "." not in name]
    if never_set:
        name = min(never_set)
        raise UserError(f"The gin macro '%{name}' is used, but never set.{suggest(name, defined)}")
    _check_scopes(bound - defined - set(inherited), code)
    return defined - used


def check_references() -> None:
    """Refuses a value that leads to too many macros and references, or too long a chain of them.

    Gin works a reference out anew at each use, so a few lines could take for ever.
    """
    # For each macro and each configurable, the macros and configurables that its values use.
    uses: dict[str, list[str]] = {}
    for name, text in bound_texts().items():
        configurable, _, _ = name.rpartition(".")
        matches = re.findall(r"%([\w/.]+)|@([\w/.]+)\(", _NOT_CODE.sub("", text))
        names_used = [macro or reference for macro, reference in matches]
        uses.setdefault(configurable or name, []).extend(names_used)
    counts: dict[str, int] = {}
    depths: dict[str, int] = {}
    with suppress(graphlib.CycleError):  # A scope may break a circle. If not, `configuring` tells.
        for name in graphlib.TopologicalSorter(uses).static_order():
            counts[name] = sum(1 + counts[used] for used in uses.get(name, ()))
            depths[name] = max((1 + depths[used] for used in uses.get(name, ())), default=0)
            if counts[name] > MAX_REFERENCES or depths[name] > MAX_VALUE_DEPTH:
                raise UserError(
                    f"The gin value of '{name}' leads to more than the limit of "
                    f"{MAX_REFERENCES:,} macros and references, or {MAX_VALUE_DEPTH} in a chain."
                )


def warn_of_scoped(given: Collection[str]) -> None:
    """Warns of each gin binding named in `given` that a scoped binding of it overrides.

    For example, `encoder/Stack.loop` wins over the user's `Stack.loop`, whichever came later.
    """
    others = [name for name in bound_texts() if name not in given]
    for name in sorted(given):
        stronger = [other for other in others if other.endswith(f"/{name}")]
        if stronger:
            log.warning("The gin binding '%s' does not replace %s.", name, ", ".join(stronger))


def bind_defaults() -> None:
    """Binds the default of each parameter that has been used, so that it is saved with the run.

    They get no scope, so that any later binding replaces them.
    """
    for statement in ConfigParser(gin.operative_config_str(), ReferenceMaker()):
        if isinstance(statement, BindingStatement) and statement.arg_name:
            name = f"{statement.scope}/{statement.selector}".lstrip("/")
            if statement.arg_name not in gin.get_bindings(name, resolve_references=False):
                gin.bind_parameter(f"{statement.selector}.{statement.arg_name}", statement.value)


@contextmanager
def configuring() -> Iterator[None]:
    """Turns errors from calls to configurables into a `UserError`, without gin's added lines."""
    try:
        yield
    except RecursionError:
        raise UserError(
            "The gin bindings refer to each other in a circle, or too deeply."
        ) from None
    except (ValueError, TypeError, RuntimeError) as error:
        message = str(error).partition("\n")[0]
        if not message:  # Only its traceback can tell what a user's code has met.
            raise
        raise UserError(message) from error
