"""Blocks of a dimension that may be split, and the margins that they borrow from each other."""

from mtf_lib.compat.tensorflow import mtf


def with_halo(
    x: mtf.Tensor, blocks: mtf.Dimension, within: mtf.Dimension, before: int, after: int
) -> mtf.Tensor:
    """Halo exchange: extends each block with entries of its neighbours, or zeros past the ends.

    `x` has the dimensions `blocks`, which may be split over devices, and `within`, the entries of
    one block. In the result, `within` has `before` more entries at its start and `after` at its
    end.
    """

    def borrow(distance: int, count: int) -> mtf.Tensor:
        """For each block, the nearest `count` entries of the block `distance` before it.

        A negative `distance` means a later block. Past either end, the entries are zeros.
        """
        start = within.size - count if distance > 0 else 0
        part = x if count == within.size else mtf.slice(x, start, count, within.name)
        return mtf.shift(part, distance, blocks, wrap=False)

    def margin(size: int, direction: int) -> list[mtf.Tensor]:
        """The pieces of a halo of `size` entries, one per neighbouring block, nearest first.

        `direction` is 1 for the halo before each block, and -1 for the one after it.
        """
        counts = [min(missing, within.size) for missing in range(size, 0, -within.size)]
        return [borrow(direction * hops, count) for hops, count in enumerate(counts, 1)]

    parts = [*reversed(margin(before, 1)), x, *margin(after, -1)]
    return mtf.concat(parts, within.name) if len(parts) > 1 else x
