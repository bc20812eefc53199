"""Getting outputs from Python, with a model that stays loaded."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, cast, overload

from mtf_lib.api.opening import opened_run
from mtf_lib.compat.gin import PrivateBindings
from mtf_lib.config.frozen import weights_flags
from mtf_lib.data.chat.messages import Conversation, as_messages
from mtf_lib.data.chat.sources import read_template
from mtf_lib.data.examples.base import Examples
from mtf_lib.decoding.beam_search import LENGTH_PENALTY
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.jobs.sampling.classes import probabilities
from mtf_lib.jobs.sampling.requests import AlignedRequest, Generation, stop_strings
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.system.allocator import release_garbage
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError


def _decode(sampler: Sampler, texts: str | Iterable[str], seed: int) -> str | list[str]:
    """The output for a text, or for each of several."""
    listed = [texts] if isinstance(texts, str | bytes) else list(texts)
    for number, text in enumerate(listed, 1):
        if not isinstance(text, str):
            raise UserError(f"Text {number} must be a string, not {type(text).__name__}.")
    outputs = list(sampler(listed, seed))
    return outputs[0] if isinstance(texts, str) else outputs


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
        input_length: The room for an input, in tokens. A longer one compiles again, with more.

    The other arguments are the flags of `mtf sample`.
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
        held until `close`. The step decodes `batch_size` texts of up to `input_length` tokens, and
        a longer one compiles another. `truncate` is the end to cut from a text that the model
        cannot hold: 'start', 'end' or 'error'.
        """
        check_count("batch_size", batch_size)
        check_count("input_length", input_length)
        strategy = choose_strategy(temperature, top_k, top_p, beam_size, length_penalty)
        bindings = PrivateBindings()
        with ExitStack() as stack, bindings.active():
            flags = {"Run.mesh": mesh, "Run.layout": layout, **weights_flags(weights)}
            flags["Data.chat_template"] = read_template(chat_template) if chat_template else None
            run = stack.enter_context(
                opened_run(model_dir, checkpoint, gin_params, flags, runner, batch_size)
            )
            model = run.model
            self._seed = run.seed
            self._lock = threading.Lock()
            self._reply: Callable[[Conversation, int], str] | None = None
            self._answer: Callable[[Any, int], Any] | None
            self._classify: Callable[[str], Any] | None = None
            if model.example_format.medium == "text":
                generation = Generation(max_new_tokens, strategy, truncate, stop_strings(stop))

                @functools.cache
                def ready_sampler(generation: Generation) -> Sampler:
                    """A sampler with those settings, whose step is compiled."""
                    sampler = run.interactive_sampler(generation, batch_size)
                    sampler.make_ready(input_length)
                    # A user's layer may look its bindings up whenever a step is built.
                    sampler.around_building = bindings.active
                    return sampler

                def reply(conversation: Conversation, seed: int) -> str:
                    chat = run.chat(generation)
                    with bindings.active():
                        sampler = ready_sampler(chat.generation)
                    (text,) = sampler([chat.prompt(conversation)], seed)
                    return text

                sampler = ready_sampler(generation)
                self._answer = functools.partial(_decode, sampler)
                self._reply = reply
                if model.example_format.class_names:
                    self._classify = functools.partial(_classify, sampler, model.example_format)
            else:
                run.runner.prepare(run.predictor().step)
                self._answer = lambda given, _: run.predict(given)
            self._cleanup = stack.pop_all()
        weakref.finalize(self, self._cleanup.close)

    @overload
    def __call__(self, texts: str, seed: int | None = None) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, texts: Mapping[str, Any], seed: int | None = None) -> Any: ...
    @overload
    def __call__(self, texts: Iterable[str], seed: int | None = None) -> list[str]: ...

    def __call__(self, texts: Any, seed: int | None = None) -> Any:
        """The output for a text, or for each of several. The same seed gives the same samples.

        A model of arrays takes data such as a dict of arrays instead, and gives its predictions.
        """
        seed = self._seed if seed is None else seed
        check_count("seed", seed, least=0)
        with self._lock:
            if self._answer is None:
                raise UserError("This Predictor is closed.")
            return self._answer(texts, seed)

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        seed: int | None = None,
        **variables: Any,
    ) -> str:
        """The model's reply to a list of messages, or to one text of the user's.

        `variables` go to the chat template, such as `tools`.
        """
        seed = self._seed if seed is None else seed
        check_count("seed", seed, least=0)
        conversation = Conversation(as_messages(messages, "messages", "user"), variables=variables)
        with self._lock:
            if self._answer is None:
                raise UserError("This Predictor is closed.")
            if self._reply is None:
                raise UserError("This is no model of text, so it cannot chat.")
            return self._reply(conversation, seed)

    def probabilities(self, text: str) -> dict[str, float] | list[tuple[str, dict[str, float]]]:
        """A classifier's probability for each class of a text, the likeliest first.

        One that labels words gives a pair for each: the word, and those probabilities.
        """
        with self._lock:
            if self._answer is None:
                raise UserError("This Predictor is closed.")
            if self._classify is None:
                raise UserError("This model does not classify texts, so it has no probabilities.")
            return self._classify(text)

    def close(self) -> None:
        """Frees the devices' memory and the compiled step, once a running call has ended."""
        with self._lock:
            self._answer = self._classify = self._reply = None
            self._cleanup.close()
        release_garbage()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
