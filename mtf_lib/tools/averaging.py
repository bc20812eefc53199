"""The mean of several checkpoints' weights, a piece at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.slices import Slice, small_parts
from mtf_lib.jobs.restoring import weights_only
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import progress_bar


def averaged(checkpoints: Sequence[Checkpoint]) -> Iterator[Slice]:
    """The mean of each variable, in pieces. One that is no float is taken from the last."""
    *earlier, last = checkpoints
    shapes = weights_only(last, {}).shapes
    for other in earlier:
        if weights_only(other, {}).shapes != shapes:
            raise UserError(f"{other.folder} and {last.folder} hold different variables.")
    for name in progress_bar("Averaging", iterable=shapes, unit=" variables", leave=False):
        for index in small_parts(shapes[name]):
            value = last.read(name, index)
            if value.dtype.kind == "f":
                total = sum((x.read(name, index) for x in earlier), value.astype(np.float64))
                value = np.asarray(total / len(checkpoints), value.dtype)
            yield Slice(name, shapes[name], tuple(part.start for part in index), value)
