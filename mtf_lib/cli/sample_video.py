"""`mtf sample`, for a model of video."""

import posixpath
from argparse import Namespace
from typing import Any

import numpy as np

from mtf_lib.cli.common import loaded_run
from mtf_lib.config.configuration import Configuration
from mtf_lib.data.images.pictures import SHEET, as_gif, as_png, contact_sheet
from mtf_lib.data.readers.sources import input_files
from mtf_lib.data.video.clips import FRAMES
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.sampling.clips import ClipSampler
from mtf_lib.jobs.sampling.gallery import check_replaceable
from mtf_lib.jobs.sampling.images import MAX_IMAGES
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.system import files
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_ON_THE_SHEET = 16


def continue_clips(options: Namespace, config: Configuration, generation: Generation) -> None:
    """Writes each clip of `--input` with its predicted frames as a GIF, and prints its path."""
    is_misused = options.prompt or options.interactive or options.label or options.interpolate
    if is_misused or generation != Generation() or options.input is None:
        raise UserError(
            "A model of video takes the clips to continue as --input, and of the settings of "
            "sampling only --num_images and --seed."
        )
    model: Any = config.any_model(config.vocabulary())
    rows = model.example_format.beginnings(model.example_format.clips_in([options.input]))
    count = len(rows) if options.num_images is None else options.num_images
    check_count("--num_images", count, most=MAX_IMAGES)
    with loaded_run(options, config) as loaded:
        sampler = ClipSampler(loaded.runner, model, min(loaded.microbatch.batch_size, count))
        loaded.load(sampler.step.variables)
        usual = f"{options.model_dir}/samples/step-{loaded.step:08d}"
        folder = files.absolute(options.output or usual)
        if folder in map(posixpath.dirname, input_files(options.input)):
            raise UserError(f"{folder} holds clips of --input. Choose another --output.")
        names = [f"{number:06d}.gif" for number in range(count)]
        for name in sorted({SHEET, *names} & set(files.list_folder(folder))):
            check_replaceable(f"{folder}/{name}")
        shown: list[np.ndarray] = []
        for number, clip in enumerate(sampler(rows, count, loaded.seed)):
            if not loaded.runner.hosts.is_leader:
                continue
            frames = clip.pop(FRAMES)
            path = f"{folder}/{names[number]}"
            files.make_folder(folder)
            files.write_atomically(path, as_gif(frames))
            shown += list(frames) if number < _ON_THE_SHEET else []
            record = {"input": rows.where(number % len(rows)), "output": path}
            record |= {name: x.tolist() for name, x in clip.items()}
            print(as_json(record) if options.json else path, flush=True)
        if shown:
            files.write_atomically(f"{folder}/{SHEET}", as_png(contact_sheet(shown, len(frames))))
            log.info("%s/%s has a row of frames for each of the first clips", folder, SHEET)
