"""Decoding requests with the engine, in which each leaves as soon as it is done."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from mtf_lib.core.variable import Variable
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.decoding.choice import Sampling
from mtf_lib.engine.base import Engine
from mtf_lib.engine.choice import EngineMaker
from mtf_lib.engine.rows import Row, Token
from mtf_lib.jobs.sampling.growing_text import GrowingText
from mtf_lib.jobs.sampling.requests import Generation, Request
from mtf_lib.jobs.sampling.shortfalls import Shortfalls
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.jobs.steps import parameter_count, power_of_two
from mtf_lib.runners.base import Runner

# With fewer weights, a step is so short that going back to the host after each one costs too much.
_LEAST_PARAMETERS = 10**7


def engine_is_faster(runner: Runner, variables: Mapping[str, Variable]) -> bool:
    """Whether the engine beats a loop on the devices. That has been measured only on CPUs."""
    return runner.device_kind == "cpu" and parameter_count(variables) >= _LEAST_PARAMETERS


def row_for(request: Request, seed: int, **more: Any) -> Row:
    """The engine's row for a request's next decoding. `more` are further fields of it."""
    window = request.window()
    return Row(
        [request.vocabulary.start_id] if request.has_source else window,
        request.budget(),
        cast(Sampling, request.generation.strategy),
        seed=seed,
        example=request.number,
        generated_before=request.generated,
        end_ids=request.end_ids,
        also_allowed=next(iter(request.generation.end_ids), None),
        source=window if request.has_source else (),
        **more,
    )


def hand_over(row: Row, request: Request) -> None:
    """Gives a request the output of its finished row."""
    if row.output:
        tokens = np.array([token.id for token in row.output])
        request.take({"tokens": tokens, "count": np.asarray(len(tokens))})


def _watching_for_stops(request: Request) -> Callable[[Token], bool]:
    """An `on_token` that ends a row at the first of its request's stop strings."""
    text = GrowingText(request)
    return lambda token: text.add(token.id)


class GrowingEngine:
    """An engine, which a larger one replaces if a text is too long for it."""

    def __init__(self, maker: EngineMaker) -> None:
        self.maker = maker
        self._engine = maker.any()
        self.batches_rows = self._engine.batches_rows
        self._growing = threading.Lock()

    def holding(self, length: int) -> Engine:
        """An engine for rows of up to that many tokens."""
        with self._growing:
            if min(length, self.maker.model.max_length) > self._engine.length:
                settings = replace(self.maker.settings, length=power_of_two(length))
                self._engine = replace(self.maker, settings=settings).any()
            return self._engine

    def for_requests(self, requests: Iterable[Request]) -> Engine:
        """An engine that can decode all of these."""
        parts = [(len(x.window()), x.budget(), x.has_source) for x in requests]
        return self.holding(max(max(a, b) if apart else a + b for a, b, apart in parts))


class EngineSampler(Sampler):
    """A sampler that compiles nothing for its own settings, so many can share `engines`.

    Args:
        keeps_cache: The weights never change, so what one call has read may serve the next.
    """

    def __init__(
        self,
        engines: GrowingEngine,
        vocabulary: Vocabulary,
        generation: Generation,
        keeps_cache: bool = False,
        batch_tokens: int | None = None,
    ) -> None:
        maker = engines.maker
        rows = maker.settings.slots
        super().__init__(maker.runner, maker.model, vocabulary, generation, rows, batch_tokens)
        self._engines = engines
        self._keeps_cache = keeps_cache
        self.batches_by_engine = engines.batches_rows

    def prepare(self, prompts: Iterable[str]) -> None:
        """Compiles the engine's steps."""
        self.make_ready(0)

    def make_ready(self, prompt_length: int) -> None:
        """Compiles the steps of an engine for prompts of up to that many tokens."""
        self._engines.holding(prompt_length).make_ready()

    def _extend(self, requests: list[Request], rows: int, seed: int) -> Iterator[Sequence[Request]]:
        """Decodes the requests, and yields those that are done after each step."""
        engine = self._engines.for_requests(requests)
        request_of = {}
        # The longest outputs start first, so that few rows are left to run alone at the end.
        for request in sorted(requests, key=lambda request: -request.budget()):
            row = row_for(request, seed)
            if self._generation.stop:
                row.on_token = _watching_for_stops(request)
            request_of[row] = request
        try:
            for done in engine.finish(list(request_of)):
                for row in done:
                    hand_over(row, request_of[row])
                if done:
                    yield [request_of[row] for row in done]
        finally:
            if not self._keeps_cache:
                engine.step()  # Any rows that an error has left behind are dropped first.
                engine.forget()

    def stream(self, prompt: str, seed: int) -> Iterator[str]:
        """The output for a prompt, in pieces, as its tokens come."""
        request = self._request(0, prompt)
        text = GrowingText(request)
        while request.wanted:
            row = row_for(request, seed)
            seen = 0
            for _ in self._engines.for_requests([request]).finish([row]):
                # Steps that other threads have run may have added several tokens.
                new = row.output[seen:]
                seen += len(new)
                if any(text.add(token.id) for token in new):
                    row.cancel()
                    break
                if piece := text.take():
                    yield piece
            hand_over(row, request)
        if piece := text.rest():
            yield piece
        shortfalls = Shortfalls(self._vocabulary)
        shortfalls.add(request)
        shortfalls.warn(self._model, self._generation.truncate)


class FasterSampler(EngineSampler):
    """Uses the loop for one batch of different prompts, and otherwise the engine.

    The engine gains where a new row can take the place of a finished one, or rows share a prompt.
    """

    _has_used_engine = False

    def _extend(self, requests: list[Request], rows: int, seed: int) -> Iterator[Sequence[Request]]:
        has_repeats = len({tuple(request.window()) for request in requests}) < len(requests)
        self._has_used_engine |= has_repeats or len(requests) > rows
        extend = EngineSampler._extend if self._has_used_engine else Sampler._extend  # noqa: SLF001
        return extend(self, requests, rows, seed)
