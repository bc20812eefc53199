"""Continuing prompts: batching them by length, and reading on past the model's window."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from mtf_lib.core.errors import UserError, check_choice, check_count
from mtf_lib.core.progress import log, progress_bar
from mtf_lib.core.step import Step, Variable
from mtf_lib.data.vocabulary import Vocabulary
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.generation import GenerationShape, generation_step
from mtf_lib.jobs.steps import evaluation_step
from mtf_lib.models.language_model import LanguageModel
from mtf_lib.runners.base import Arrays, Runner

MAX_NEW_TOKENS = 2**20
_SHORTEST_SHAPE = 64
_BATCHES_SORTED_TOGETHER = 64


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True)
class Generation:
    """What to generate.

    Attributes:
        truncate: Which end of a prompt to cut if the model cannot read it all: 'start' or
            'end'. With 'error' such a prompt is refused.
    """

    max_new_tokens: int = 128
    sampling: Sampling = Sampling()
    truncate: str = "start"

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens, least=0, most=MAX_NEW_TOKENS)
        check_choice("truncate", self.truncate, ["start", "end", "error"])


@dataclass
class _Row:
    number: int
    prompt: list[int]
    wanted: int
    new: list[int] = field(default_factory=list)


class Sampler:
    """Samples from whatever weights the runner holds.

    A prompt's result depends on the seed and on its number, never on the others in its batch.
    """

    def __init__(
        self,
        runner: Runner,
        model: LanguageModel,
        vocabulary: Vocabulary,
        generation: Generation,
        batch_size: int,
    ) -> None:
        self._runner, self._model, self._vocabulary = runner, model, vocabulary
        self._generation, self._batch_size = generation, batch_size
        self._steps: dict[GenerationShape, Step] = {}

    @property
    def variables(self) -> Mapping[str, Variable]:
        placement = self._runner.placement
        rows, length = placement.ways("batch"), placement.ways("length")
        step = evaluation_step(self._model, placement, rows, length)
        placement.check_names(step.graph.dimension_names)
        return step.variables

    def __call__(self, prompts: Sequence[str], seed: int) -> Iterator[str]:
        """The continuation of each prompt, in order."""
        digest = hashlib.sha256(repr(prompts).encode()).hexdigest()
        self._runner.hosts.check_alike({"prompts": digest, "seed": seed})
        rows = (self._row(number, prompt) for number, prompt in enumerate(prompts))
        size = self._batch_size * _BATCHES_SORTED_TOGETHER
        height = min(self._batch_size, _power_of_two(len(prompts)))
        height = self._runner.placement.round_up("batch", height)
        cut = 0
        with progress_bar("Sampling", total=len(prompts), unit=" prompts", leave=False) as bar:
            while chunk := list(itertools.islice(rows, size)):
                cut += sum(map(self._cut_prompt, chunk))
                while unfinished := [row for row in chunk if row.wanted]:
                    self._extend(unfinished, height, seed, bar)
                for row in chunk:
                    yield self._vocabulary.continuation(row.prompt, row.new)
        if cut:
            log.warning(
                "Cut the %s of %d prompt(s) to fit the model's %d tokens. See --truncate.",
                self._generation.truncate,
                cut,
                self._model.max_length,
            )

    def _row(self, number: int, prompt: str) -> _Row:
        return _Row(number, self._vocabulary.encode(prompt), self._generation.max_new_tokens)

    def _kept(self, row: _Row) -> int:
        """How many tokens of a text that is too long to read, leaving room for new ones."""
        room = self._model.max_length
        return max(room // 2, room - max(row.wanted, 1))

    def _cut_prompt(self, row: _Row) -> bool:
        if len(row.prompt) < self._model.max_length:
            return False
        if self._generation.truncate == "error":
            raise UserError(
                f"Prompt {row.number + 1} has {len(row.prompt)} tokens, and the model reads at "
                f"most {self._model.max_length - 1}."
            )
        if self._generation.truncate == "end":
            row.prompt = row.prompt[: self._kept(row)]
        return True

    def _window(self, row: _Row) -> list[int]:
        room = self._model.max_length
        text = row.prompt[-room:] + row.new[-room:]
        if len(text) >= room:
            text = text[len(text) - self._kept(row) :]
        return [self._vocabulary.start_id, *text]

    def _budget(self, row: _Row) -> int:
        return min(row.wanted, self._model.max_length + 1 - len(self._window(row)))

    def _shape(self, rows: Sequence[_Row], height: int) -> GenerationShape:
        """Rounded up, so that few shapes are compiled."""

        def rounded(size: int) -> int:
            return min(_power_of_two(max(size, _SHORTEST_SHAPE)), self._model.max_length)

        longest = max(len(self._window(row)) for row in rows)
        return GenerationShape(height, rounded(longest), rounded(max(map(self._budget, rows))))

    def _inputs(self, rows: Sequence[_Row], shape: GenerationShape, seed: int) -> Arrays:
        prompts = np.zeros((shape.rows, shape.prompt_length), np.int32)
        columns = np.zeros((4, shape.rows), np.int32)
        for place, row in enumerate(rows):
            window = self._window(row)
            padding = shape.prompt_length - len(window)
            prompts[place, padding:] = window
            columns[:, place] = padding, self._budget(row), row.number, len(row.new)
        named = zip(("padding", "budget", "example", "generated"), columns, strict=True)
        return {"prompts": prompts, "seed": np.asarray(seed), **dict(named)}

    def _step(self, shape: GenerationShape) -> Step:
        if shape not in self._steps:
            eos_id, banned = self._vocabulary.eos_id, self._vocabulary.control_ids
            self._steps[shape] = generation_step(
                self._model,
                self._runner.placement,
                shape,
                self._generation.sampling,
                eos_id,
                banned,
            )
        return self._steps[shape]

    def _extend(self, rows: list[_Row], height: int, seed: int, bar: tqdm) -> None:
        """Generates for each row until it ends, or fills the model's window."""
        rows.sort(key=lambda row: len(self._window(row)))
        by_shape: dict[GenerationShape, list[list[_Row]]] = {}
        for first in range(0, len(rows), height):
            batch = rows[first : first + height]
            by_shape.setdefault(self._shape(batch, height), []).append(batch)
        for shape, batches in by_shape.items():
            inputs = [self._inputs(batch, shape, seed) for batch in batches]
            with self._runner.running(self._step(shape), inputs) as advance:
                for batch in batches:
                    with self._runner.hosts.deadline("sampling"):
                        (output,) = advance(1)
                    for row, ids, count in zip(
                        batch, output["tokens"], output["count"], strict=False
                    ):
                        ended = ids[count - 1] == self._vocabulary.eos_id
                        row.new += ids[: count - ended].tolist()
                        row.wanted = 0 if ended else row.wanted - int(count)
                    bar.update(sum(not row.wanted for row in batch))
