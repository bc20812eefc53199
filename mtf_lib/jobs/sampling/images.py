"""Drawing images, and moving between them, in batches."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.layout import Placement
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import Step, building
from mtf_lib.data.examples.images import ImageExamples
from mtf_lib.data.features import PIXEL_LEVELS, SOURCE, Feature
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import GenerationShape, TokenRules
from mtf_lib.decoding.steps import Strategy, decoding_step
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.interfaces.painter import NUMBER, HasLatents, Painter
from mtf_lib.jobs.steps import batch_inputs
from mtf_lib.runners.base import Arrays, Runner
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError, suggest
from mtf_lib.system.progress import progress_bar

MAX_IMAGES = 2**20
# The output of a step that gives images. One that decodes them has the same.
PIXELS = "tokens"


def image_examples(model: BaseModel) -> ImageExamples:
    """The format of a model of images. Any other is refused."""
    examples = model.example_format
    if not isinstance(examples, ImageExamples):
        raise UserError(f"This is for a generative model of images, unlike {type(model).__name__}.")
    return examples


def class_numbers(names: Sequence[str], labels: Sequence[str | int], count: int) -> list[int]:
    """A class for each of `count` images: `labels` in turn, or else all the model's `names`.

    A label is a class's name or its number.
    """
    if labels and not names:
        raise UserError(
            "This model takes no label. An ImageTransformer does, if it is `conditional`."
        )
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


def _as_levels(images: mtf.Tensor) -> mtf.Tensor:
    """Floats from 0 to 255, rounded to whole numbers."""
    return mtf.to_int32(mtf.minimum(mtf.maximum(mtf.to_float(images), 0.0), 255.0) + 0.5)


class Drawing:
    """The step that draws `rows` images: in one pass, or else value by value.

    An image depends on the seed, its number, its class and its source, and on no other image.
    """

    def __init__(
        self, model: BaseModel, placement: Placement, strategy: Strategy | None, rows: int
    ) -> None:
        self.examples = image_examples(model)
        self.rows = rows
        self._size = math.prod(self.examples.image_shape)
        strategy = strategy or Sampling()
        if not isinstance(strategy, Sampling):
            raise UserError("Images are sampled, so they take no --beam_size.")
        source = self.examples.source
        if not isinstance(model, Painter):
            shape = GenerationShape(
                rows, 1 + (math.prod(source.shape) if source else 0), self._size
            )
            rules = TokenRules(PIXEL_LEVELS, end_ids=())
            self.step = decoding_step(model, placement, shape, strategy, rules)
            return
        if strategy != Sampling(strategy.temperature):
            raise UserError(f"A {type(model).__name__} takes no --top_k or --top_p.")
        with building(placement, model.weight_settings) as graph:
            batch = batch_inputs(graph, [Feature(NUMBER, ()), *filter(None, [source])], rows)
            random = RandomStream(graph.input("seed"), batch[NUMBER])
            images = model.draw(batch, random, strategy.temperature)
            step = graph.finish("drawing", {PIXELS: _as_levels(images)})
        self.step = step.made_from(model, strategy, rows)

    def inputs(self, seed: Any, numbers: Any, classes: Any, sources: Any, xp: Any = np) -> Arrays:
        """The step's inputs for one batch. `xp` is NumPy, or TensorFlow's imitation of it."""
        zeros = np.zeros(self.rows, np.int32)
        prompts = [xp.reshape(x, (self.rows, -1)) for x in (classes, sources) if x is not None]
        offered = {
            "seed": seed,
            NUMBER: numbers,
            SOURCE: sources,
            "example": numbers,
            "prompts": xp.concatenate(prompts, axis=1),
            "padding": zeros,
            "generated": zeros,
            "budget": zeros + self._size,
        }
        return {name: offered[name] for name in self.step.inputs}


def _images(
    runner: Runner, step: Step, batches: Iterator[Arrays], count: int, shape: Sequence[int]
) -> Iterator[np.ndarray]:
    """The first `count` images that a step gives for some batches, as bytes of that shape."""
    rows = step.outputs[PIXELS].shape[0].size
    starts = range(0, count, rows)
    with runner.running(step, batches) as advance:
        for start in progress_bar("Sampling", iterable=starts, unit=" batches", leave=False):
            with runner.hosts.deadline("decoding"):
                (output,) = advance(1)
            for values in output[PIXELS][: count - start]:
                yield values.reshape(shape).astype(np.uint8)


def _next_batch(values: Iterator[Any], rows: int, dtype: str = "int32") -> np.ndarray:
    """The next `rows` values. At the end, some are repeated to fill the batch."""
    taken = np.array(list(itertools.islice(values, rows)), dtype)
    return np.resize(taken, (rows, *taken.shape[1:]))


class ImageSampler:
    """Generates images, with whatever weights the runner holds."""

    def __init__(
        self, runner: Runner, model: BaseModel, strategy: Strategy | None, batch_size: int
    ) -> None:
        self._runner = runner
        rows = runner.placement.round_up("batch", batch_size)
        self._drawing = Drawing(model, runner.placement, strategy, rows)
        self.step = self._drawing.step

    def __call__(
        self, classes: Sequence[int], seed: int, sources: Iterable[np.ndarray] | None = None
    ) -> Iterator[np.ndarray]:
        """An image of each of `classes`, as bytes of [rows, columns, colors].

        A model that reads `sources` needs one for each.
        """
        drawing = self._drawing
        if (sources is None) != (drawing.examples.source is None):
            raise UserError(
                "This model makes an image of a source, so give it some."
                if sources is None
                else "This model reads no source."
            )
        self._runner.hosts.check_alike({"classes": list(classes), "seed": seed})
        columns = [
            iter(range(len(classes))),
            iter(classes),
            None if sources is None else iter(sources),
        ]
        batches = (
            drawing.inputs(np.asarray(seed), *(x and _next_batch(x, drawing.rows) for x in columns))
            for _ in range(0, len(classes), drawing.rows)
        )
        return _images(self._runner, self.step, batches, len(classes), drawing.examples.image_shape)


class Interpolator:
    """Gives the images of weighted means of two images' latents."""

    def __init__(self, runner: Runner, model: BaseModel, batch_size: int) -> None:
        image, *_ = image_examples(model).arrays
        if not isinstance(model, HasLatents):
            raise UserError(
                f"A {type(model).__name__} has no latents of an image, so it can neither "
                "reconstruct nor interpolate."
            )
        self._runner = runner
        self._shape = image.shape
        self._rows = runner.placement.round_up("batch", batch_size)
        self._features = [image, Feature("other", image.dims), Feature("share", (), "float32")]
        with building(runner.placement, model.weight_settings) as graph:
            first, other, share = batch_inputs(graph, self._features, self._rows).values()
            pairs = zip(model.to_latents(first), model.to_latents(other), strict=True)
            images = model.from_latents([x * (1 - share) + y * share for x, y in pairs])
            step = graph.finish("interpolation", {PIXELS: _as_levels(images)})
        self.step = step.made_from(model, self._rows)

    def _mixed(self, requests: Iterable[tuple], count: int) -> Iterator[np.ndarray]:
        """An image for each of `count` requests: two images, and the share of the second."""
        columns = [
            map(operator.itemgetter(place), copy)
            for place, copy in enumerate(itertools.tee(requests, len(self._features)))
        ]
        batches = (
            {
                x.name: _next_batch(column, self._rows, x.dtype)
                for x, column in zip(self._features, columns, strict=True)
            }
            for _ in range(0, count, self._rows)
        )
        return _images(self._runner, self.step, batches, count, self._shape)

    def reconstruct(self, images: Iterable[np.ndarray], count: int) -> Iterator[np.ndarray]:
        """What the latents of each of `count` images give."""
        return self._mixed(((x, x, 0) for x in images), count)

    def between(
        self, images: Iterable[np.ndarray], count: int, frames: int
    ) -> Iterator[np.ndarray]:
        """`frames` images from each of `count` images to the next, with both ends among them."""
        if count < 2:
            raise UserError("Interpolating needs two images or more.")
        check_count("The number of frames", frames, least=2, most=MAX_IMAGES // (count - 1))
        shares = np.linspace(0, 1, frames)
        requests = ((*pair, share) for pair in itertools.pairwise(images) for share in shares)
        return self._mixed(requests, (count - 1) * frames)
