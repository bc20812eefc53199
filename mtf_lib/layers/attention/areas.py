"""Attention's weights, over single items or over areas of several (Li et al., 2019)."""

import itertools
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.system.settings import Whole

MAX_AREA_WIDTH = 64
AreaWidth = Annotated[int, Whole(most=MAX_AREA_WIDTH)]


def attention_weights(
    logits: mtf.Tensor, visible: mtf.Tensor, area_width: int = 1, extra_logit: bool = False
) -> mtf.Tensor:
    """The softmax of `logits` along their last dimension, over the items that are `visible`.

    With an `area_width`, the softmax is over every span of up to that many visible items. A span's
    logit is the mean of its items', which is that of their mean key. Its value is their sum, so
    each item gets the weights of all the spans that hold it.
    """
    items = logits.shape[-1]
    widths = range(1, min(area_width, items.size) + 1)
    if len(widths) == 1:
        return ops.softmax(logits, visible, extra_logit)

    def sums_of_spans(x: mtf.Tensor) -> list[mtf.Tensor]:
        """For each width, the sum over the span that ends at each item."""
        earlier = (mtf.shift(x, width - 1, items, wrap=False) for width in widths[1:])
        return list(itertools.accumulate(earlier, initial=x))

    def means_of_spans(x: mtf.Tensor) -> mtf.Tensor:
        means = [total / width for total, width in zip(sums_of_spans(x), widths, strict=True)]
        return mtf.concat(means, items.name)

    # One hidden item takes at least 1 / area_width from the mean.
    is_all_visible = mtf.greater(means_of_spans(mtf.to_float(visible)), 1 - 0.5 / area_width)
    of_areas = ops.softmax(means_of_spans(logits), is_all_visible, extra_logit)
    by_width = mtf.split(of_areas, of_areas.shape[-1], len(widths))
    # An item `distance` before a span's end is in it if the span is wider than that.
    wider = list(itertools.accumulate(reversed(by_width)))[::-1]
    shifted = [
        mtf.shift(x, -distance, items, wrap=False) for distance, x in enumerate(wider) if distance
    ]
    return mtf.add_n([wider[0], *shifted])
