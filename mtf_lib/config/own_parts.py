"""Finding a user's own class or function again, by the name that a saved run has for it."""

import ast
import dataclasses
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from mtf_lib.interfaces.remembering import RemembersArguments
from mtf_lib.system.errors import UserError

_LIBRARIES = ("mtf_lib", "mesh_tensorflow")
# These hold `Dimension`, and functions such as `relu`, which only add to a graph.
_UPSTREAM_OPERATIONS = ("mesh_tensorflow.ops", "mesh_tensorflow.layers")
_ADVICE = "Or name the model again, with --module_import and Run.model."


def script_name() -> str:
    """The name by which the running program could be imported. A notebook has none: '__main__'."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    if spec:
        return spec.name
    path = Path(getattr(main, "__file__", ""))
    return path.stem if path.suffix == ".py" else "__main__"


def is_users_code(module: ModuleType) -> bool:
    """Whether a module was written for this library, as its importing us or upstream shows.

    A run's settings may come from a stranger, and must not reach whatever else is installed.
    """
    if module.__name__ in _UPSTREAM_OPERATIONS:
        return True
    if module.__name__.partition(".")[0] in _LIBRARIES:
        return False
    for value in vars(module).values():
        origin = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
        if str(origin).partition(".")[0] in _LIBRARIES:
            return True
    return False


def find_in(module: ModuleType, qualified_name: str) -> Any:
    """What a name such as 'Outer.Inner' leads to in a module, or None."""
    found: Any = module
    for attribute in qualified_name.split("."):
        found = getattr(found, attribute, None)
    return found


def may_construct(cls: type) -> bool:
    """Whether a class is a model, an objective, a layer, an optimizer or a plain record.

    Only those may be instantiated from a run's saved settings, which may come from a stranger.
    Layers are told by `__call__`, and optimizers by their method `change`.
    """
    has_method = any(name in dir(cls) for name in ("__call__", "change"))
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, tuple)
    return has_method or is_record or issubclass(cls, RemembersArguments)


def _has_main_guard(path: str) -> bool:
    """Whether a script tests `__name__` at its top level, so that importing it runs no training."""
    statements = ast.parse(Path(path).read_bytes()).body
    return any(isinstance(x, ast.If) and "__name__" in ast.unparse(x.test) for x in statements)


def _module(name: str, is_script: bool, wanted: str) -> ModuleType:
    """Imports the module `name`, in which a saved run's own class or function is defined.

    `wanted` names that definition in errors. `is_script` says that the module was the main program,
    and so is imported only if it has a `__main__` guard.
    """
    if name in ("__main__", script_name()):
        return sys.modules["__main__"]
    try:
        spec = importlib.util.find_spec(name) if is_script else None
        if spec and spec.origin and not _has_main_guard(spec.origin):
            raise UserError(
                f"This run's {wanted} is defined in {spec.origin}, and importing that would run "
                "the whole script again. Put its work under `if __name__ == '__main__':`. "
                + _ADVICE
            )
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(
            f"This run's {wanted} is defined in the module '{name}', which cannot be imported "
            f"({error}). Run this from its folder, or add that to PYTHONPATH. {_ADVICE}"
        ) from error


def own_part(
    name: str,
    arguments: Mapping[str, Any] | None = None,
    is_script: bool = False,
    vocab_size: int | None = None,
) -> Any:
    """A user's function, or with `arguments` an object of a user's class. In gin it is `OwnPart`.

    Args:
        name: Such as 'my_layers:Bottleneck'.
        is_script: The module was the main program when the run was saved.
        vocab_size: Not used. A model is given it, and `arguments` has it already.
    """
    module_name, _, qualified_name = name.partition(":")
    is_standard = module_name.partition(".")[0] in sys.stdlib_module_names
    module = None if is_standard else _module(module_name, is_script, qualified_name)
    if module is None or (module_name != "__main__" and not is_users_code(module)):
        raise UserError(f"OwnPart.name is for your own code, which imports mtf_lib, not '{name}'.")
    part = find_in(module, qualified_name)
    # A name that the module has only imported could lead anywhere.
    if getattr(part, "__module__", None) != module.__name__:
        where = "in a notebook or a shell" if module_name == "__main__" else f"in '{module_name}'"
        raise UserError(
            f"This run's {qualified_name} was defined {where}, and is not there now. Define it "
            f"in a module, and train from that. {_ADVICE}"
        )
    if arguments is None:
        return part
    if not (inspect.isclass(part) and may_construct(part)):
        raise UserError(f"OwnPart.name '{name}' is no model, objective, layer or optimizer.")
    return part(**arguments)
