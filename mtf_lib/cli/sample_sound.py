"""`mtf sample`, for a model of speech."""

from argparse import Namespace

from mtf_lib.cli.common import data_for, loaded_run
from mtf_lib.cli.results import results_file
from mtf_lib.cli.sample_images import check_no_image_flags
from mtf_lib.config.configuration import Configuration
from mtf_lib.data.sound.sources import recordings_in
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.system import files
from mtf_lib.system.errors import UserError


def transcribe(options: Namespace, config: Configuration, generation: Generation) -> None:
    """Writes a line with the transcript of each recording of `--input`."""
    check_no_image_flags(options)
    if options.prompt or options.interactive or options.input is None:
        raise UserError("A model of speech takes no prompt. Give it sound files as --input.")
    reading = data_for(options, config.data, [options.input]).reading()
    recordings = recordings_in(options.input, reading)
    for recording in recordings if options.output else ():
        if files.is_same_file(options.output, recording.name):
            raise UserError(f"--output would overwrite {recording.name}, which this command reads.")
    with loaded_run(options, config) as loaded:
        transcriber = loaded.transcriber(generation, len(recordings))
        with results_file(options, loaded.runner) as write:
            for recording, text in zip(
                recordings, transcriber(recordings, loaded.seed), strict=True
            ):
                record = {"input": recording.name, "output": text}
                write(as_json(record) if options.json else " ".join(text.splitlines()))
