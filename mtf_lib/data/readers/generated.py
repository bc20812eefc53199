"""Made-up pairs, for trying a model out: `generated:copy`, `:reverse` and `:addition`."""

import hashlib
import itertools
import string
from collections.abc import Callable, Iterator

from mtf_lib.data.records import Record
from mtf_lib.system.errors import UserError, suggest

PREFIX = "generated:"
SIZES = {"train": 100_000, "validation": 1_000}


def _symbols(draws: bytes, alphabet: str, least: int, most: int) -> str:
    count = least + draws[0] % (most - least + 1)
    return "".join(alphabet[x % len(alphabet)] for x in draws[1 : count + 1])


def _letters(draws: bytes) -> str:
    return _symbols(draws, string.ascii_lowercase[:16], 3, 20)


def _addition(draws: bytes) -> tuple[str, str]:
    first, second = (int(_symbols(x, string.digits, 1, 5)) for x in (draws[:16], draws[16:]))
    return f"{first}+{second}", str(first + second)


_TASKS: dict[str, Callable[[bytes], tuple[str, str]]] = {
    "copy": lambda draws: (_letters(draws), _letters(draws)),
    "reverse": lambda draws: (_letters(draws), _letters(draws)[::-1]),
    "addition": _addition,
}


def generated_records(pattern: str, default_split: str) -> Callable[[], Iterator[Record]]:
    """They are the same on every machine, and no input is in both splits."""
    name, _, split = pattern.removeprefix(PREFIX).partition("@")
    split = split or default_split
    if name not in _TASKS or split not in SIZES:
        raise UserError(
            f"{pattern} does not exist.{suggest(name, _TASKS.keys() - {name})} The tasks are "
            f"{', '.join(_TASKS)}, each @train or @validation."
        )

    def pairs() -> Iterator[tuple[str, str]]:
        for number in itertools.count():
            given, wanted = _TASKS[name](hashlib.sha256(f"{name} {number}".encode()).digest())
            is_held_out = hashlib.sha256(given.encode()).digest()[0] % 16 == 0
            if is_held_out == (split == "validation"):
                yield given, wanted

    def records() -> Iterator[Record]:
        for number, (given, wanted) in enumerate(itertools.islice(pairs(), SIZES[split]), 1):
            yield Record(f"{pattern}, example {number}", {"inputs": given, "targets": wanted})

    return records
