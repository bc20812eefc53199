"""Reading the `operative_config.gin` that Mesh TensorFlow writes beside its checkpoints."""

from tokenize import TokenError
from typing import Any

from mtf_lib.compat.gin import BindingStatement, ConfigParser, IncludeStatement, ParserDelegate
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


def _expand_macros(value: Any, macros: dict[str, Any]) -> Any:
    """Replaces each macro in a value by what it stands for, and each list by a tuple."""
    if isinstance(value, _Macro):
        return _expand_macros(macros[value], macros) if value in macros else f"%{value}"
    if isinstance(value, list | tuple):
        return tuple(_expand_macros(item, macros) for item in value)
    return value


def read_bindings(path: str) -> dict[str, Any]:
    """The bindings of a gin file, keyed by `scope/Name.parameter` with no module.

    Macros are replaced by their values, and lists become tuples.
    """
    macros = {}
    bindings = {}
    try:
        for statement in ConfigParser(text_files.read_text(path), _ReferencesAsText()):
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
        return {name: _expand_macros(value, macros) for name, value in bindings.items()}
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: gin cannot read this.") from error
    except (TokenError, RecursionError) as error:
        raise UserError(
            f"{path} is cut short, or its macros refer to each other in a circle."
        ) from error
