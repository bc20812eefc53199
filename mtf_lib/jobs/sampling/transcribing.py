"""Writing down what is said in recordings."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_lib.data.examples.speech import SpeechExamples
from mtf_lib.data.sound.recordings import Recording, in_pieces
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.decoding.beam_search import BeamSearch
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import GenerationShape
from mtf_lib.decoding.steps import decoding_step
from mtf_lib.jobs.sampling.requests import Generation, token_rules
from mtf_lib.runners.base import Runner
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


class Transcriber:
    """Transcribes with whatever weights the runner holds. By default it is greedy.

    A recording that is longer than the model reads at once is transcribed in pieces.
    """

    def __init__(
        self,
        runner: Runner,
        model: Any,
        vocabulary: Vocabulary,
        generation: Generation,
        batch_size: int,
    ) -> None:
        self._runner = runner
        self._vocabulary = vocabulary
        self._examples: SpeechExamples = model.example_format
        self._prompt = [vocabulary.start_id, *self._examples.prompt_ids]
        room = model.max_length - len(self._examples.prompt_ids)
        new_tokens = room if generation.max_new_tokens is None else generation.max_new_tokens
        check_count("max_new_tokens", new_tokens, most=room)
        strategy = generation.strategy or Sampling(0)
        if isinstance(strategy, BeamSearch) and strategy.n_best > 1:
            raise UserError("A recording gets one transcript, so it takes no n_best.")
        if generation.stop:
            raise UserError("A transcript is written whole, so it takes no stop.")
        rows = runner.placement.round_up("batch", batch_size)
        self._shape = GenerationShape(rows, len(self._prompt), new_tokens)
        rules = token_rules(vocabulary)
        rules = replace(rules, banned=(*rules.banned, *model.banned_ids))
        self.step = decoding_step(model, runner.placement, self._shape, strategy, rules)

    def _ids(self, pieces: list[np.ndarray], first: int, seed: int) -> Iterator[list[int]]:
        """The tokens of a batch of pieces. `first` numbers the first, for its random draws."""
        rows = self._shape.rows
        is_real = np.arange(rows) < len(pieces)
        offered = self._examples.sound_batch(rows, dict(enumerate(pieces))) | {
            "seed": np.asarray(seed),
            "example": first + np.arange(rows),
            "prompts": np.tile(self._prompt, (rows, 1)),
            "padding": np.zeros(rows, np.int32),
            "generated": np.zeros(rows, np.int32),
            "budget": is_real * self._shape.new_tokens,
        }
        with self._runner.hosts.deadline("decoding"):
            output = self._runner.call(self.step, {k: offered[k] for k in self.step.inputs})
        for row, tokens in enumerate(output["tokens"][: len(pieces)]):
            if "count" not in output:
                yield tokens[tokens >= 0].tolist()
                continue
            *ids, last = tokens.ravel()[: output["count"][row].item()].tolist()
            is_ended = last in self._vocabulary.end_ids
            self._cut_short += not is_ended
            yield ids if is_ended else [*ids, last]

    def __call__(
        self,
        recordings: Iterable[Recording],
        seed: int = 0,
        after_a_batch: Callable[[], None] = lambda: None,
    ) -> Iterator[str]:
        """The transcript of each recording, in order."""
        most = self._examples.spectrum.max_samples
        pieces = (
            (number, piece)
            for number, recording in enumerate(recordings)
            for piece in in_pieces(recording.read(), most)
        )

        def numbered_texts() -> Iterator[tuple[int, str]]:
            for first in itertools.count(0, self._shape.rows):
                batch = list(itertools.islice(pieces, self._shape.rows))
                if not batch:
                    return
                outputs = self._ids([samples for _, samples in batch], first, seed)
                for (number, _), ids in zip(batch, outputs, strict=True):
                    yield number, self._vocabulary.decode(ids).strip()
                after_a_batch()

        self._cut_short = 0
        for _, texts in itertools.groupby(numbered_texts(), operator.itemgetter(0)):
            yield " ".join(text for _, text in texts if text)
        if self._cut_short:
            log.warning(
                "%d transcript(s) were cut off at %d tokens.",
                self._cut_short,
                self._shape.new_tokens,
            )
