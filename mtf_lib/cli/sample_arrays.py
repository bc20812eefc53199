"""`mtf sample`, for the models that are not of text."""

from argparse import Namespace

from mtf_lib.cli.common import loaded_run
from mtf_lib.cli.results import results_file
from mtf_lib.config.configuration import Configuration
from mtf_lib.data.arrays import npz_rows
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.sampling.gallery import Gallery, check_free
from mtf_lib.jobs.sampling.images import MAX_IMAGES, class_numbers
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.system import files
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError

_DEFAULT_IMAGES = 16


def check_no_image_flags(options: Namespace) -> None:
    """Refuses the flags that only a model of images takes."""
    if options.label or options.num_images is not None:
        raise UserError("--label and --num_images are for an ImageTransformer.")


def _gallery(options: Namespace, step: int, count: int) -> Gallery:
    """A writer of `count` images sampled at training step `step`, into `--output` or the run."""
    events = f"{files.absolute(options.model_dir)}/samples"
    folder = files.absolute(options.output or f"{events}/step-{step:08d}")
    if options.output:
        check_free(folder, count)
    return Gallery(folder, events, step)


def sample_images(options: Namespace, config: Configuration, generation: Generation) -> None:
    """Generates images as PNG files, and prints the path of each."""
    model = config.any_model(config.vocabulary())
    model.make_decoder()  # A classifier has none, and says what to use.
    has_text = options.prompt or options.input or options.interactive
    if has_text or generation != Generation(None, generation.strategy):
        raise UserError("An ImageTransformer takes no text. See --label and --num_images.")
    count = options.num_images
    count = max(_DEFAULT_IMAGES, len(options.label)) if count is None else count
    check_count("--num_images", count, most=MAX_IMAGES)
    names = model.example_format.class_names
    classes = class_numbers(names, options.label, count)
    with loaded_run(options, config) as loaded:
        sampler = loaded.image_sampler(generation.strategy, count)
        assert loaded.checkpoint
        leads = loaded.runner.hosts.is_leader
        gallery = _gallery(options, loaded.checkpoint.step, count) if leads else None
        for number, values in enumerate(sampler(classes, loaded.seed)):
            if gallery:
                label = names[classes[number]] if names else None
                path = gallery.add(number, values)
                line = as_json({"input": label, "output": path}) if options.json else path
                print(line, flush=True)
        if gallery:
            gallery.close()


def predict(options: Namespace, config: Configuration, generation: Generation) -> None:
    """Writes what a model of arrays predicts for each example of `--input`, as a line of JSON."""
    check_no_image_flags(options)
    if generation != Generation() or options.prompt or options.interactive:
        raise UserError("A model of arrays takes no prompt, and no setting of decoding.")
    if options.input is None:
        name = type(config.any_model(config.vocabulary())).__name__
        raise UserError(f"{name} is a model of arrays, so give it --input FILE.npz.")
    with loaded_run(options, config) as loaded:
        predictor = loaded.predictor()
        rows = npz_rows([options.input], predictor.features)
        with results_file(options, loaded.runner) as write:
            for results in predictor(rows):
                for values in zip(*(x.tolist() for x in results.values()), strict=True):
                    write(as_json(dict(zip(results, values, strict=True))))
