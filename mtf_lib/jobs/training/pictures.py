"""Showing in TensorBoard what a generative model of images draws while it trains."""

import itertools
import math

import numpy as np

from mtf_lib.data.features import IMAGE, REAL, SOURCE
from mtf_lib.data.rows import Rows
from mtf_lib.interfaces.painter import HasLatents, Painter
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.jobs.sampling.gallery import square_sheet, write_events
from mtf_lib.jobs.sampling.images import class_numbers, image_examples
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_USUAL_COUNT = 16
_MOST_VALUES_IN_TURN = 4096


def _is_large_job(run: LoadedRun) -> bool:
    """Whether it would decode a large image, or gather what the layout splits, value by value."""
    if isinstance(run.model, Painter):
        return False
    is_split = any(
        run.runner.placement.ways(x) > 1 for x in ("length", "rows", "columns", "layers")
    )
    return is_split or math.prod(run.examples.image_shape) > _MOST_VALUES_IN_TURN


def _in_turns(first: np.ndarray, second: list[np.ndarray]) -> list[np.ndarray]:
    return list(itertools.chain.from_iterable(zip(first, second, strict=True)))


class Pictures:
    """Draws a sheet of samples, and one of reconstructions, always from the same noise and data.

    Args:
        rows: Its first examples are the sources, and the images to reconstruct.
    """

    def __init__(self, run: LoadedRun, rows: Rows, count: int, folder: str) -> None:
        self._run = run
        self._folder = folder
        self._examples = image_examples(run.model)
        self._sampler = run.image_sampler(None, count)
        self._interpolator = run.interpolator(count) if isinstance(run.model, HasLatents) else None
        batch = next(rows.once(count, range(count)))
        self._first = {name: x[batch[REAL]] for name, x in batch.items()}
        self._count = len(self._first[IMAGE]) if self._examples.source else count

    @classmethod
    def of(cls, run: LoadedRun, rows: Rows, count: int | None, folder: str) -> "Pictures | None":
        """None for a model that draws none."""
        if count == 0 or run.examples.medium != "images" or run.model.classifies_images:
            return None
        if count is None and _is_large_job(run):
            log.info("To see its pictures in TensorBoard, set Training.pictures")
            return None
        try:
            return cls(run, rows, count or _USUAL_COUNT, folder)
        except UserError as error:
            log.warning("Training will draw no pictures. %s", error)
            return None

    def draw(self, step: int) -> None:
        """Writes the sheets for the weights that are on the devices."""
        classes = class_numbers(self._examples.class_names, (), self._count)
        sources = self._first.get(SOURCE)
        drawn = list(self._sampler(classes, self._run.seed, sources))
        sheets = {
            "sheets/samples": square_sheet(drawn)
            if sources is None
            else square_sheet(_in_turns(sources, drawn), together=2)
        }
        if self._interpolator:
            images = self._first[IMAGE]
            rebuilt = list(self._interpolator.reconstruct(images, len(images)))
            sheets["sheets/reconstructions"] = square_sheet(_in_turns(images, rebuilt), together=2)
        if self._run.runner.hosts.is_leader:
            write_events(self._folder, step, sheets)
