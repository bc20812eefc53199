"""`mtf sample`, for a model that answers questions about pictures."""

from argparse import Namespace

from mtf_lib.cli.common import data_for, loaded_run
from mtf_lib.cli.results import results_file
from mtf_lib.cli.sample_images import check_no_image_flags
from mtf_lib.config.configuration import Configuration
from mtf_lib.data.examples.questions import Question, QuestionRows, read_questions
from mtf_lib.data.readers.media_tables import MediaFile
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.sampling.arrays import LONE_PREDICTION
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.system import files
from mtf_lib.system.errors import UserError


def answer(options: Namespace, config: Configuration, generation: Generation) -> None:
    """Writes a line with the likeliest answer to each question."""
    check_no_image_flags(options)
    if options.input is None or options.interactive or generation != Generation():
        raise UserError(
            "Give --input, with a table of images and questions, or with one image and a --prompt. "
            "This model takes no setting of decoding."
        )
    data = data_for(options, config.data, [options.input])
    if options.prompt:
        image = MediaFile(files.absolute(options.input))
        questions = [Question("--prompt", image, text.strip()) for text in options.prompt]
    else:
        questions = read_questions([options.input], data.reading(), answered=False)
    with loaded_run(options, config) as loaded:
        predictor = loaded.predictor(len(questions))
        examples = loaded.model.example_format.only(predictor.features)
        rows = QuestionRows(questions, examples, data.row_format(loaded.vocabulary))  # type: ignore[arg-type]
        best = (n for batch in predictor(rows) for n in batch[LONE_PREDICTION].argmax(axis=1))
        with results_file(options, loaded.runner) as write:
            for question, number in zip(questions, best, strict=True):
                asked = {"image": question.image.name, "question": question.text}
                text = examples.class_names[number]
                write(as_json({"input": asked, "output": text}) if options.json else text)
