"""The texts of one request while the engine makes them, and the parts in which they come."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

from mtf_lib.engine.rows import Token
from mtf_lib.jobs.sampling.engine_sampler import hand_over, row_for
from mtf_lib.jobs.sampling.growing_text import GrowingText
from mtf_lib.jobs.sampling.requests import Request
from mtf_lib.serving.bodies import GenerationBody
from mtf_lib.serving.errors import ApiError
from mtf_lib.system.progress import log

Json = dict[str, Any]

# The most log-probabilities in one answer. Each takes some hundred bytes on the way.
MAX_SCORES = 2**20


class Part(NamedTuple):
    """What is new in the text of that `number`.

    Attributes:
        offsets: Where in the output each of the `tokens` begins, in characters.
        finish_reason: Only its last part has one.
    """

    number: int
    text: str
    tokens: Sequence[Token]
    offsets: Sequence[int]
    is_first: bool
    finish_reason: str | None = None


class Choice:
    """One of a request's texts. Its row calls it in the engine's thread.

    Attributes:
        on_part: Is given each part, or for a text that is not streamed the only one.
        first_token_time: When its first token came, by `time.monotonic`.
    """

    def __init__(self, request: Request, body: GenerationBody, seed: int, **scoring: Any) -> None:
        self.request = request
        self.row = row_for(request, seed, on_token=self._on_token, on_done=self._on_done, **scoring)
        if body.ignore_eos:
            self.row.end_ids = ()
        self.on_part: Callable[[Part], None] = lambda _: None
        self.first_token_time: float | None = None
        self._streams = body.stream
        self._text = GrowingText(request)
        self._offsets: list[int] = []
        self._sent = 0
        self._has_stop = False

    @property
    def prompt_ids(self) -> Sequence[int]:
        """The ids that the model has read of the prompt."""
        return self.row.source or self.row.prompt

    def _send(self, text: str, finish_reason: str | None = None) -> None:
        """Hands on some text, with the tokens since the last part."""
        new = slice(self._sent, None)
        tokens, offsets = self.row.output[new], self._offsets[new]
        self.on_part(
            Part(self.request.number, text, tokens, offsets, not self._sent, finish_reason)
        )
        self._sent += len(tokens)

    def _on_token(self, token: Token) -> bool:
        self.first_token_time = self.first_token_time or time.monotonic()
        self._offsets.append(self._text.length)
        self._has_stop = self._text.add(token.id)
        if self._streams and not self._has_stop and (text := self._text.take()):
            self._send(text)
        return self._has_stop

    def _on_done(self) -> None:
        row = self.row
        has_ended = self._has_stop or (row.output and row.output[-1].id in row.end_ids)
        try:
            hand_over(row, self.request)
            rest = self._text.rest()
        except Exception as error:  # Its client must not be left waiting.
            log.error("Error: An output cannot be turned into text: %r", error)
            row.failure, rest = error, ""
        self._send(rest, "stop" if has_ended else "length")

    @property
    def most_scores(self) -> int:
        """How many log-probabilities it may come to have."""
        row = self.row
        tokens = row.budget + len(row.prompt) * row.scores_prompt
        return 0 if row.rivals is None else tokens * (row.rivals + 1)


class Answer(ABC):
    """The answer to a request. A subclass writes its parts in the form of one endpoint.

    Attributes:
        kinds: The `object` of a whole answer, and that of a chunk.
    """

    id_prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]

    def __init__(self, model_name: str, body: GenerationBody, choices: Sequence[Choice]) -> None:
        scores = sum(choice.most_scores for choice in choices)
        if scores > MAX_SCORES:
            message = f"That may be {scores:,} log-probabilities, and the limit is {MAX_SCORES:,}."
            raise ApiError(message, "logprobs")
        self.body = body
        self.choices = choices
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._parts: asyncio.Queue[Part] = asyncio.Queue()

    @abstractmethod
    def whole_choice(self, part: Part) -> Json:
        """The entry of `choices` for a text that has come as one part."""

    @abstractmethod
    def streamed_choices(self, part: Part) -> Iterator[Json]:
        """The entry of `choices` for each chunk that a part makes."""

    def listen(self) -> None:
        """Has the choices send their parts to the running event loop."""
        loop, parts = asyncio.get_running_loop(), self._parts

        def on_part(part: Part) -> None:
            with suppress(RuntimeError):  # The server has been stopped by force.
                loop.call_soon_threadsafe(parts.put_nowait, part)

        for choice in self.choices:
            choice.on_part = on_part

    def cancel(self) -> None:
        """Frees the slots of any texts that are not done."""
        for choice in self.choices:
            choice.row.cancel()

    async def parts(self) -> AsyncIterator[Part]:
        """The parts of all its texts, as they come."""
        open_texts = len(self.choices)
        while open_texts:
            part = await self._parts.get()
            if self.choices[part.number].row.failure:
                raise ApiError("Decoding has failed. The server's log says why.", status=500)
            open_texts -= part.finish_reason is not None
            yield part

    @property
    def usage(self) -> Json:
        """The tokens that were read and written. A prompt counts once, whatever `n` is."""
        firsts = self.choices[:: self.body.n]
        prompt = sum(len(choice.prompt_ids) for choice in firsts)
        completion = sum(len(choice.row.output) for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(x.row.reused for x in firsts)},
        }

    def token_ids(self, part: Part) -> Json:
        """The fields of a choice that `return_token_ids` asks for."""
        if not self.body.return_token_ids:
            return {}
        prompt = {"prompt_token_ids": list(self.choices[part.number].prompt_ids)}
        return {"token_ids": [token.id for token in part.tokens]} | (
            prompt if part.is_first else {}
        )

    def whole(self, parts: Sequence[Part]) -> Json:
        """The body of a response, from the one part of each text."""
        choices = [self.whole_choice(part) for part in sorted(parts, key=lambda part: part.number)]
        return {**self._head, "object": self.kinds[0], "choices": choices, "usage": self.usage}

    async def chunks(self) -> AsyncIterator[Json]:
        """The events of a streamed response."""
        has_usage = self.body.stream_options.include_usage
        head = {**self._head, "object": self.kinds[1]} | ({"usage": None} if has_usage else {})
        async for part in self.parts():
            for choice in self.streamed_choices(part):
                yield head | {"choices": [choice]}
        if has_usage:
            yield head | {"choices": [], "usage": self.usage}
