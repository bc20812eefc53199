"""Names for what a loop over layers holds for all of them at once.

`block_0..4..2/query` is the stack of `block_0/query`, `block_2/query` and `block_4/query`, along
a first dimension `LAYERS`. Checkpoints and logs know only the members.
"""

import re

LAYERS = "_layers"
_SPAN = re.compile(r"(\d+)\.\.(\d+)\.\.(\d+)")


def span(numbers: range) -> str:
    """The part of a stack's name that stands for these layers' numbers: FIRST..LAST..STEP."""
    return f"{numbers[0]}..{numbers[-1]}..{numbers.step}"


def is_stack(name: str) -> bool:
    """Whether a variable's name, or a scope's, stands for several layers."""
    return _SPAN.search(name) is not None


def members(name: str) -> list[str]:
    """The name of each layer in a stack. Any other name is its own only member."""
    match = _SPAN.search(name)
    if match is None:
        return [name]
    first, last, stride = map(int, match.groups())
    return [_SPAN.sub(str(number), name) for number in range(first, last + 1, stride)]
