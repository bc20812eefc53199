"""`mtf sample`."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator

from mtf_lib.cli.common import chat_flags, configure, data_for, loaded_run, pair_flags, trained_run
from mtf_lib.cli.results import results_file
from mtf_lib.cli.sample_answers import answer
from mtf_lib.cli.sample_arrays import predict
from mtf_lib.cli.sample_chat import given_conversations, replies, replies_to_typed
from mtf_lib.cli.sample_images import check_no_image_flags, sample_images
from mtf_lib.cli.sample_sound import transcribe
from mtf_lib.cli.sample_video import continue_clips
from mtf_lib.cli.typed import typed_lines
from mtf_lib.config.configuration import Configuration
from mtf_lib.data.chat.template import ChatTemplate
from mtf_lib.data.readers.formats import holds_records, prompts_in
from mtf_lib.data.reading import Notes, Reading
from mtf_lib.data.settings import Data
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.sampling.requests import Generation, Request, stop_strings
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.system import files, text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_TYPED_LENGTH = 128


def _prompts(options: Namespace, reading: Reading) -> tuple[Iterable[str], int | None]:
    """The prompts of `--prompt` or `--input`, and for a file how many there are.

    `reading` has the file's encoding and fields. A file is read through first, to find errors
    before any work, but a pipe can be read only once.
    """
    if options.input is None:
        return options.prompt or [""], None
    path = files.absolute(options.input)
    if files.is_pipe(path):
        if holds_records(path):
            raise UserError(f"{path} is not a regular file. Save it to one first.")
        return prompts_in(path, reading), None
    notes = Notes()
    return prompts_in(path, reading, notes), sum(1 for _ in prompts_in(path, reading, notes))


def _decode_typed(sampler: Sampler, seed: int) -> Iterator[Request]:
    """Decodes each line that is typed, until the end of the input."""
    sampler.make_ready(_TYPED_LENGTH)
    for number, prompt in enumerate(typed_lines()):
        try:
            yield from sampler.decode([prompt], seed, first_number=number)
        except UserError as error:
            log.error("Error: %s", error)


def _lines(options: Namespace, request: Request, given: object, prefix: str = "") -> list[str]:
    """The lines of output for a finished request, whose input was `given` like that.

    The `prefix` stands before an output that is printed for a person to read.
    """
    candidates = request.candidates()
    if options.json:
        record: dict[str, object] = {"input": given, "output": candidates[0].text}
        if candidates[0].score is not None:
            record["score"] = candidates[0].score
        if options.n_best > 1:
            record["n_best"] = [{"output": x.text, "score": x.score} for x in candidates]
        return [as_json(record)]
    if options.input is None:
        return [prefix + x.text for x in candidates]
    texts = [x.text for x in candidates] + [""] * (options.n_best - len(candidates))
    return [x.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r") for x in texts]


def _chat(options: Namespace, config: Configuration, data: Data, generation: Generation) -> None:
    """Writes a model's reply to each prompt or conversation."""
    conversations = given_conversations(options, data.reading())
    ChatTemplate(config.vocabulary())  # If there is none, say so before the devices start.
    with loaded_run(options, config, data) as loaded:
        if options.interactive:
            answered = replies_to_typed(loaded, generation, options.system)
        else:
            answered = replies(loaded, generation, conversations)
        with results_file(options, loaded.runner) as write:
            for conversation, request in answered:
                given = conversation.texts[-1] if options.prompt else conversation.messages
                for line in _lines(options, request, given):
                    write(line)


def _sample_text(options: Namespace, config: Configuration, generation: Generation) -> None:
    """Writes a model's output for each prompt."""
    check_no_image_flags(options)
    data = data_for(options, config.data, options.input and [options.input])
    if sum(map(bool, (options.prompt, options.input, options.interactive))) > 1:
        raise UserError("Give only one of --prompt, --input and --interactive.")
    for number, prompt in enumerate(options.prompt or [], 1):
        text_files.check_text("--prompt", prompt, number)
    if options.chat:
        _chat(options, config, data, generation)
        return
    if options.system is not None or options.chat_template:
        raise UserError("--system and --chat_template are for --chat.")
    prompts, total = _prompts(options, data.reading())
    with loaded_run(options, config, data) as loaded:
        if options.interactive:
            requests = _decode_typed(loaded.interactive_sampler(generation, 1), loaded.seed)
        else:
            sampler = loaded.unloaded_sampler(generation)
            if options.prompt and len(options.prompt) == 1:
                sampler.expect(*options.prompt)
            loaded.load(loaded.model_variables)
            requests = sampler.decode(prompts, loaded.seed, total)
        continues = loaded.model.as_token_model("sample").example_format.continues_prompt
        with results_file(options, loaded.runner) as write:
            for request in requests:
                prefix = request.text if continues else ""
                for line in _lines(options, request, request.text, prefix):
                    write(line)


def refuse_policy(*_: object) -> None:
    """A policy has a command of its own."""
    raise UserError("This model acts in an environment. To see it do so, use mtf play.")


_BY_MEDIUM: dict[str, Callable[[Namespace, Configuration, Generation], None]] = {
    "text": _sample_text,
    "images": sample_images,
    "arrays": predict,
    "sound": transcribe,
    "video": continue_clips,
    "questions": answer,
    "episodes": refuse_policy,
}


def run(options: Namespace) -> None:
    """Gets outputs from a run: texts, images or arrays, as its model gives them."""
    names = "temperature", "top_k", "top_p", "beam_size", "length_penalty", "n_best"
    strategy = choose_strategy(**{name: getattr(options, name) for name in names})
    generation = Generation(
        options.max_new_tokens, strategy, options.truncate, stop_strings(options.stop)
    )
    if options.interactive and options.coordinator:
        raise UserError("--interactive reads one keyboard, so it works on one host.")
    model_dir = trained_run(options)
    config = configure(
        options, pair_flags(options) | chat_flags(options) | {"Data.truncate": None}, model_dir
    )
    medium = config.any_model(config.vocabulary()).example_format.medium
    if medium != "text" and (options.chat or options.stop):
        raise UserError("--chat and --stop are for a model of text.")
    _BY_MEDIUM[medium](options, config, generation)
