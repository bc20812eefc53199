"""Blocks of a dimension that may be split, and the margins that they borrow from each other."""

from mtf_lib.compat.tensorflow import mtf


def with_halo(
    x: mtf.Tensor, blocks: mtf.Dimension, within: mtf.Dimension, before: int, after: int
) -> mtf.Tensor:
    """Lengthens `within` by what comes before and after each block. Past the ends it is zeros."""

    def borrowed(distance: int, count: int) -> mtf.Tensor:
        start = within.size - count if distance > 0 else 0
        part = x if count == within.size else mtf.slice(x, start, count, within.name)
        return mtf.shift(part, distance, blocks, wrap=False)

    def margin(size: int, direction: int) -> list[mtf.Tensor]:
        """Nearest first. It may reach over several blocks."""
        counts = (min(left, within.size) for left in range(size, 0, -within.size))
        return [borrowed(direction * hops, count) for hops, count in enumerate(counts, 1)]

    parts = [*reversed(margin(before, 1)), x, *margin(after, -1)]
    return mtf.concat(parts, within.name) if len(parts) > 1 else x
