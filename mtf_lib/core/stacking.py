"""Names for what a loop over layers holds for all of them at once.

`block_0..4..2/query` is the stack of `block_0/query`, `block_2/query` and `block_4/query`, along
a first dimension `LAYERS`. Checkpoints and logs know only the members.
"""

import re

LAYERS = "_layers"
_SPAN = re.compile(r"(\d+)\.\.(\d+)\.\.(\d+)")


def span(numbers: range) -> str:
    """Writes layer numbers as 'FIRST..LAST..STEP', for the name of their stacked variable."""
    return f"{numbers[0]}..{numbers[-1]}..{numbers.step}"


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
    first, last, stride = map(int, match.groups())
    return [_SPAN.sub(str(number), name) for number in range(first, last + 1, stride)]
