"""The private parts of gin: its parser, which alone gives bindings one by one, and its state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gin
from gin import config
from gin.config import ParserDelegate as ReferenceMaker
from gin.config_parser import BindingStatement, ConfigParser, IncludeStatement, ParserDelegate

__all__ = [
    "BindingStatement",
    "ConfigParser",
    "IncludeStatement",
    "ParserDelegate",
    "PrivateBindings",
    "ReferenceMaker",
]

MODULE = "mtf_lib"
_lock = threading.RLock()
# Our configurables that are out of gin's registry, since the program has its own of their names.
_set_aside: dict[str, Any] = {}


def _name_clashes() -> tuple[list[str], list[str]]:
    """Finds the configurables that we and the user's program have both given one name.

    Returns the selectors of ours, such as `mtf_lib.Block`, and those of the program's.
    """
    ours: dict[str, str] = {}
    theirs: dict[str, list[str]] = {}
    for selector, _ in config._REGISTRY.items():
        module, _, name = selector.rpartition(".")
        if module == MODULE:
            ours[name] = selector
        else:
            theirs.setdefault(name, []).append(selector)
    clashing = [name for name in ours if name in theirs]
    our_selectors = [ours[name] for name in clashing]
    their_selectors = [selector for name in clashing for selector in theirs[name]]
    return our_selectors, their_selectors


def _register(configurables: dict[str, Any]) -> None:
    """Puts configurables back into gin's registry, under their selectors."""
    for selector, configurable in configurables.items():
        config._REGISTRY[selector] = configurable


def _unregister(selectors: list[str]) -> dict[str, Any]:
    """Takes configurables out of gin's registry, and returns them by selector."""
    return {selector: config._REGISTRY.pop(selector) for selector in selectors}


class PrivateBindings:
    """Bindings of our own, inside a program that has its own. Gin keeps only one set at a time."""

    def __init__(self) -> None:
        """Starts from an empty value for each global in which gin keeps its state."""
        self._state: dict[str, Any] = {
            "_CONFIG": {},
            "_OPERATIVE_CONFIG": {},
            "_IMPORTS": set(),
            "_SINGLETONS": {},
            "_CONFIG_IS_LOCKED": False,
        }
        self._is_active = False

    def _swap(self) -> None:
        """Exchanges gin's global state with the state that this object holds."""
        previous = {name: getattr(config, name) for name in self._state}
        vars(config).update(self._state)
        self._state = previous
        self._is_active = not self._is_active

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within the block, gin uses this object's bindings and not those of the calling program.

        Where both have a configurable of one name, the program's is hidden inside the block, and
        mtf_lib's after it.
        """
        with _lock, gin.config_scope(None):
            if self._is_active:
                yield
                return
            _register(_set_aside)
            _set_aside.clear()
            ours, theirs = _name_clashes()
            hidden = _unregister(theirs)
            self._swap()
            try:
                yield
            finally:
                self._swap()
                _set_aside.update(_unregister(ours))
                _register(hidden)
