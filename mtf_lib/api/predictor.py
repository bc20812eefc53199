"""Getting outputs from Python, with a model that stays loaded."""

import functools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast, overload

from mtf_lib.api.opening import opened_run
from mtf_lib.compat.gin import PrivateBindings
from mtf_lib.config.frozen import weights_flags
from mtf_lib.data.chat.messages import Conversation, as_messages
from mtf_lib.data.chat.sources import read_template
from mtf_lib.data.examples.base import Examples
from mtf_lib.decoding.beam_search import LENGTH_PENALTY
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.jobs.sampling.classes import probabilities
from mtf_lib.jobs.sampling.requests import AlignedRequest, Generation, stop_strings
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.system.allocator import release_garbage
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError, suggest

_OF_THE_STRATEGY = "temperature", "top_k", "top_p", "beam_size", "length_penalty"
# The settings that a call may give too.
_SETTINGS = (*_OF_THE_STRATEGY, "max_new_tokens", "truncate", "stop")
_SAMPLERS_KEPT = 64


def _generation(settings: Mapping[str, Any]) -> Generation:
    """What a value for each of `_SETTINGS` asks of decoding."""
    strategy = choose_strategy(**{name: settings[name] for name in _OF_THE_STRATEGY})
    stop = stop_strings(settings["stop"])
    return Generation(settings["max_new_tokens"], strategy, settings["truncate"], stop)


def _checked_seed(run: LoadedRun, seed: int | None) -> int:
    """A call's seed, which by default is the run's."""
    seed = run.seed if seed is None else seed
    check_count("seed", seed, least=0)
    return seed


def _listed(texts: str | Iterable[str]) -> list[str]:
    """A text, or several, as a list."""
    listed = [texts] if isinstance(texts, str | bytes) else list(texts)
    for number, text in enumerate(listed, 1):
        if not isinstance(text, str):
            raise UserError(f"Text {number} must be a string, not {type(text).__name__}.")
    return listed


def _new_sampler(
    run: LoadedRun, batch_size: int, generation: Generation, is_flexible: bool
) -> Sampler:
    """A sampler with those settings, made under the run's own gin bindings."""
    with run.around_building():
        return run.interactive_sampler(generation, batch_size, is_flexible)


def _classify(sampler: Sampler, examples: Examples, text: str) -> Any:
    """The probabilities of a text's classes, or a list of each word with those of its own."""
    if not isinstance(text, str):
        raise UserError(f"The text must be a string, not {type(text).__name__}.")
    (request,) = cast(Iterable[AlignedRequest], sampler.decode([text], seed=0))
    parts = [
        (x, probabilities(logits, examples.class_names)) for x, logits in request.class_logits()
    ]
    return parts if examples.traits()["label_each"] == "word" else parts[0][1]


