"""Names for what a loop over layers holds for all of them at once.

`block_0..4..2/query` is the stack of `block_0/query`, `block_2/query` and `block_4/query`, along
a first dimension `LAYERS`. A pipeline's stack is along `STAGED_LAYERS`, and its name ends in the
numbers of stages and of rounds, which decide the order: `block_0..3..1..2..2` has the layers 0, 2,
1 and 3. Checkpoints and logs know only the members.
"""

import re

from mtf_lib.system.errors import UserError

LAYERS = "_layers"
# A layout's rule for `layers` splits this dimension.
STAGED_LAYERS = "_staged_layers"
LAYER_DIMENSIONS = (LAYERS, STAGED_LAYERS)
_SPAN = re.compile(r"(\d+)\.\.(\d+)\.\.(\d+)(?:\.\.(\d+)\.\.(\d+))?")


class CannotLoop(UserError):
    """A setting or a layer needs the layers apart, and a loop or a pipeline treats them alike."""


def span(numbers: range) -> str:
    """Writes layer numbers as 'FIRST..LAST..STEP', for the name of their stacked variable."""
    return f"{numbers[0]}..{numbers[-1]}..{numbers.step}"


def staged_span(numbers: range, stages: int, rounds: int) -> str:
    """The same for layers that are dealt to `stages` stages in each of `rounds` rounds."""
    return f"{span(numbers)}..{stages}..{rounds}"


def is_stack(name: str) -> bool:
    """Whether a variable or scope name covers several layers, as `block_0..4..2/query` does."""
    return _SPAN.search(name) is not None


def members(name: str) -> list[str]:
    """Expands a stacked variable's name to the per-layer names; any other name gives `[name]`.

    `block_0..4..2/query` gives `block_0/query`, `block_2/query` and `block_4/query`.
    """
    match = _SPAN.search(name)
    if match is None:
        return [name]
    first, last, stride, stages, rounds = map(int, match.groups(default="1"))
    numbers = range(first, last + 1, stride)
    run = len(numbers) // (stages * rounds)
    by_stage = sorted(range(len(numbers)), key=lambda place: place // run % stages)
    return [_SPAN.sub(str(numbers[place]), name) for place in by_stage]
