"""One pass over a data set."""

import math
from collections.abc import Generator

from mtf_lib.core.step import Step
from mtf_lib.data.rows import Rows
from mtf_lib.jobs.strides import Strides
from mtf_lib.runners.base import Arrays, Runner
from mtf_lib.system.progress import progress_bar


def outputs_for(runner: Runner, step: Step, rows: Rows) -> Generator[list[Arrays], None, None]:
    """Runs a step over every row in order, and gives the outputs of a few batches at a time."""
    strides = Strides(runner, step.name)
    batch_size = next(iter(step.inputs.values())).shape[0].size
    batches = rows.once(batch_size, runner.local_rows(batch_size))
    left = math.ceil(len(rows) / batch_size)
    with (
        runner.running(step, batches) as advance,
        progress_bar(step.name.capitalize(), total=left, unit=" batches", leave=False) as bar,
    ):
        while left:
            outputs = strides.advance(advance, left)
            left -= len(outputs)
            bar.update(len(outputs))
            yield outputs
