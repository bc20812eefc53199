"""Made-up pairs, for trying a model out: `generated:copy`, `:reverse` and `:addition`."""

import hashlib
import itertools
import string
from collections.abc import Callable, Iterator

from mtf_lib.data.records import Record
from mtf_lib.system.errors import UserError, suggest

PREFIX = "generated:"
SIZES = {"train": 100_000, "validation": 1_000}


def _random_string(random_bytes: bytes, alphabet: str, least: int, most: int) -> str:
    """From `least` to `most` symbols. The first byte sets the length, and each other a symbol."""
    count = least + random_bytes[0] % (most - least + 1)
    return "".join(alphabet[byte % len(alphabet)] for byte in random_bytes[1 : count + 1])


def _letters(random_bytes: bytes) -> str:
    """From 3 to 20 letters, from a to p."""
    return _random_string(random_bytes, string.ascii_lowercase[:16], 3, 20)


def _addition(random_bytes: bytes) -> tuple[str, str]:
    """A sum of two numbers of up to 5 digits, and its result."""
    first = int(_random_string(random_bytes[:16], string.digits, 1, 5))
    second = int(_random_string(random_bytes[16:], string.digits, 1, 5))
    return f"{first}+{second}", str(first + second)


# Each makes an (input, target) pair from 32 random bytes.
_TASKS: dict[str, Callable[[bytes], tuple[str, str]]] = {
    "copy": lambda random_bytes: (_letters(random_bytes), _letters(random_bytes)),
    "reverse": lambda random_bytes: (_letters(random_bytes), _letters(random_bytes)[::-1]),
    "addition": _addition,
}


def generated_records(pattern: str, default_split: str) -> Callable[[], Iterator[Record]]:
    """A function that gives the records of a made-up task, anew at each call.

    They are the same on every machine, and no input is in both splits. `pattern` is
    `generated:TASK[@SPLIT]`, where the task is copy, reverse or addition.
    """
    name, _, split = pattern.removeprefix(PREFIX).partition("@")
    split = split or default_split
    if name not in _TASKS or split not in SIZES:
        raise UserError(
            f"{pattern} does not exist.{suggest(name, _TASKS.keys() - {name})} The tasks are "
            f"{', '.join(_TASKS)}, each @train or @validation."
        )

    def pairs() -> Iterator[tuple[str, str]]:
        """Endless pairs. A hash of the input decides its split, so that the splits share none."""
        for number in itertools.count():
            random_bytes = hashlib.sha256(f"{name} {number}".encode()).digest()
            inputs, targets = _TASKS[name](random_bytes)
            is_held_out = hashlib.sha256(inputs.encode()).digest()[0] % 16 == 0
            if is_held_out == (split == "validation"):
                yield inputs, targets

    def records() -> Iterator[Record]:
        for number, (inputs, targets) in enumerate(itertools.islice(pairs(), SIZES[split]), 1):
            yield Record(f"{pattern}, example {number}", {"inputs": inputs, "targets": targets})

    return records
