"""Sampling images in batches."""

from collections.abc import Iterator, Sequence

import numpy as np

from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.images import image_step
from mtf_lib.decoding.steps import Strategy
from mtf_lib.models.image_transformer import ImageTransformer
from mtf_lib.runners.base import Runner
from mtf_lib.system.errors import UserError, suggest
from mtf_lib.system.progress import progress_bar

MAX_IMAGES = 2**20


def class_numbers(model: ImageTransformer, labels: Sequence[str | int], count: int) -> list[int]:
    """One for each of `count` images: `labels` in turn, by name or number, or else all classes."""
    names = model.class_names
    if labels and not names:
        raise UserError("This model takes no label: ImageTransformer.conditional is False.")
    if len(labels) > count:
        raise UserError(f"{len(labels)} labels need more images than {count}.")
    numbers = []
    for label in map(str, labels):
        if label not in names and not (label.isdecimal() and int(label) < len(names)):
            raise UserError(
                f"'{label}' is none of the model's {len(names)} classes.{suggest(label, names)}"
            )
        numbers.append(names.index(label) if label in names else int(label))
    numbers = numbers or list(range(len(names) or 1))
    return [numbers[n % len(numbers)] for n in range(count)]


class ImageSampler:
    """An image depends on the seed, its number and its class, and not on the others."""

    def __init__(
        self, runner: Runner, model: ImageTransformer, strategy: Strategy | None, batch_size: int
    ) -> None:
        strategy = strategy or Sampling()
        if not isinstance(strategy, Sampling):
            raise UserError("Images are sampled, so they take no --beam_size.")
        self._runner, self._model = runner, model
        self._rows = runner.placement.round_up("batch", batch_size)
        self.step = image_step(model, runner.placement, self._rows, strategy)

    def __call__(self, classes: Sequence[int], seed: int) -> Iterator[np.ndarray]:
        """Each is [rows, columns, colors], in bytes."""
        self._runner.hosts.check_alike({"classes": list(classes), "seed": seed})
        starts, shape = range(0, len(classes), self._rows), (*self._model.size, self._model.colors)
        batches = (
            {
                "seed": np.asarray(seed),
                "example": np.arange(start, start + self._rows),
                "label": np.resize(classes[start : start + self._rows], self._rows),
            }
            for start in starts
        )
        with self._runner.running(self.step, batches) as advance:
            for start in progress_bar("Sampling", iterable=starts, unit=" batches", leave=False):
                with self._runner.hosts.deadline("decoding"):
                    (output,) = advance(1)
                for values in output["values"][: len(classes) - start]:
                    yield values.reshape(shape).astype(np.uint8)
