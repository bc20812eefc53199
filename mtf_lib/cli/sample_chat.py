"""The conversations of `mtf sample --chat`, and their replies."""

from argparse import Namespace
from collections.abc import Iterator, Sequence

from mtf_lib.cli.typed import typed_lines
from mtf_lib.data.chat.messages import ASSISTANT, Conversation, Message
from mtf_lib.data.readers.formats import conversations_in
from mtf_lib.data.reading import Reading
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.jobs.sampling.requests import Generation, Request
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

Answered = Iterator[tuple[Conversation, Request]]

_FIRST_ROOM = 256


def _opening(system: str | None) -> list[Message]:
    """The messages that come before the user's: that of `--system`, if it is given."""
    return [] if system is None else [{"role": "system", "content": system}]


def given_conversations(options: Namespace, reading: Reading) -> list[Conversation]:
    """The conversations of `--prompt` or `--input`. One with a system message keeps its own."""
    if options.input:
        conversations = list(conversations_in(files.absolute(options.input), reading))
    elif options.prompt or options.interactive:
        conversations = [
            Conversation([{"role": "user", "content": prompt}], f"Prompt {number}")
            for number, prompt in enumerate(options.prompt or [], 1)
        ]
    else:
        raise UserError("--chat needs --prompt, --input or --interactive.")
    return [
        x.with_messages([*_opening(options.system), *x.messages])
        if x.messages[0]["role"] != "system"
        else x
        for x in conversations
    ]


def replies(
    run: LoadedRun, generation: Generation, conversations: Sequence[Conversation]
) -> Answered:
    """Each conversation, with the finished request for its reply."""
    chat = run.chat(generation)
    prompts = list(map(chat.prompt, conversations))
    requests = run.sampler(chat.generation).decode(prompts, run.seed)
    # The requests come first, so that they are read to their end, where they give any warnings.
    return ((x, request) for request, x in zip(requests, conversations, strict=True))


def replies_to_typed(run: LoadedRun, generation: Generation, system: str | None) -> Answered:
    """The conversation after each typed line, with the finished request for its reply."""
    chat = run.chat(generation)
    sampler = run.interactive_sampler(chat.generation, batch_size=1)
    sampler.make_ready(_FIRST_ROOM)
    history = _opening(system)
    for number, line in enumerate(typed_lines()):
        conversation = Conversation([*history, {"role": "user", "content": line}])
        try:
            (request,) = sampler.decode([chat.prompt(conversation)], run.seed, first_number=number)
        except UserError as error:
            log.error("Error: %s", error)
            continue
        reply = {"role": ASSISTANT, "content": request.candidates()[0].text}
        history = [*conversation.messages, reply]
        yield conversation, request
