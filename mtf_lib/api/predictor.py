"""Decoding from Python, with a model that stays loaded."""

import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import overload

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.cluster.settings import Cluster
from mtf_lib.compat.gin import PrivateBindings
from mtf_lib.config.configuration import Configuration
from mtf_lib.decoding.beam_search import LENGTH_PENALTY
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.jobs.restoring import restore_first
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import SteadySampler
from mtf_lib.runners.choice import started
from mtf_lib.system import files
from mtf_lib.system.allocator import release_garbage
from mtf_lib.system.checks import as_list, check_count
from mtf_lib.system.errors import UserError


class Predictor:
    """Loads a run and compiles its decoding once. Calls from several threads take turns.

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
    ) -> None:
        check_count("batch_size", batch_size)
        check_count("input_length", input_length)
        strategy = choose_strategy(temperature, top_k, top_p, beam_size, length_penalty)
        folder = files.absolute(os.fspath(model_dir))
        choices = candidates(folder, str(checkpoint))
        bindings = PrivateBindings()
        with ExitStack() as stack, bindings.active():
            flags = {"Run.mesh": mesh, "Run.layout": layout}
            config = Configuration((), as_list("gin_params", gin_params), flags, base=folder)
            vocabulary = config.vocabulary()
            model = config.model(vocabulary)
            generation = Generation(max_new_tokens, strategy, truncate).for_model(
                model, config.data.truncate
            )
            self._seed, self._turn = config.run.seed, threading.Lock()
            devices = stack.enter_context(started(runner, config.mesh, config.placement, Cluster()))
            sampler = SteadySampler(devices, model, vocabulary, generation, batch_size)
            restore_first(devices, choices, sampler.variables, vocabulary)
            sampler.make_ready(input_length)
            # A user's layer may look its bindings up whenever a step is built.
            sampler.around_building = bindings.active
            self._sampler: SteadySampler | None = sampler
            self._cleanup = stack.pop_all()

    @overload
    def __call__(self, texts: str, seed: int | None = None) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, texts: Iterable[str], seed: int | None = None) -> list[str]: ...

    def __call__(self, texts: str | Iterable[str], seed: int | None = None) -> str | list[str]:
        """The output for a text, or for each of several. The same seed gives the same samples."""
        seed = self._seed if seed is None else seed
        check_count("seed", seed, least=0)
        listed = [texts] if isinstance(texts, str | bytes) else list(texts)
        for number, text in enumerate(listed, 1):
            if not isinstance(text, str):
                raise UserError(f"Text {number} must be a string, not {type(text).__name__}.")
        with self._turn:
            if self._sampler is None:
                raise UserError("This Predictor is closed.")
            outputs = list(self._sampler(listed, seed))
        return outputs[0] if isinstance(texts, str) else outputs

    def close(self) -> None:
        """Frees the devices' memory and the compiled step, once a running call has ended."""
        with self._turn:
            self._sampler = None
            self._cleanup.close()
        release_garbage()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
