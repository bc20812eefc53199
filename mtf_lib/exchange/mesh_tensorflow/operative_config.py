"""Reading the `operative_config.gin` that Mesh TensorFlow writes beside its checkpoints."""

import itertools
from tokenize import TokenError
from typing import Any

from mtf_lib.compat.gin import BindingStatement, ConfigParser, IncludeStatement, ParserDelegate
from mtf_lib.config.parsing import MAX_CHARACTERS, MAX_REFERENCES
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError


class _Macro(str):
    """The name of a macro, where a value refers to one."""


class _ReferencesAsText(ParserDelegate):
    """Imports and calls nothing: a reference is read as '@' and its last name."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> str:
        """Reads gin's `@scope/module.name` as the text '@scope/name', importing nothing."""
        scope, _, name = scoped_configurable_name.rpartition("/")
        last_name = name.split(".")[-1]
        return f"@{scope}/{last_name}" if scope else f"@{last_name}"

    def macro(self, macro_name: str) -> _Macro:
        """Reads gin's `%name` as a placeholder, to be looked up later."""
        return _Macro(macro_name)


def _expand_macros(bindings: dict[str, Any], macros: dict[str, Any], path: str) -> dict[str, Any]:
    """Replaces each macro in the values by what it stands for, and each list by a tuple."""
    uses = itertools.count(1)

    def expanded(value: Any) -> Any:
        if isinstance(value, _Macro):
            if next(uses) > MAX_REFERENCES:
                raise UserError(f"{path} leads to over the limit of {MAX_REFERENCES:,} macros.")
            return expanded(macros[value]) if value in macros else f"%{value}"
        return tuple(map(expanded, value)) if isinstance(value, list | tuple) else value

    return {name: expanded(value) for name, value in bindings.items()}


def read_bindings(path: str) -> dict[str, Any]:
    """The bindings of a gin file, keyed by `scope/Name.parameter` with no module.

    Macros are replaced by their values, and lists become tuples.
    """
    macros = {}
    bindings = {}
    text = text_files.read_text(path, MAX_CHARACTERS)
    try:
        for statement in ConfigParser(text, _ReferencesAsText()):
            if isinstance(statement, IncludeStatement):
                raise UserError(
                    f"{path} includes {statement.filename}, so it is no operative config."
                )
            if isinstance(statement, BindingStatement):
                scope = f"{statement.scope}/" if statement.scope else ""
                if statement.arg_name:
                    name = f"{scope}{statement.selector.split('.')[-1]}.{statement.arg_name}"
                    bindings[name] = statement.value
                else:
                    macros[scope + statement.selector] = statement.value
        return _expand_macros(bindings, macros, path)
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: gin cannot read this.") from error
    except (TokenError, RecursionError) as error:
        raise UserError(
            f"{path} is cut short, or its macros refer to each other in a circle."
        ) from error
