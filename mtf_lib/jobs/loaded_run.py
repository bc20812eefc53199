"""A run's model on the devices: the one way to evaluate it, and to get outputs from it."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.step import Step, building
from mtf_lib.core.variable import Variable
from mtf_lib.data.chat.template import ChatTemplate
from mtf_lib.data.examples.base import Examples
from mtf_lib.data.features import Example, Feature, HostBatch
from mtf_lib.data.in_memory import as_text
from mtf_lib.data.listed_rows import ListedRows
from mtf_lib.data.readers.sources import Source
from mtf_lib.data.rows import Rows
from mtf_lib.data.settings import Data
from mtf_lib.data.sound.recordings import as_recording
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.decoding.beam_search import LENGTH_PENALTY
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.steps import Strategy, choose_strategy
from mtf_lib.engine.choice import EngineMaker, EngineSettings
from mtf_lib.engine.paged import CPU_CHUNK
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.interfaces.objective import Frozen, Objective
from mtf_lib.jobs.evaluation.evaluator import Evaluator
from mtf_lib.jobs.evaluation.on_policy import OnPolicyEvaluator
from mtf_lib.jobs.evaluation.scoring import Scorer
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.passes import outputs_for
from mtf_lib.jobs.run_weights import RunWeights
from mtf_lib.jobs.sampling.arrays import LONE_PREDICTION, ArrayPredictor
from mtf_lib.jobs.sampling.chat import Chat
from mtf_lib.jobs.sampling.choosing import text_sampler
from mtf_lib.jobs.sampling.drawn_batch import SampledIds, SampledText, batch_of_pairs
from mtf_lib.jobs.sampling.images import ImageSampler, Interpolator
from mtf_lib.jobs.sampling.requests import Generation, stop_strings, token_rules
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.jobs.sampling.transcribing import Transcriber
from mtf_lib.jobs.steps import batch_inputs, model_variables, power_of_two
from mtf_lib.runners.base import Runner

T = TypeVar("T")
# A text, or under the vocabulary 'ids' a row of token ids.
Text = str | Sequence[int]
AnyEvaluator = Evaluator | OnPolicyEvaluator


class LoadedRun(RunWeights):
    """A model with its weights on the devices. Callbacks and objectives on policy are given one.

    Args:
        data: The shape of a training batch, and how to read data.
        microbatches: Work outside training takes one of this many parts of a batch at a time.
        find_checkpoints: Gives the checkpoints to take weights from, in the order to try them.
            None if the runner holds the weights already, as it does in training.
    """

    model: BaseModel

    def __init__(
        self,
        runner: Runner,
        model: BaseModel,
        vocabulary: Vocabulary,
        data: Data,
        *,
        microbatches: int = 1,
        seed: int = 0,
        objective: LoadedObjective = LoadedObjective(),
        find_checkpoints: Callable[[], Sequence[Checkpoint]] | None = None,
    ) -> None:
        """Joins a model with its runner. Steps are built, and weights loaded, only when needed."""
        super().__init__(runner, model, vocabulary, objective, find_checkpoints)
        self.microbatch = data.in_microbatches(microbatches)
        self.seed = seed
        self._data = data
        self._built: dict[Hashable, Any] = {}
        # In training, the step at which it is to end.
        self.total_steps: int | None = None
        # Gives a context in which each step of decoding is built.
        self.around_building: Callable[[], AbstractContextManager[object]] = nullcontext

    # The jobs that run on those weights.

    def built_once(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` gave when this `key` was first asked for, so that it compiles only once."""
        if key not in self._built:
            self._built[key] = build()
        return self._built[key]

    @property
    def objective(self) -> Objective:
        """What the model is trained and evaluated by."""
        return self._objective.of(self.model)

    @property
    def examples(self) -> Examples:
        """How the objective's data is read."""
        return self._objective.examples(self.model)

    def evaluator(self, rows: Rows, generation: Generation | None = None) -> AnyEvaluator:
        """A new evaluator of `rows`. Its weights are still to be loaded or restored."""
        objective = self._objective.of(self.model)
        if objective.evaluates_on_policy:
            return OnPolicyEvaluator(self, objective, rows)
        settings = self.microbatch, rows, generation, self._objective
        return Evaluator(self.runner, self.model, self.vocabulary, *settings)

    def scorer(self, source: Source) -> Scorer:
        """An iterable of each target's log-probability, for the (input, target) pairs of `source`.

        The weights that it needs are loaded.
        """
        model = self.model.as_token_model("score pairs of texts")
        scorer = Scorer(self.runner, model, self.vocabulary, source, self.microbatch)
        self.load(scorer.step.variables)
        return scorer

    def engine_maker(self, settings: EngineSettings) -> EngineMaker:
        """What makes an engine of those sizes for this model."""
        model = self.model.as_token_model("generate text")
        rules = token_rules(self.vocabulary)
        return EngineMaker(
            self.runner, model, rules, settings, around_building=self.around_building
        )

    def unloaded_sampler(self, generation: Generation) -> Sampler:
        """A sampler of text, in batches. Its weights are still to be loaded or restored."""
        return text_sampler(self, generation, self.microbatch.batch_size)

    @functools.cached_property
    def model_variables(self) -> Mapping[str, Variable]:
        """The variables that the model needs outside training."""
        return model_variables(self.model, self.runner.placement)

    @functools.cached_property
    def variables_of_evaluation(self) -> Mapping[str, Variable]:
        """Those, or for an objective that is evaluated in its own way, the ones that it reads."""
        if self.objective.evaluates_as_usual:
            return self.model_variables
        return model_variables(self.model, self.runner.placement, self._objective)

    def sampler(self, generation: Generation) -> Sampler:
        """A sampler of text, in batches, with its weights loaded."""
        sampler = self.unloaded_sampler(generation)
        self.load(self.model_variables)
        return sampler

    def interactive_sampler(
        self, generation: Generation, batch_size: int, is_flexible: bool = False
    ) -> Sampler:
        """A sampler for a few prompts at a time, with its weights loaded, which must not change.

        One that `is_flexible` streams, and compiles nothing for its settings, wherever it can.
        """
        self.model.as_token_model("do this, which is for models of text")
        sampler = text_sampler(
            self,
            generation,
            batch_size,
            is_interactive=True,
            is_flexible=is_flexible,
            keeps_cache=True,
        )
        self.load(self.model_variables)
        return sampler

    def chat(self, generation: Generation) -> Chat:
        """What turns conversations into prompts, for replies with these settings of decoding."""
        return Chat(self.model.as_token_model("chat"), self.chat_template, generation)

    @functools.cached_property
    def chat_template(self) -> ChatTemplate:
        """The run's chat template. It is an error if it has none."""
        return ChatTemplate(self.vocabulary)

    def fixed_sampler(
        self, prompt_length: int, new_tokens: int, temperature: float, is_chat: bool
    ) -> Sampler:
        """A sampler whose steps are all compiled, for the weights that are on the devices.

        With `is_chat`, an output also ends with its turn.
        """
        generation = Generation(new_tokens, Sampling(temperature))
        if is_chat:
            generation = generation.for_replies(self.chat_template)

        def build() -> Sampler:
            rows = self.microbatch.batch_size
            # Each round of training makes its cache anew, so that is no larger than it must be.
            length = power_of_two(prompt_length + new_tokens)
            chunk_size = min(power_of_two(prompt_length), CPU_CHUNK)
            engine = EngineSettings(rows, length, chunk_size=chunk_size)
            sampler = text_sampler(self, generation, rows, is_interactive=True, engine=engine)
            sampler.make_ready(prompt_length)
            return sampler

        return self.built_once((generation, prompt_length), build)

    def for_each_text(
        self, fn: Callable[[Batch, Frozen], mtf.Tensor], examples: Sequence[Example], length: int
    ) -> np.ndarray:
        """Computes `fn(batch, frozen)`, a tensor of [batch], with one of `examples` in each row.

        Rows have `length` tokens. The weights of the frozen models that it uses are loaded.
        """
        placement = self.runner.placement.without("length")
        features = self.model.example_format.features(length)

        def build() -> Step:
            with building(placement, self.model.weight_settings) as graph:
                rows = placement.round_up("batch", self.microbatch.batch_size)
                batch = batch_inputs(graph, features, rows)
                result = fn(batch, self._objective.frozen_models(self.model, graph))
                return graph.finish("scoring", {"result": result})

        step = self.built_once((fn, length), build)
        self._restore_frozen(step.variables)
        rows = ListedRows(examples, {x.name: length for x in features}, packed=False)
        batches = itertools.chain.from_iterable(outputs_for(self.runner, step, rows))
        return np.concatenate([batch["result"] for batch in batches])[: len(examples)]

    def image_sampler(self, strategy: Strategy | None, count: int) -> ImageSampler:
        """A sampler whose batch suits `count` images, with its weights loaded."""
        rows = min(self.microbatch.batch_size, count)
        sampler = self.built_once(
            ("images", strategy, rows),
            lambda: ImageSampler(self.runner, self.model, strategy, rows),
        )
        self.load(sampler.step.variables)
        return sampler

    def interpolator(self, count: int) -> Interpolator:
        """What reconstructs and interpolates about `count` images, with its weights loaded."""
        rows = min(self.microbatch.batch_size, count)
        interpolator = self.built_once(
            ("latents", rows), lambda: Interpolator(self.runner, self.model, rows)
        )
        self.load(interpolator.step.variables)
        return interpolator

    def transcriber(self, generation: Generation, count: int | None = None) -> Transcriber:
        """What transcribes recordings, in batches that suit `count`, with its weights loaded."""
        rows = min(self.microbatch.batch_size, count or self.microbatch.batch_size)
        transcriber = self.built_once(
            ("transcripts", generation, rows),
            lambda: Transcriber(self.runner, self.model, self.vocabulary, generation, rows),
        )
        self.load(transcriber.step.variables)
        return transcriber

    def computed(
        self, fn: Callable[[Batch], Batch], features: Sequence[Feature], arrays: HostBatch
    ) -> HostBatch:
        """Computes `fn(batch)` for one batch of `arrays`, whose rows are as `features` say.

        Its tensors each have `batch` first. It uses the weights that are on the devices.
        """
        count = len(arrays[features[0].name])
        rows = self.runner.placement.round_up("batch", count)

        def build() -> Step:
            with building(self.runner.placement, self.model.weight_settings) as graph:
                return graph.finish("acting", fn(batch_inputs(graph, features, rows)))

        step = self.built_once((fn, rows), build)
        inputs = {x.name: np.asarray(arrays[x.name], x.dtype) for x in features}
        if rows > count:
            inputs = {k: np.resize(x, (rows, *x.shape[1:])) for k, x in inputs.items()}
        return {name: x[:count] for name, x in self.runner.call(step, inputs).items()}

    def predictor(self, count: int | None = None) -> ArrayPredictor:
        """What runs the model's `predict`, for up to `count` examples, with its weights loaded."""
        rows = min(self.microbatch.batch_size, count or self.microbatch.batch_size)
        predictor = self.built_once(
            ("predict", rows),
            lambda: ArrayPredictor(self.runner, self.model, rows, self._objective),
        )
        self.load(predictor.step.variables)
        return predictor

    # The same, for a program's own data.

    def evaluate(self, data: Any) -> dict[str, Any]:
        """The objective's metrics over some data: a dict, a `tf.data.Dataset` or paths."""
        rows = self._data.given_rows(data, self.vocabulary, self.examples)
        evaluator = self.built_once("evaluate", lambda: self.evaluator(rows))
        evaluator.rows = rows
        self.load(evaluator.variables)
        return evaluator()

    def predict(self, data: Any) -> Any:
        """What the `predict` of a `Model` gives, for every example of some data.

        A model of speech takes a recording or a list of them, and gives their transcripts.
        """
        if self.examples.medium == "sound":
            return self.transcripts(data, Generation(), self.seed)
        predictor = self.predictor()
        examples = self.model.example_format.only(predictor.features)
        batches = list(predictor(self._data.given_rows(data, self.vocabulary, examples)))
        results = {name: np.concatenate([x[name] for x in batches]) for name in batches[0]}
        return results[LONE_PREDICTION] if predictor.is_lone else results

    def transcripts(self, sounds: Any, generation: Generation, seed: int) -> Any:
        """The transcript of a recording, or those of a list of them."""
        listed = sounds if isinstance(sounds, list | tuple) else [sounds]
        recordings = [as_recording(x, f"Recording {n}") for n, x in enumerate(listed, 1)]
        texts = list(self.transcriber(generation)(recordings, seed))
        return texts if listed is sounds else texts[0]

    def _as_texts(self, values: Iterable[Text], what: str) -> list[str]:
        """Each text or row of token ids as a string. `what` names them in errors: "Prompt 3"."""
        return [as_text(x, self.vocabulary, f"{what} {n}") for n, x in enumerate(values, 1)]

    def sample(
        self,
        prompts: str | Iterable[Text],
        max_new_tokens: int | None = None,
        *,
        seed: int | None = None,
        truncate: str | None = None,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        beam_size: int = 1,
        length_penalty: float = LENGTH_PENALTY,
        stop: str | Sequence[str] = (),
    ) -> Any:
        """Generates text for a prompt, or for each of several. A prompt of token ids gives ids.

        `truncate` is the end to cut from a prompt that is too long: 'start', 'end' or 'error'. Each
        output also has `token_ids`, the ids as they were generated, for `make_batch`.
        """
        strategy = choose_strategy(temperature, top_k, top_p, beam_size, length_penalty)
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        texts = self._as_texts(listed, "Prompt")
        sampler = self.sampler(Generation(max_new_tokens, strategy, truncate, stop_strings(stop)))
        requests = sampler.decode(texts, self.seed if seed is None else seed)
        outputs = []
        for prompt, request in zip(listed, requests, strict=True):
            best = request.candidates()[0]
            is_text = isinstance(prompt, str | bytes)
            output = (
                SampledText(best.text) if is_text else SampledIds(self.vocabulary.encode(best.text))
            )
            output.token_ids = best.ids
            outputs.append(output)
        return outputs[0] if isinstance(prompts, str) else outputs

    def make_batch(self, prompts: Sequence[Text], outputs: Sequence[Text]) -> HostBatch:
        """A training batch whose row i has the input `prompts[i]`, and the target `outputs[i]`."""
        return batch_of_pairs(
            self._as_texts(prompts, "Prompt"),
            self._as_texts(outputs, "Output"),
            [getattr(output, "token_ids", None) for output in outputs],
            self.model.as_token_model("make a batch of texts").example_format,
            self._data.row_format(self.vocabulary),
            self._data.batch_size,
        )
