"""Sampling images in batches."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mtf_lib.data.features import PIXEL_LEVELS
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import GenerationShape, TokenRules
from mtf_lib.decoding.steps import Strategy, decoding_step
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.runners.base import Arrays, Runner
from mtf_lib.system.errors import UserError, suggest
from mtf_lib.system.progress import progress_bar

MAX_IMAGES = 2**20


def class_numbers(names: Sequence[str], labels: Sequence[str | int], count: int) -> list[int]:
    """A class for each of `count` images: `labels` in turn, or else all the model's `names`.

    A label is a class's name or its number.
    """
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
    """Generates images. One depends on the seed, its number and its class, and on no other."""

    def __init__(
        self, runner: Runner, model: BaseModel, strategy: Strategy | None, batch_size: int
    ) -> None:
        """Builds the step that samples a batch of images value by value. Refuses beam search."""
        strategy = strategy or Sampling()
        if not isinstance(strategy, Sampling):
            raise UserError("Images are sampled, so they take no --beam_size.")
        self._runner = runner
        self._image_shape = model.example_format.image_shape
        rows = runner.placement.round_up("batch", batch_size)
        self._shape = GenerationShape(rows, 1, math.prod(self._image_shape))
        rules = TokenRules(PIXEL_LEVELS, end_ids=())
        self.step = decoding_step(model, runner.placement, self._shape, strategy, rules)

    def _inputs(self, classes: Sequence[int], first: int, seed: int) -> Arrays:
        """The step's inputs for the images from number `first` on. A prompt is just a class.

        `classes` has the class of every image to sample, of which this takes one batch.
        """
        rows = self._shape.rows
        return {
            "prompts": np.resize(classes[first : first + rows], (rows, 1)),
            "padding": np.zeros(rows, np.int32),
            "budget": np.full(rows, self._shape.new_tokens),
            "seed": np.asarray(seed),
            "example": np.arange(first, first + rows),
            "generated": np.zeros(rows, np.int32),
        }

    def __call__(self, classes: Sequence[int], seed: int) -> Iterator[np.ndarray]:
        """An image of each of `classes`, as bytes of [rows, columns, colors]."""
        self._runner.hosts.check_alike({"classes": list(classes), "seed": seed})
        starts = range(0, len(classes), self._shape.rows)
        batches = (self._inputs(classes, start, seed) for start in starts)
        with self._runner.running(self.step, batches) as advance:
            for start in progress_bar("Sampling", iterable=starts, unit=" batches", leave=False):
                with self._runner.hosts.deadline("decoding"):
                    (output,) = advance(1)
                for values in output["tokens"][: len(classes) - start]:
                    yield values.reshape(self._image_shape).astype(np.uint8)
