"""Importing a library that only an extra installs."""

import importlib
from typing import Any

from mtf_lib.system.errors import UserError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """The `module`. If it is missing, the error says that `purpose` needs the `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{purpose} needs the library `{error.name}`. In a clone of mtf_lib, run: "
            f"pip install '.[{extra}]'"
        ) from None
