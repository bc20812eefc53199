"""Decoding a stream of prompts, in batches of like length."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from mtf_lib.core.step import Step
from mtf_lib.core.variable import Variable
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.decoding.rules import GenerationShape, TokenRules
from mtf_lib.decoding.steps import decoding_step
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.jobs.sampling.requests import Generation, Request, request_class, token_rules
from mtf_lib.jobs.sampling.shortfalls import Shortfalls
from mtf_lib.jobs.steps import model_variables, power_of_two
from mtf_lib.runners.base import Arrays, Runner
from mtf_lib.system.progress import progress_bar

_SHORTEST_SHAPE = 32
_BATCHES_SORTED_TOGETHER = 64


class Sampler:
    """Decodes text with whatever weights the runner holds.

    A prompt's result depends on the seed and on its number, never on the others in its batch.
    A batch has up to `batch_size` prompts, and fewer where those would pass `batch_tokens`.

    Attributes:
        around_building: Gives a context in which each new step is built.
        batches_by_engine: Its steps serve any settings and any lengths, for all rows at once.
    """

    batches_by_engine = False

    def __init__(
        self,
        runner: Runner,
        model: TokenModel,
        vocabulary: Vocabulary,
        generation: Generation,
        batch_size: int,
        batch_tokens: int | None = None,
    ) -> None:
        """Fills in the model's defaults for `generation`. Steps are built later, for each shape.

        A batch has up to `batch_size` prompts, and fewer where those would pass `batch_tokens`.
        """
        self._runner = runner
        self._model = model
        self._vocabulary = vocabulary
        self._generation = generation.for_model(model)
        self._batch_size = batch_size
        self._batch_tokens = batch_tokens
        assert self._generation.strategy
        self._strategy = self._generation.strategy
        self._request_class = request_class(model, self._strategy)
        self._steps: dict[GenerationShape, Step] = {}
        self._prompt_lengths: set[int] = set()
        self.around_building: Callable[[], AbstractContextManager[object]] = nullcontext

    @functools.cached_property
    def variables(self) -> Mapping[str, Variable]:
        """The variables that must be on the devices before it decodes."""
        return model_variables(self._model, self._runner.placement)

    @functools.cached_property
    def _rules(self) -> TokenRules:
        return token_rules(self._vocabulary, self._generation)

    def make_ready(self, prompt_length: int) -> None:
        """Readies it for prompts of up to that many tokens, if it can be readied without them."""

    def stream(self, prompt: str, seed: int) -> Iterator[str]:
        """The output for a prompt, in pieces. This sampler's loop gives it all as one."""
        yield from filter(None, self([prompt], seed))

    def __call__(self, prompts: Iterable[str], seed: int) -> Iterator[str]:
        """The best output for each prompt, in order."""
        return (request.candidates()[0].text for request in self.decode(prompts, seed))

    def prepare(self, prompts: Iterable[str]) -> None:
        """Compiles the steps that `decode` will begin these prompts with."""
        requests = itertools.starmap(self._request, enumerate(prompts))
        rows = 0
        while chunk := self._next_chunk(requests, 0):
            rows = rows or self._batch_rows(len(chunk))
            for shape in self._batches([request for request in chunk if request.wanted], rows):
                self._runner.prepare(self._step(shape))

    def expect(self, prompt: str) -> None:
        """Lets the runner compile the step for a lone prompt while it restores the weights."""
        request = self._request(0, prompt)
        if request.wanted:
            shape = self._shape([request], self._batch_rows(1))
            self._runner.expect(self._step(shape))

    def decode(
        self,
        prompts: Iterable[str],
        seed: int,
        total: int | None = None,
        after_a_batch: Callable[[], None] = lambda: None,
        first_number: int = 0,
    ) -> Iterator[Request]:
        """Generates for each prompt, and yields its finished `Request`, with the outputs, in order.

        Args:
            total: The number of prompts, for the progress bar, if `prompts` has no length.
            after_a_batch: Is called after each batch, and may raise to stop the decoding.
            first_number: The index of the first prompt. An index and `seed` decide a prompt's
                random draws, so a later call can go on counting to get new ones.
        """
        total = len(prompts) if isinstance(prompts, Sized) else total
        requests = itertools.starmap(self._request, enumerate(prompts, first_number))
        shortfalls = Shortfalls(self._vocabulary)
        rows = 0
        with progress_bar("Decoding", total=total, unit=" prompts", leave=False) as bar:
            while chunk := self._next_chunk(requests, seed):
                rows = rows or self._batch_rows(len(chunk))
                while waiting := [request for request in chunk if request.wanted]:
                    for batch in self._extend(waiting, rows, seed):
                        bar.update(sum(not request.wanted for request in batch))
                        after_a_batch()
                for request in chunk:
                    shortfalls.add(request)
                yield from chunk
        shortfalls.warn(self._model, self._generation.truncate)

    def _request(self, number: int, text: str) -> Request:
        """The object that tracks the decoding of the prompt `text`, whose index is `number`."""
        return self._request_class(number, text, self._model, self._vocabulary, self._generation)

    def _next_chunk(self, requests: Iterator[Request], seed: int) -> list[Request]:
        """The next requests to sort into batches, once all hosts are known to have the same."""
        chunk = list(itertools.islice(requests, self._batch_size * _BATCHES_SORTED_TOGETHER))
        digest = hashlib.sha256(repr([request.text for request in chunk]).encode()).hexdigest()
        self._runner.hosts.check_alike({"prompts": digest, "seed": seed})
        return chunk

    def _batch_rows(self, prompts: int) -> int:
        """The batch size for that many prompts: the least that is needed and splits evenly."""
        rows = min(self._batch_size, power_of_two(prompts))
        return self._runner.placement.round_up("batch", rows)

    def _shape(self, batch: Sequence[Request], rows: int) -> GenerationShape:
        """The batch size, prompt length and output length of the step that will decode `batch`.

        So that few steps are compiled, lengths are rounded up, and a prompt length that has been
        used also serves prompts down to half as long.
        """
        max_length = self._model.max_length
        longest = max(_SHORTEST_SHAPE, *(len(request.window()) for request in batch))
        unit = max(power_of_two(longest) // 16, _SHORTEST_SHAPE)
        reusable = (x for x in self._prompt_lengths if longest <= x < 2 * longest)
        length = min(min(reusable, default=-(-longest // unit) * unit), max_length)
        self._prompt_lengths.add(length)
        if self._model.depends_on_padding:
            length = max_length
        budget = power_of_two(max(_SHORTEST_SHAPE, *(request.budget() for request in batch)))
        new_tokens = min(budget, max_length, self._generation.max_new_tokens or max_length)
        return GenerationShape(rows, length, new_tokens)

    def _inputs(self, batch: Sequence[Request], shape: GenerationShape, seed: int) -> Arrays:
        """A decoding step's inputs for some requests: their prompts, padded on the left.

        For each row, `budget` is the most tokens to generate (0 in unused rows). `example`, the
        prompt's index, and `generated`, its output's length so far, decide its random draws.
        """
        names = "padding", "budget", "example", "generated"
        inputs = {name: np.zeros(shape.rows, np.int32) for name in names}
        prompts = np.zeros((shape.rows, shape.prompt_length), np.int32)
        for row, request in enumerate(batch):
            window = request.window()
            padding = shape.prompt_length - len(window)
            prompts[row, padding:] = window
            inputs["padding"][row] = padding
            inputs["budget"][row] = request.budget()
            inputs["example"][row] = request.number
            inputs["generated"][row] = request.generated
        return {"prompts": prompts, "seed": np.asarray(seed), **inputs}

    def _step(self, shape: GenerationShape) -> Step:
        """The decoding step of those sizes, which is built only once."""
        if shape not in self._steps:
            with self.around_building():
                self._steps[shape] = decoding_step(
                    self._model, self._runner.placement, shape, self._strategy, self._rules
                )
        return self._steps[shape]

    def _outputs(self, step: Step, inputs: Sequence[Arrays]) -> Iterator[Arrays]:
        """Runs a step on each batch of `inputs` in turn."""
        with self._runner.running(step, inputs) as advance:
            for _ in inputs:
                with self._runner.hosts.deadline("decoding"):
                    (output,) = advance(1)
                yield output

    def _rows_within_limit(self, rows: int, longest: int) -> int:
        """`rows`, halved until that many prompts of `longest` tokens are within `batch_tokens`."""
        while self._batch_tokens and rows > 1 and rows * longest > self._batch_tokens:
            rows //= 2
        return self._runner.placement.round_up("batch", rows)

    def _batches(
        self, requests: list[Request], most_rows: int
    ) -> dict[GenerationShape, list[list[Request]]]:
        """Sorts requests into batches of like length, and those by the shape of their step."""
        requests = sorted(requests, key=lambda request: -len(request.window()))
        by_shape: dict[GenerationShape, list[list[Request]]] = {}
        first = 0
        while first < len(requests):
            rows = self._rows_within_limit(most_rows, len(requests[first].window()))
            batch = requests[first : first + rows]
            by_shape.setdefault(self._shape(batch, rows), []).append(batch)
            first += rows
        return by_shape

    def _extend(self, requests: list[Request], rows: int, seed: int) -> Iterator[Sequence[Request]]:
        """Runs one decoding step for each request, in batches of up to `rows`, and yields each.

        The requests keep their new tokens. A step stops at a text's end, at its limit of tokens, or
        at the model's maximum length.
        """
        for shape, batches in self._batches(requests, rows).items():
            inputs = [self._inputs(batch, shape, seed) for batch in batches]
            outputs = self._outputs(self._step(shape), inputs)
            for batch, output in zip(batches, outputs, strict=True):
                for row, request in enumerate(batch):
                    request.take({name: value[row] for name, value in output.items()})
                yield batch


class InteractiveSampler(Sampler):
    """A sampler for prompts that come a few at a time. It keeps one step ready to run.

    Only a prompt that needs more room than `make_ready` gave it makes a new one.
    """

    _ready = GenerationShape(0, 0, 0)

    def make_ready(self, prompt_length: int) -> None:
        """Compiles and loads the decoding step for prompts of up to `prompt_length` tokens.

        It runs the step on an empty batch, so that the first real prompt need not wait.
        """
        max_length = self._model.max_length
        length = max_length if self._model.depends_on_padding else min(prompt_length, max_length)
        if length <= self._ready.prompt_length:
            return
        new_tokens = self._generation.new_tokens(self._model.example_format, length)
        new_tokens = min(max(new_tokens, 1), max_length)
        self._ready = GenerationShape(self._batch_rows(0), length, new_tokens)
        self._runner.call(self._step(self._ready), self._inputs([], self._ready, 0))

    def _batch_rows(self, prompts: int) -> int:
        """Always a whole batch, however few the prompts."""
        return self._runner.placement.round_up("batch", self._batch_size)

    def _shape(self, batch: Sequence[Request], rows: int) -> GenerationShape:
        """The sizes of the step that is ready, or of a new one if a prompt is too long."""
        longest = max(len(request.window()) for request in batch)
        if longest > self._ready.prompt_length:
            self.make_ready(power_of_two(longest))
        return self._ready

    def _outputs(self, step: Step, inputs: Sequence[Arrays]) -> Iterator[Arrays]:
        """Runs a step on each batch of `inputs`, and leaves it loaded for the next call."""
        return (self._runner.call(step, batch) for batch in inputs)
