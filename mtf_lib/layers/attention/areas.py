"""Attention's weights, over single items or over areas of several (Li et al., 2019)."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.system.settings import Whole

MAX_AREA_WIDTH = 64
AreaWidth = Annotated[int, Whole(most=MAX_AREA_WIDTH)]


def attention_weights(
    logits: mtf.Tensor,
    visible: mtf.Tensor,
    area_width: int = 1,
    extra_logit: bool = False,
    *,
    area_height: int = 1,
    row_length: int | None = None,
) -> mtf.Tensor:
    """The softmax of `logits` along their last dimension, over the items that are `visible`.

    With an `area_width`, the softmax is over every span of up to that many visible items. If the
    items stand in rows of `row_length`, it is over every rectangle of up to `area_height` rows. An
    area's logit is the mean of its items', which is that of their mean key. Its value is their sum,
    so each item gets the weights of all the areas that hold it.
    """
    items = logits.shape[-1]
    row_length = row_length or items.size
    widths = range(1, min(area_width, row_length) + 1)
    heights = range(1, min(area_height, max(items.size // row_length, 1)) + 1)
    if len(widths) == len(heights) == 1:
        return ops.softmax(logits, visible, extra_logit)

    def moved(x: mtf.Tensor, distance: int) -> mtf.Tensor:
        return mtf.shift(x, distance, items, wrap=False) if distance else x

    def sums(x: mtf.Tensor, sizes: range, stride: int) -> Iterator[mtf.Tensor]:
        """For each size, the sum of that many items, `stride` apart, that end at each item."""
        return itertools.accumulate(moved(x, (size - 1) * stride) for size in sizes)

    def spread(by_size: Sequence[mtf.Tensor], stride: int) -> mtf.Tensor:
        """The transpose of `sums`: an item gets the weight of every size that reaches it."""
        at_least = list(itertools.accumulate(reversed(by_size)))[::-1]
        return mtf.add_n([moved(x, -number * stride) for number, x in enumerate(at_least)])

    def means_of_areas(x: mtf.Tensor) -> mtf.Tensor:
        column = mtf.mod(ops.indices(x.mesh, items), row_length)
        means = []
        for width, span in zip(widths, sums(x, widths, 1), strict=True):
            within_row = ops.select(mtf.greater_equal(column, width - 1), span, 0)
            totals = sums(within_row, heights, row_length)
            means += [x / (width * height) for height, x in zip(heights, totals, strict=True)]
        return mtf.concat(means, items.name)

    # One hidden item takes at least 1 / kinds from the mean.
    kinds = len(widths) * len(heights)
    is_all_visible = mtf.greater(means_of_areas(mtf.to_float(visible)), 1 - 0.5 / kinds)
    of_areas = ops.softmax(means_of_areas(logits), is_all_visible, extra_logit)
    by_kind = mtf.split(of_areas, of_areas.shape[-1], kinds)
    starts = range(0, kinds, len(heights))
    return spread([spread(by_kind[n : n + len(heights)], row_length) for n in starts], 1)
