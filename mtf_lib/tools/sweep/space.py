"""What a sweep varies."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_lib.system.errors import UserError
from mtf_lib.tools.sweep.cells import NAME, cell_entries

MAX_SETTINGS = 1024
_NUMBER = r"[+-]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d+)?"
_RANGE = re.compile(rf"(?P<log>log\s*:)?\s*(?P<low>{_NUMBER})\s*\.\.\s*(?P<high>{_NUMBER})")
# Up to the next `|` that stands in no quotes.
_CHOICE = re.compile(r"""(?:'[^']*'|"[^"]*"|[^|])+""")
_FORMS = "NAME=A|B|C, NAME=LOW..HIGH or NAME=log:LOW..HIGH"


def _distribution(optuna: Any, values: str, entry: str) -> Any:
    """Optuna's distribution for the `values` of one entry."""
    match = _RANGE.fullmatch(values)
    if not match:
        choices = list(dict.fromkeys(choice.strip() for choice in _CHOICE.findall(values)))
        if len(choices) < 2 or not all(choices):
            raise UserError(f"Cannot read --vary {entry!r}. Write {_FORMS}.")
        return optuna.distributions.CategoricalDistribution(choices)
    low, high, is_log = float(match["low"]), float(match["high"]), bool(match["log"])
    if not -math.inf < low < high < math.inf or (is_log and low <= 0):
        raise UserError(f"In --vary {entry!r}, the range must rise, and with log: start above 0.")
    if all(match[end].lstrip("+-").isdecimal() for end in ("low", "high")):
        return optuna.distributions.IntDistribution(int(low), int(high), log=is_log)
    return optuna.distributions.FloatDistribution(low, high, log=is_log)


def read_space(optuna: Any, entries: Sequence[str]) -> dict[str, Any]:
    """Optuna's distribution for each gin name, from the texts of `--vary`."""
    entries = [x for entry in entries for x in (cell_entries() if entry == NAME else [entry])]
    if len(entries) > MAX_SETTINGS:
        raise UserError(f"A sweep varies at most {MAX_SETTINGS:,} settings, not {len(entries):,}.")
    space = {}
    for entry in entries:
        name, _, values = (part.strip() for part in entry.partition("="))
        if not re.fullmatch(r"[\w./]+", name):
            raise UserError(f"Cannot read --vary {entry!r}. Write {_FORMS}.")
        if name in space:
            raise UserError(f"--vary names '{name}' twice.")
        space[name] = _distribution(optuna, values, entry)
    return space


def as_bindings(values: Mapping[str, Any]) -> list[str]:
    """A trial's values as lines of gin. A choice is gin's own text already."""
    return [f"{name} = {value}" for name, value in values.items()]
