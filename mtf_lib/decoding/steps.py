"""Choosing how to decode, and building the step that does it."""

from typing import TypeGuard, cast

from mtf_lib.core.layout import Placement
from mtf_lib.core.step import Step, building
from mtf_lib.decoding.beam_search import LENGTH_PENALTY, BeamSearch, beam_search_step
from mtf_lib.decoding.checked import CheckedDecoder
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.generation import generation_step
from mtf_lib.decoding.rules import GenerationShape, TokenRules, prompt_inputs
from mtf_lib.interfaces.decoder import Decoder, ParallelDecoder
from mtf_lib.interfaces.model import BaseModel, TokenModel
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

Strategy = Sampling | BeamSearch


def choose_strategy(
    temperature: float | None = None,
    top_k: int = 0,
    top_p: float = 1.0,
    beam_size: int = 1,
    length_penalty: float = LENGTH_PENALTY,
    n_best: int = 1,
) -> Strategy | None:
    """The sampling or beam search that these flags ask for. None if they ask for neither.

    The caller then uses its own default.
    """
    search = BeamSearch(beam_size, length_penalty, n_best)
    sampling = Sampling(1.0 if temperature is None else temperature, top_k, top_p)
    filters = bool(top_k) or top_p != 1
    if beam_size == 1:
        if length_penalty != LENGTH_PENALTY:
            log.warning("length_penalty has no effect unless beam_size is above 1.")
        return sampling if filters or temperature is not None else None
    if filters or temperature:
        raise UserError("Beam search does not sample, so it takes no temperature, top_k or top_p.")
    return search


def decodes_at_once(decoder: Decoder | ParallelDecoder) -> TypeGuard[ParallelDecoder]:
    """Whether a decoder gives its whole output in one pass, and not a token at a time."""
    return isinstance(decoder, ParallelDecoder)


def checked_decoder(model: BaseModel, strategy: Strategy) -> Decoder | ParallelDecoder:
    """A new decoder of the model's. It is an error if it has none that can follow `strategy`."""
    decoder = model.make_decoder()
    if not isinstance(decoder, Decoder | ParallelDecoder):
        raise UserError(
            f"{type(model).__name__}.make_decoder must return an mtf_lib.Decoder, not {decoder!r}."
        )
    if decodes_at_once(decoder) and strategy != Sampling(0):
        raise UserError(
            f"This {type(model).__name__} gives its likeliest labels: it neither samples nor "
            "searches."
        )
    return decoder


def decoding_step(
    model: BaseModel,
    placement: Placement,
    shape: GenerationShape,
    strategy: Strategy,
    rules: TokenRules,
    traced: bool = False,
) -> Step:
    """The step that takes `prompts`, padded on the left, and gives the model's output `tokens`.

    A step is a graph to compile. `placement` is the mesh and layout, `shape` the sizes to compile
    for, and `rules` the ids that are allowed and that end a text. A beam search that is `traced`
    also gives the texts that it has held.
    """
    decoder = checked_decoder(model, strategy)
    for name in decoder.whole_dimensions:
        placement = placement.without(name)
    if decodes_at_once(decoder):
        with building(placement, model.weight_settings) as graph:
            outputs = {"tokens": decoder.decode(prompt_inputs(graph, shape, rules))}
            if decoder.logits is not None:
                outputs["logits"] = decoder.logits
            return graph.finish("labelling", outputs)
    stepwise = CheckedDecoder(cast(Decoder, decoder))
    if isinstance(strategy, BeamSearch):
        writer = model if isinstance(model, TokenModel) else model.as_token_model("use beam search")
        classes = writer.vocab_size
        step = beam_search_step(
            stepwise, placement, shape, strategy, rules, classes, model.weight_settings, traced
        )
    else:
        step = generation_step(stepwise, placement, shape, strategy, rules, model.weight_settings)
    return step.made_from(model, shape, strategy, rules, traced)
