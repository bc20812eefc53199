"""`mtf sample`, for a model of images: drawing, reconstructing and interpolating."""

import itertools
import posixpath
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mtf_lib.cli.common import loaded_run
from mtf_lib.config.configuration import Configuration
from mtf_lib.data.images.rows import ImageRows
from mtf_lib.data.readers.sources import input_files
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.sampling.gallery import Gallery, check_free
from mtf_lib.jobs.sampling.images import MAX_IMAGES, class_numbers, image_examples
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.system import files
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError

_DEFAULT_IMAGES = 16


class _Results(NamedTuple):
    """Some images that are still to be made.

    Attributes:
        inputs: What `--json` gives as each one's input.
        made_of: The image that the sheet shows before each, or None.
        together: How many of the sheet's pictures belong side by side.
        kind: Ends the name of the default folder.
    """

    images: Iterator[np.ndarray]
    inputs: list[str | None]
    made_of: Iterable[np.ndarray | None] = itertools.repeat(None)
    together: int = 1
    kind: str = ""


def check_no_image_flags(options: Namespace) -> None:
    """Refuses the flags that only a model of images takes."""
    if options.label or options.num_images is not None or options.interpolate is not None:
        raise UserError("--label, --num_images and --interpolate are for a model of images.")


def _drawn(
    options: Namespace, loaded: LoadedRun, generation: Generation, sources: ImageRows | None
) -> _Results:
    """New images. Any `sources` take turns."""
    names = loaded.model.example_format.class_names
    count = options.num_images
    if count is None:
        count = len(sources) if sources else max(_DEFAULT_IMAGES, len(options.label))
    check_count("--num_images", count, most=MAX_IMAGES)
    classes = class_numbers(names, options.label, count)
    sampler = loaded.image_sampler(generation.strategy, count)
    if not sources:
        return _Results(
            sampler(classes, loaded.seed), [names[x] if names else None for x in classes]
        )

    def in_turns() -> Iterator[np.ndarray]:
        return itertools.chain.from_iterable(sources.pictures() for _ in itertools.count())

    inputs: list[str | None] = [sources.where(number % len(sources)) for number in range(count)]
    return _Results(sampler(classes, loaded.seed, in_turns()), inputs, in_turns(), 2, "-of-sources")


def _from_latents(options: Namespace, loaded: LoadedRun, given: ImageRows) -> _Results:
    """The reconstructions of some images, or with `--interpolate` the frames between them."""
    count = len(given)
    frames = options.interpolate
    interpolator = loaded.interpolator(count * max(frames or 1, 1))
    if frames is None:
        images = interpolator.reconstruct(given.pictures(), count)
        return _Results(
            images, list(map(given.where, range(count))), given.pictures(), 2, "-rebuilt"
        )
    images = interpolator.between(given.pictures(), count, frames)
    starts: list[str | None] = [given.where(x) for x in range(count - 1) for _ in range(frames)]
    return _Results(images, starts, together=frames, kind="-between")


def _write(options: Namespace, loaded: LoadedRun, results: _Results) -> None:
    """Writes the images into `--output` or the run, and prints the path of each."""
    gallery = None
    if loaded.runner.hosts.is_leader:
        events = f"{files.absolute(options.model_dir)}/samples"
        folder = files.absolute(options.output or f"{events}/step-{loaded.step:08d}{results.kind}")
        if options.input and folder in map(posixpath.dirname, input_files(options.input)):
            raise UserError(f"{folder} holds images of --input. Choose another --output.")
        if options.output:
            check_free(folder, len(results.inputs))
        gallery = Gallery(folder, events, loaded.step, results.together)
    for image, given, made_of in zip(results.images, results.inputs, results.made_of, strict=False):
        if gallery:
            path = gallery.add(image, made_of)
            print(as_json({"input": given, "output": path}) if options.json else path, flush=True)
    if gallery:
        gallery.close()


def sample_images(options: Namespace, config: Configuration, generation: Generation) -> None:
    """Generates images as PNG files, with a contact sheet of them."""
    model = config.any_model(config.vocabulary())
    if model.classifies_images:
        model.make_decoder()  # It has none, and says what to use.
    if options.prompt or options.interactive or generation != Generation(None, generation.strategy):
        raise UserError("A model of images takes no text. See --label, --num_images and --input.")
    examples = image_examples(model)
    if options.interpolate is not None:
        examples = examples.only(examples.arrays[:1])
    if not options.input and (examples.source or options.interpolate is not None):
        raise UserError("Give the images to start from as --input.")
    uses_latents = options.input and not examples.source
    if uses_latents and (options.label or options.num_images is not None or generation.strategy):
        raise UserError(
            "Reconstructing and interpolating take no --label, --num_images or --temperature."
        )
    given = examples.given_pictures([options.input], "--input") if options.input else None
    with loaded_run(options, config) as loaded:
        if given and uses_latents:
            _write(options, loaded, _from_latents(options, loaded, given))
        else:
            _write(options, loaded, _drawn(options, loaded, generation, given))