class Predictor:
    """Loads a run and compiles its decoding once. Calls from several threads take turns.

    It is called with texts. For a model of arrays it is called with data, and gives what
    `Trainer.predict` would.

    Args:
        batch_size: How many texts are decoded at once. A call may give any number.
        input_length: The least room for an input, in tokens. Beam search has just that, and
            compiles again for a longer one.

    The other arguments are the flags of `mtf sample`. A call may give those of decoding anew.
    """

    def __init__(
        self,
        model_dir: str | os.PathLike[str],
        *,
        checkpoint: str | int = "latest",
        gin_params: str | Sequence[str] = (),
        mesh: str | None = None,
        layout: str | None = None,
        runner: str | None = None,
        batch_size: int = 1,
        input_length: int = 128,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        beam_size: int = 1,
        length_penalty: float = LENGTH_PENALTY,
        truncate: str | None = None,
        weights: str | None = None,
        stop: str | Sequence[str] = (),
        chat_template: str | None = None,
    ) -> None:
        """Makes the model from its saved settings, starts the devices, and compiles its step.

        The settings are kept apart from the calling program's own gin bindings. The devices are
        held until `close`. `truncate` is the end to cut from a text that the model cannot hold:
        'start', 'end' or 'error'.
        """
        check_count("batch_size", batch_size)
        check_count("input_length", input_length)
        strategy = temperature, top_k, top_p, beam_size, length_penalty
        values = (*strategy, max_new_tokens, truncate, stop)
        self._settings = dict(zip(_SETTINGS, values, strict=True))
        self._usual = _generation(self._settings)
        self._input_length = input_length
        self._lock = threading.RLock()
        bindings = PrivateBindings()
        with ExitStack() as stack, bindings.active():
            flags = {"Run.mesh": mesh, "Run.layout": layout, **weights_flags(weights)}
            flags["Data.chat_template"] = read_template(chat_template) if chat_template else None
            run = stack.enter_context(
                opened_run(model_dir, checkpoint, gin_params, flags, runner, batch_size)
            )
            self._run: LoadedRun | None = run
            self._is_of_text = run.model.example_format.medium == "text"
            if self._is_of_text:
                # A user's layer may look its bindings up whenever a step is built.
                run.around_building = bindings.active
                make = functools.partial(_new_sampler, run, batch_size)
                self._samplers: Any = functools.lru_cache(_SAMPLERS_KEPT)(make)
                self._sampler(self._usual, is_flexible=False)
                if self._samplers(self._usual, True).batches_by_engine:
                    self._sampler(self._usual)
            elif run.examples.medium == "sound":
                run.runner.prepare(run.transcriber(self._usual).step)
            else:
                run.runner.prepare(run.predictor().step)
            self._cleanup = stack.pop_all()
        weakref.finalize(self, self._cleanup.close)

    @contextmanager
    def _turn(self) -> Iterator[LoadedRun]:
        """Gives the run, once no other thread is using it."""
        with self._lock:
            if self._run is None:
                raise UserError("This Predictor is closed.")
            yield self._run

    def _sampler(self, generation: Generation, is_flexible: bool = True) -> Sampler:
        """A sampler with those settings, whose steps are compiled.

        One that `is_flexible` compiles nothing for its settings. The other may be faster.
        """
        sampler = self._samplers(generation, is_flexible)
        sampler.make_ready(self._input_length)
        return sampler

    def _decode(self, run: LoadedRun, texts: list[str], seed: int, given: Any) -> list[str]:
        """The output for each text, under the settings that a call has `given`."""
        generation = self._with_settings(given)
        longest = max(map(len, run.vocabulary.encode_all(texts)), default=0)
        is_usual = generation == self._usual and longest < self._input_length
        return list(self._sampler(generation, is_flexible=not is_usual)(texts, seed))

    def _with_settings(self, given: Mapping[str, Any]) -> Generation:
        """Its own settings of decoding, with those that a call has `given` over them."""
        for name in given.keys() - set(_SETTINGS):
            raise UserError(f"'{name}' is no setting of decoding.{suggest(name, _SETTINGS)}")
        return _generation({**self._settings, **given})

    def _conversing(
        self, run: LoadedRun, messages: Any, given: Mapping[str, Any]
    ) -> tuple[Sampler, str]:
        """The sampler and the prompt for a reply. `given` has settings and template variables."""
        if not self._is_of_text:
            raise UserError("This is no model of text, so it cannot chat.")
        variables = {name: x for name, x in given.items() if name not in _SETTINGS}
        conversation = Conversation(as_messages(messages, "messages", "user"), variables=variables)
        chat = run.chat(self._with_settings({k: x for k, x in given.items() if k in _SETTINGS}))
        return self._sampler(chat.generation), chat.prompt(conversation)

    @overload
    def __call__(self, texts: str, seed: int | None = None, **settings: Any) -> str: ...
    @overload
    def __call__(self, texts: Mapping[str, Any], seed: int | None = None) -> Any: ...
    @overload
    def __call__(
        self, texts: Iterable[str], seed: int | None = None, **settings: Any
    ) -> list[str]: ...

    def __call__(self, texts: Any, seed: int | None = None, **settings: Any) -> Any:
        """The output for a text, or for each of several. The same seed gives the same samples.

        `settings`, such as `temperature` or `stop`, hold for this call. A model of arrays takes
        data such as a dict of arrays instead, and gives its predictions.
        """
        with self._turn() as run:
            seed = _checked_seed(run, seed)
            if self._is_of_text:
                outputs = self._decode(run, _listed(texts), seed, settings)
                return outputs[0] if isinstance(texts, str) else outputs
            if run.examples.medium == "sound":
                return run.transcripts(texts, self._with_settings(settings), seed)
            if settings:
                raise UserError(f"This is no model of text, so it takes no {min(settings)}.")
            return run.predict(texts)

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        seed: int | None = None,
        **variables: Any,
    ) -> str:
        """The model's reply to a list of messages, or to one text of the user's.

        `variables` are settings of decoding for this call, or else go to the chat template, as
        `tools` does.
        """
        with self._turn() as run:
            sampler, prompt = self._conversing(run, messages, variables)
            (reply,) = sampler([prompt], _checked_seed(run, seed))
            return reply

    def stream(
        self, prompt: str | Sequence[Mapping[str, Any]], seed: int | None = None, **settings: Any
    ) -> Iterator[str]:
        """The output for a text, or the reply to a list of messages, in pieces as they are made.

        Together they are what a call, or `chat`, would give. Other calls may come between them.
        """
        with self._turn() as run:
            if isinstance(prompt, str) and self._is_of_text:
                sampler = self._sampler(self._with_settings(settings))
            else:
                sampler, prompt = self._conversing(run, prompt, settings)
            return self._in_turns(sampler.stream(prompt, _checked_seed(run, seed)))

    def _in_turns(self, pieces: Iterator[str]) -> Iterator[str]:
        """Makes each piece in a turn of its own, so that a slow reader holds nobody up."""
        while True:
            with self._turn():
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece

    def probabilities(self, text: str) -> dict[str, float] | list[tuple[str, dict[str, float]]]:
        """A classifier's probability for each class of a text, the likeliest first.

        One that labels words gives a pair for each: the word, and those probabilities.
        """
        with self._turn() as run:
            examples = run.model.example_format
            if not (self._is_of_text and examples.class_names):
                raise UserError("This model does not classify texts, so it has no probabilities.")
            return _classify(self._sampler(self._usual), examples, text)

    def close(self) -> None:
        """Frees the devices' memory and the compiled step, once a running call has ended."""
        with self._lock:
            self._run = self._samplers = None
            self._cleanup.close()
        release_garbage()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
