"""Decoding a stream of prompts, in batches of like length."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from mtf_lib.core.step import Step
from mtf_lib.core.variable import Variable
from mtf_lib.data.token_ids import LostCharacters, warn_of_lost_characters
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.decoding.rules import GenerationShape
from mtf_lib.decoding.steps import check_decodes, decoding_step
from mtf_lib.jobs.sampling.requests import Generation, Request, request_class, token_rules
from mtf_lib.jobs.steps import model_variables, power_of_two
from mtf_lib.models.form import Kind
from mtf_lib.models.transformer import Transformer
from mtf_lib.runners.base import Arrays, Runner
from mtf_lib.system.progress import log, progress_bar

_SHORTEST_SHAPE = 32
_BATCHES_SORTED_TOGETHER = 64


class Sampler:
    """Decodes with whatever weights the runner holds.

    A prompt's result depends on the seed and on its number, never on the others in its batch.
    A batch has up to `batch_size` prompts, and fewer where those would pass `batch_tokens`.
    """

    def __init__(
        self,
        runner: Runner,
        model: Transformer,
        vocabulary: Vocabulary,
        generation: Generation,
        batch_size: int,
        batch_tokens: int | None = None,
    ) -> None:
        self._runner, self._model, self._vocabulary = runner, model, vocabulary
        self._generation, self._batch_size = generation.for_model(model), batch_size
        self._batch_tokens = batch_tokens
        assert self._generation.strategy
        self._strategy = self._generation.strategy
        check_decodes(model, self._strategy)
        self._steps: dict[GenerationShape, Step] = {}
        self._lengths: set[int] = set()
        self.around_building: Callable[[], AbstractContextManager[object]] = nullcontext

    @functools.cached_property
    def variables(self) -> Mapping[str, Variable]:
        return model_variables(self._model, self._runner.placement)

    def __call__(self, prompts: Iterable[str], seed: int) -> Iterator[str]:
        """The best output for each prompt, in order."""
        return (request.candidates()[0].text for request in self.decode(prompts, seed))

    def prepare(self, prompts: Iterable[str]) -> None:
        """Compiles the steps that `decode` will begin these prompts with."""
        requests, height = itertools.starmap(self._request, enumerate(prompts)), 0
        while chunk := self._next_chunk(requests, 0):
            height = height or self._height(len(chunk))
            for shape in self._batches([request for request in chunk if request.wanted], height):
                self._runner.prepare(self._step(shape))

    def decode(
        self,
        prompts: Iterable[str],
        seed: int,
        total: int | None = None,
        after_a_batch: Callable[[], None] = lambda: None,
        first_number: int = 0,
    ) -> Iterator[Request]:
        """Each prompt's request, once it is done, in order. `total` is how many there are."""
        total = len(prompts) if isinstance(prompts, Sized) else total
        requests = itertools.starmap(self._request, enumerate(prompts, first_number))
        cut = unfinished = cramped = unknown = height = 0
        lost = LostCharacters(self._vocabulary)
        with progress_bar("Decoding", total=total, unit=" prompts", leave=False) as bar:
            while chunk := self._next_chunk(requests, seed):
                height = height or self._height(len(chunk))
                while waiting := [request for request in chunk if request.wanted]:
                    for batch in self._extend(waiting, height, seed):
                        bar.update(sum(not request.wanted for request in batch))
                        after_a_batch()
                cut += sum(request.cut for request in chunk)
                unfinished += sum(request.unfinished for request in chunk)
                cramped += sum(request.cramped for request in chunk)
                unknown += sum(request.unknown for request in chunk)
                for request in chunk:
                    lost.add(request.text)
                yield from chunk
        warn_of_lost_characters(lost.counts, "the prompts")
        if unknown:
            log.warning("%d token(s) of the prompts are unknown to the vocabulary.", unknown)
        if cut:
            log.warning(
                "Cut the %s of %d prompt(s) to fit the model's %d tokens. See --truncate.",
                *(self._generation.truncate, cut, self._model.max_length),
            )
        if cramped:
            log.warning(
                "%d output(s) filled the model's %d tokens before their end.",
                *(cramped, self._model.max_length),
            )
        if unfinished and self._model.form.kind is not Kind.CONTINUED:
            log.warning(
                "%d output(s) reached the limit before their end. See --max_new_tokens.", unfinished
            )

    def _request(self, number: int, text: str) -> Request:
        make = request_class(self._model, self._generation)
        return make(number, text, self._model, self._vocabulary, self._generation)

    def _next_chunk(self, requests: Iterator[Request], seed: int) -> list[Request]:
        chunk = list(itertools.islice(requests, self._batch_size * _BATCHES_SORTED_TOGETHER))
        digest = hashlib.sha256(repr([request.text for request in chunk]).encode()).hexdigest()
        self._runner.hosts.check_alike({"prompts": digest, "seed": seed})
        return chunk

    def _height(self, prompts: int) -> int:
        return self._runner.placement.round_up(
            "batch", min(self._batch_size, power_of_two(prompts))
        )

    def _shape(self, batch: Sequence[Request], height: int) -> GenerationShape:
        """So that few are compiled, a shape also serves prompts of half its length."""
        most = self._model.max_length
        longest = max(_SHORTEST_SHAPE, *(len(request.window()) for request in batch))
        unit = max(power_of_two(longest) // 16, _SHORTEST_SHAPE)
        known = (x for x in self._lengths if longest <= x < 2 * longest)
        length = min(min(known, default=-(-longest // unit) * unit), most)
        self._lengths.add(length)
        budget = power_of_two(max(_SHORTEST_SHAPE, *(request.budget() for request in batch)))
        new_tokens = min(budget, most, self._generation.max_new_tokens or most)
        return GenerationShape(
            height, most if self._model.depends_on_padding else length, new_tokens
        )

    def _inputs(self, batch: Sequence[Request], shape: GenerationShape, seed: int) -> Arrays:
        prompts = np.zeros((shape.rows, shape.prompt_length), np.int32)
        columns = np.zeros((4, shape.rows), np.int32)
        for place, request in enumerate(batch):
            window = request.window()
            padding = shape.prompt_length - len(window)
            prompts[place, padding:] = window
            columns[:, place] = padding, request.budget(), request.number, request.generated
        named = zip(("padding", "budget", "example", "generated"), columns, strict=True)
        return {"prompts": prompts, "seed": np.asarray(seed), **dict(named)}

    def _step(self, shape: GenerationShape) -> Step:
        if shape not in self._steps:
            placement, rules = self._runner.placement, token_rules(self._vocabulary)
            with self.around_building():
                self._steps[shape] = decoding_step(
                    self._model, placement, shape, self._strategy, rules
                )
        return self._steps[shape]

    def _outputs(self, step: Step, inputs: Sequence[Arrays]) -> Iterator[Arrays]:
        with self._runner.running(step, inputs) as advance:
            for _ in inputs:
                with self._runner.hosts.deadline("decoding"):
                    (output,) = advance(1)
                yield output

    def _fitting(self, height: int, longest: int) -> int:
        """`height`, halved until that many prompts are within `batch_tokens`, if they can be."""
        while self._batch_tokens and height > 1 and height * longest > self._batch_tokens:
            height //= 2
        return self._runner.placement.round_up("batch", height)

    def _batches(
        self, requests: list[Request], height: int
    ) -> dict[GenerationShape, list[list[Request]]]:
        """Batches of like length, by the shape of their step."""
        requests = sorted(requests, key=lambda request: -len(request.window()))
        by_shape: dict[GenerationShape, list[list[Request]]] = {}
        first = 0
        while first < len(requests):
            rows = self._fitting(height, len(requests[first].window()))
            batch = requests[first : first + rows]
            by_shape.setdefault(self._shape(batch, rows), []).append(batch)
            first += rows
        return by_shape

    def _extend(
        self, requests: list[Request], height: int, seed: int
    ) -> Iterator[Sequence[Request]]:
        """Generates for each request until it ends, or fills the model's window."""
        for shape, batches in self._batches(requests, height).items():
            inputs = [self._inputs(batch, shape, seed) for batch in batches]
            for batch, output in zip(
                batches, self._outputs(self._step(shape), inputs), strict=True
            ):
                for place, request in enumerate(batch):
                    request.take({name: value[place] for name, value in output.items()})
                yield batch


class SteadySampler(Sampler):
    """For prompts that come a few at a time. It keeps one step ready to run.

    Only a prompt that needs more room than `make_ready` gave it makes a new one.
    """

    _ready = GenerationShape(0, 0, 0)

    def make_ready(self, prompt_length: int) -> None:
        """Compiles and loads the step, by running it on nothing."""
        most = self._model.max_length
        length = most if self._model.depends_on_padding else min(prompt_length, most)
        new_tokens = self._generation.new_tokens(self._model.form.kind, length)
        self._ready = GenerationShape(self._height(0), length, min(max(new_tokens, 1), most))
        self._runner.call(self._step(self._ready), self._inputs([], self._ready, 0))

    def _height(self, prompts: int) -> int:
        return self._runner.placement.round_up("batch", self._batch_size)

    def _shape(self, batch: Sequence[Request], height: int) -> GenerationShape:
        longest = max(len(request.window()) for request in batch)
        if longest > self._ready.prompt_length:
            self.make_ready(power_of_two(longest))
        return self._ready

    def _outputs(self, step: Step, inputs: Sequence[Arrays]) -> Iterator[Arrays]:
        return (self._runner.call(step, batch) for batch in inputs)
