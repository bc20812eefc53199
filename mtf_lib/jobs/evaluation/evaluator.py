"""Metrics over a whole data set."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from mtf_lib.core.variable import Variable
from mtf_lib.data.examples.speech import SpeechRows
from mtf_lib.data.pair_rows import PairRows
from mtf_lib.data.rows import Rows
from mtf_lib.data.settings import Data
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.decoding.choice import Sampling
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.jobs.evaluation.totals import Totals
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.passes import outputs_for
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.jobs.sampling.transcribing import Transcriber
from mtf_lib.jobs.steps import evaluation_step
from mtf_lib.runners.base import Runner
from mtf_lib.system.errors import UserError


class _GivenUp(Exception):
    """The caller has asked for an evaluation to end early."""


class Evaluator:
    """Evaluates whatever weights the runner holds, on `rows`, by an objective's metrics.

    Args:
        data: The shape of a step's batch, so give it `Data.in_microbatches`.
        generation: If given, pairs are also decoded, and compared with their targets.
    """

    def __init__(
        self,
        runner: Runner,
        model: BaseModel,
        vocabulary: Vocabulary,
        data: Data,
        rows: Rows,
        generation: Generation | None = None,
        objective: LoadedObjective = LoadedObjective(),
    ) -> None:
        """Builds the evaluation step, and checks that all hosts have the same `rows` to evaluate.

        `data` gives a batch's size and lengths. With `generation`, the settings of decoding, a
        model that writes text also gets a sampler, which is greedy by default.
        """
        self._runner = runner
        self._model = model
        self._vocabulary = vocabulary
        self._objective = objective.of(model)
        self._examples = objective.examples(model)
        self.rows = rows
        placement = runner.placement
        batch_size = placement.round_up("batch", data.batch_size)
        if self._objective.compares_rows and batch_size != data.batch_size:
            raise UserError(
                f"This model's figures compare the examples of a batch, so the mesh must divide "
                f"its {data.batch_size} rows."
            )
        self.step = evaluation_step(
            model, placement, batch_size, data.sequence_length, data.target_length, objective
        )
        placement.check_names(self.step.graph.dimension_names)
        runner.hosts.check_alike({"evaluation data": rows.fingerprint})
        self._sampler = None
        self._transcriber = None
        if generation and self._examples.medium == "sound":
            self._transcriber = Transcriber(runner, model, vocabulary, generation, data.batch_size)
        elif generation and self._examples.targets_are_text:
            strategy = generation.strategy or Sampling(0)
            self._sampler = Sampler(
                runner,
                model.as_token_model("decode"),
                vocabulary,
                replace(generation, strategy=strategy, truncate=data.truncate),
                data.batch_size,
                data.batch_tokens,
            )

    @property
    def variables(self) -> Mapping[str, Variable]:
        """The variables that must be on the devices before it evaluates."""
        return self.step.variables

    def prepare(self) -> None:
        """Compiles the evaluation and decoding steps, so that errors show before any training."""
        self._runner.prepare(self.step)
        for rows in self.rows.parts.values():
            if self._sampler and isinstance(rows, PairRows):
                self._sampler.prepare(pair.inputs for pair in rows.pairs())

    def _figures(self, totals: Totals) -> dict[str, Any]:
        """The metrics to report, from the `totals` of the evaluation step's outputs."""
        names = [key.removesuffix("/total") for key in self.step.outputs if key.endswith("/total")]
        means = totals.means(names)
        counts = dict.fromkeys(self._examples.count_names, totals.count("loss"))
        derived = self._objective.derived_metrics(self._model, {**means, **totals.gathered})
        return {"loss": means["loss"], **counts, **derived, **means, **totals.distinct}

    def __call__(self, give_up: Callable[[], bool] = lambda: False) -> dict[str, Any]:
        """Evaluates all the rows, and returns the metrics by name.

        `give_up` is asked between batches, and if it returns True the result is empty. Each task of
        a mixture of data sets also has its own metrics, as `task/metric`.
        """

        def check_not_given_up() -> None:
            if give_up():
                raise _GivenUp

        totals = Totals()
        by_task: dict[str, Any] = {}
        try:
            for name, rows in self.rows.parts.items():
                of_task = Totals()
                with closing(outputs_for(self._runner, self.step, rows)) as strides:
                    for batches in strides:
                        for outputs in batches:
                            of_task.add(outputs)
                            totals.add(outputs)
                        check_not_given_up()
                figures = self._figures(of_task)
                figures |= self._bits_per_byte(figures, rows)
                figures |= self._text_metrics(rows, check_not_given_up)
                by_task |= {f"{name}/{key}" if name else key: x for key, x in figures.items()}
        except _GivenUp:
            return {}
        return self._figures(totals) | by_task

    def _bits_per_byte(self, figures: Mapping[str, Any], rows: Rows) -> dict[str, float]:
        """For a language model on documents: its loss in a unit that no tokenizer changes."""
        is_language_model = getattr(self._examples, "continues_prompt", False)
        if not (is_language_model and "perplexity" in figures and rows.text_bytes):
            return {}
        bits = figures["loss"] * figures["tokens"] / math.log(2)
        return {"bits_per_byte": bits / rows.text_bytes}

    def _text_metrics(self, rows: Rows, after_a_batch: Callable[[], None]) -> dict[str, float]:
        """BLEU, ROUGE and other text metrics, from decoding the (input, target) pairs of `rows`.

        Empty without a sampler or without pairs. `after_a_batch` may raise to stop the decoding.
        """
        if not (self._sampler or self._transcriber):
            return {}
        # Its libraries take long to import.
        from mtf_lib.jobs.evaluation.text_metrics import compare_texts, compare_transcripts

        if self._transcriber and isinstance(rows, SpeechRows):
            recordings = (x.recording for x in rows.utterances)
            transcripts = list(self._transcriber(recordings, after_a_batch=after_a_batch))
            return compare_transcripts(transcripts, [x.text for x in rows.utterances])
        if self._sampler is None or not isinstance(rows, PairRows):
            return {}
        pairs = list(rows.pairs())
        prompts = [pair.inputs for pair in pairs]
        requests = self._sampler.decode(prompts, seed=0, after_a_batch=after_a_batch)
        outputs = [request.candidates()[0].text for request in requests]
        return compare_texts(outputs, [pair.targets for pair in pairs], self._vocabulary, prompts)
