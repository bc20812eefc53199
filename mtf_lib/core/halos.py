"""Blocks of a dimension that may be split, and the margins that they borrow from each other."""

from mtf_lib.compat.tensorflow import mtf


def with_halo(
    x: mtf.Tensor, blocks: mtf.Dimension, within: mtf.Dimension, before: int, after: int
) -> mtf.Tensor:
    """Lengthens each block by the entries that come before and after it, or zeros past the ends.

    Args:
        x: Has the dimensions `blocks`, which may be split, and `within`, the entries of one block.
    """

    def borrow(distance: int, count: int) -> mtf.Tensor:
        """The nearest `count` entries of the block that is `distance` earlier."""
        start = within.size - count if distance > 0 else 0
        part = x if count == within.size else mtf.slice(x, start, count, within.name)
        return mtf.shift(part, distance, blocks, wrap=False)

    def margin(size: int, direction: int) -> list[mtf.Tensor]:
        """The parts of a margin, nearest first: one for each block that it reaches into."""
        counts = [min(missing, within.size) for missing in range(size, 0, -within.size)]
        return [borrow(direction * hops, count) for hops, count in enumerate(counts, 1)]

    parts = [*reversed(margin(before, 1)), x, *margin(after, -1)]
    return mtf.concat(parts, within.name) if len(parts) > 1 else x
