"""What a checkpoint's variables hold, found a piece at a time."""

import math
from typing import Any

import numpy as np

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.slices import small_parts


def statistics(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> dict[str, Any]:
    """A variable's dtype, size, mean, standard deviation, extremes, and share of zeros.

    It is read in parts, so it need not fit in memory.
    """
    by_part = []
    for index in small_parts(shape):
        part = checkpoint.read(name, index)
        part_mean = part.mean(dtype=np.float64)
        part_variance = part.var(dtype=np.float64)
        zero_share = np.mean(part == 0)
        by_part.append([part.size, part_mean, part_variance, part.min(), part.max(), zero_share])
    sizes, means, variances, lows, highs, zero_shares = np.array(by_part, np.float64).T
    mean = np.average(means, weights=sizes)
    # The variance within the parts, plus that between them.
    variance = np.average(variances + (means - mean) ** 2, weights=sizes)
    return {
        "dtype": checkpoint.narrow[name].format if name in checkpoint.narrow else part.dtype.name,
        "size": int(sizes.sum()),
        "mean": float(mean),
        "stddev": math.sqrt(variance),
        "min": float(lows.min()),
        "max": float(highs.max()),
        "zeros": float(np.average(zero_shares, weights=sizes)),
    }
