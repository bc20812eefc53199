"""Continuing clips of video."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import building
from mtf_lib.data.examples.video import VideoRows
from mtf_lib.data.features import Feature
from mtf_lib.data.rows import array_batch
from mtf_lib.data.video.clips import FRAMES, REWARDS
from mtf_lib.interfaces.painter import NUMBER
from mtf_lib.jobs.steps import batch_inputs
from mtf_lib.runners.base import Runner
from mtf_lib.system.progress import progress_bar


class ClipSampler:
    """Predicts frames, with whatever weights the runner holds."""

    def __init__(self, runner: Runner, model: Any, batch_size: int) -> None:
        self._runner = runner
        self._given = model.input_frames
        self._rows = runner.placement.round_up("batch", batch_size)
        arrays = (x for x in model.example_format.arrays if x.name != REWARDS)
        self._features = [*arrays, Feature(NUMBER, ())]
        with building(runner.placement, model.weight_settings) as graph:
            batch = batch_inputs(graph, self._features, self._rows)
            random = RandomStream(graph.input("seed"), batch[NUMBER])
            step = graph.finish("drawing", model.continued(batch, random))
        self.step = step.made_from(model, self._rows)

    def __call__(self, rows: VideoRows, count: int, seed: int) -> Iterator[dict[str, np.ndarray]]:
        """`count` whole clips as bytes, with any `rewards`. The beginnings in `rows` take turns."""

        def example(number: int) -> dict[str, Any]:
            (arrays,) = rows.examples(number % len(rows))
            return arrays | {NUMBER: number}

        starts = range(0, count, self._rows)
        for start in progress_bar("Sampling", iterable=starts, unit=" batches", leave=False):
            numbers = range(start, min(start + self._rows, count))
            batch = array_batch(
                self._features, self._rows, {n - start: [example(n)] for n in numbers}
            )
            inputs = {x.name: batch[x.name] for x in self._features} | {"seed": np.asarray(seed)}
            with self._runner.hosts.deadline("decoding"):
                outputs = dict(self._runner.call(self.step, inputs))
            whole = np.concatenate([batch[FRAMES][:, : self._given], outputs[FRAMES]], axis=1)
            outputs[FRAMES] = whole.astype(np.uint8)
            yield from ({name: x[n - start] for name, x in outputs.items()} for n in numbers)
