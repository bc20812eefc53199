"""Operations that upstream lacks, or only has as a product with a one-hot tensor."""

from mtf_lib.core.ops.gradients import (
    BeforeSumming,
    GivenGradient,
    cast_before_summing,
    scaled_before_summing,
    with_gradient,
)
from mtf_lib.core.ops.indexing import (
    argmax,
    entry,
    indices,
    last,
    pick,
    rows_or_zeros,
    take,
    with_entry,
    write,
)
from mtf_lib.core.ops.local import (
    CONVOLUTION,
    WINDOW_INPUT,
    LocalOperation,
    align,
    elementwise,
    largest_divisor,
    loop,
    lower_as_sum,
    on_slices,
    product,
    select,
)
from mtf_lib.core.ops.masked_softmax import softmax

__all__ = [
    "CONVOLUTION",
    "WINDOW_INPUT",
    "BeforeSumming",
    "GivenGradient",
    "LocalOperation",
    "align",
    "argmax",
    "cast_before_summing",
    "elementwise",
    "entry",
    "indices",
    "largest_divisor",
    "last",
    "loop",
    "lower_as_sum",
    "on_slices",
    "pick",
    "product",
    "rows_or_zeros",
    "scaled_before_summing",
    "select",
    "softmax",
    "take",
    "with_entry",
    "with_gradient",
    "write",
]
