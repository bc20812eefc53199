"""Choosing how a run generates text: by the engine, or by a loop on the devices."""

from typing import TYPE_CHECKING

from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.steps import decodes_at_once
from mtf_lib.engine.choice import EngineSettings
from mtf_lib.jobs.sampling.engine_sampler import (
    EngineSampler,
    FasterSampler,
    GrowingEngine,
    engine_is_faster,
)
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import InteractiveSampler, Sampler

if TYPE_CHECKING:
    from mtf_lib.jobs.loaded_run import LoadedRun

# The tokens that a sampler's engine has room for in a row, until a text needs more.
_FIRST_LENGTH = 2048


def _engines(run: "LoadedRun", settings: EngineSettings, is_flexible: bool) -> GrowingEngine | None:
    """The engine that all samplers of as many rows share. None if they do better without.

    The first of them gives its other `settings`. For one that `is_flexible`, the engine need
    not be the faster.
    """
    slots = settings.slots
    maker = run.engine_maker(settings)
    if not run.runner.keeps_arrays or decodes_at_once(maker.model.make_decoder()):
        return None
    if not (is_flexible or engine_is_faster(run.runner, run.model_variables)):
        return None
    engines = run.built_once(("engine", slots), lambda: GrowingEngine(maker))
    # Rows that take turns are too slow for a batch.
    return engines if engines.batches_rows or (is_flexible and slots == 1) else None


def text_sampler(
    run: "LoadedRun",
    generation: Generation,
    rows: int,
    *,
    is_interactive: bool = False,
    is_flexible: bool = False,
    keeps_cache: bool = False,
    engine: EngineSettings | None = None,
) -> Sampler:
    """A sampler of up to `rows` texts at once: by the engine where that suits, or by a loop.

    Args:
        is_interactive: Prompts come a few at a time, so one loop is kept ready for them.
        is_flexible: It should stream, and compile nothing for its settings.
        keeps_cache: The weights never change, so what one call has read may serve the next.
        engine: The sizes that an engine needs, if those are known.
    """
    model = run.model.as_token_model("sample; call `predict`")
    generation = generation.for_model(model, run.microbatch.truncate)
    engine = engine or EngineSettings(rows, _FIRST_LENGTH)
    samples = isinstance(generation.strategy, Sampling)
    engines = _engines(run, engine, is_flexible) if samples else None
    if engines and is_interactive:
        return EngineSampler(engines, run.vocabulary, generation, keeps_cache)
    arguments = run.runner, model, run.vocabulary, generation, rows
    tokens = run.microbatch.batch_tokens

    def build() -> Sampler:
        sampler: Sampler
        if engines:
            sampler = FasterSampler(engines, run.vocabulary, generation, batch_tokens=tokens)
        else:
            sampler = (
                InteractiveSampler(*arguments) if is_interactive else Sampler(*arguments, tokens)
            )
        sampler.around_building = run.around_building
        return sampler

    return run.built_once((generation, rows, is_interactive), build)
