"""Made-up pairs, for trying a model out: `generated:TASK[@SPLIT][#LENGTHS]`."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator

from mtf_lib.data.readers.toy_tasks import TASKS, Draw
from mtf_lib.data.records import Record
from mtf_lib.system.errors import UserError, suggest

PREFIX = "generated:"
SIZES = {"train": 100_000, "validation": 1_000}
MAX_LENGTH = 2048
# One byte chooses the length.
_MOST_LENGTHS = 256
# After so many draws in a row for the other split, there are too few inputs for two.
_MOST_MISSES = 10_000


def _lengths(pattern: str, given: str) -> tuple[int, int]:
    """The least and the most symbols that `40` or `1-12` asks for."""
    match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", given)
    least, most = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not (1 <= least <= most <= MAX_LENGTH and most - least < _MOST_LENGTHS):
        raise UserError(
            f"{pattern}: write lengths as #40 or #1-12. They go up to {MAX_LENGTH}, and a range "
            f"holds up to {_MOST_LENGTHS} of them."
        )
    return least, most


def generated_records(pattern: str, default_split: str) -> Callable[[], Iterator[Record]]:
    """A function that gives the records of a made-up task, anew at each call.

    They are the same on every machine, and no input is in both splits, whatever their lengths.
    """
    task_and_split, has_lengths, lengths = pattern.removeprefix(PREFIX).partition("#")
    name, _, split = task_and_split.partition("@")
    split = split or default_split
    if name not in TASKS or split not in SIZES:
        raise UserError(
            f"{pattern} does not exist.{suggest(name, TASKS.keys() - {name})} The tasks are "
            f"{', '.join(TASKS)}, each @train or @validation."
        )
    task = TASKS[name]
    least, most = _lengths(pattern, lengths) if has_lengths else (task.least, task.most)

    def draw(number: int) -> Draw:
        seed = f"{name} {number}".encode()
        if has_lengths:
            return Draw(hashlib.shake_256(seed).digest(2 * most + 2), least, most)
        return Draw(hashlib.sha256(seed).digest(), least, most)

    def pairs() -> Iterator[tuple[str, str]]:
        """Endless pairs. A hash of the input decides its split, so that the splits share none."""
        last_hit = 0
        for number in itertools.count():
            inputs, targets = task.make(draw(number))
            is_held_out = hashlib.sha256(inputs.encode()).digest()[0] % 16 == 0
            if is_held_out == (split == "validation"):
                last_hit = number
                yield inputs, targets
            elif number - last_hit > _MOST_MISSES:
                raise UserError(f"{pattern} has too few different inputs. Make them longer.")

    def records() -> Iterator[Record]:
        for number, (inputs, targets) in enumerate(itertools.islice(pairs(), SIZES[split]), 1):
            yield Record(f"{pattern}, example {number}", {"inputs": inputs, "targets": targets})

    return records
