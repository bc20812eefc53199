"""The step that turns prompts into outputs, for each kind of model."""

from mtf_lib.core.layout import Placement
from mtf_lib.core.step import Step
from mtf_lib.decoding.beam_search import LENGTH_PENALTY, BeamSearch, beam_search_step
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.generation import generation_step
from mtf_lib.decoding.labelling import labelling_step
from mtf_lib.decoding.reader import Generative
from mtf_lib.decoding.rules import GenerationShape, TokenRules
from mtf_lib.models.encoder import Encoder
from mtf_lib.models.transformer import Transformer
from mtf_lib.system.errors import UserError

Strategy = Sampling | BeamSearch


def choose_strategy(
    temperature: float | None = None,
    top_k: int = 0,
    top_p: float = 1.0,
    beam_size: int = 1,
    length_penalty: float = LENGTH_PENALTY,
    n_best: int = 1,
) -> Strategy | None:
    """None if nothing is asked for, so that the model's usual one applies."""
    search = BeamSearch(beam_size, length_penalty, n_best)
    sampling = Sampling(1.0 if temperature is None else temperature, top_k, top_p)
    filters = bool(top_k) or top_p != 1
    if beam_size == 1:
        return sampling if filters or temperature is not None else None
    if filters or temperature:
        raise UserError("Beam search does not sample, so it takes no temperature, top_k or top_p.")
    return search


def check_decodes(model: Transformer, strategy: Strategy) -> None:
    if isinstance(model, Encoder):
        if strategy != Sampling(0):
            raise UserError(
                "An Encoder gives its likeliest labels: it neither samples nor searches."
            )
    elif not isinstance(model, Generative):
        raise UserError(
            f"This {type(model).__name__} can be trained and evaluated, but cannot decode."
        )


def decoding_step(
    model: Transformer,
    placement: Placement,
    shape: GenerationShape,
    strategy: Strategy,
    rules: TokenRules,
) -> Step:
    check_decodes(model, strategy)
    placement = placement.without("length")  # A step has one token, which cannot be shared out.
    if isinstance(model, Encoder):
        return labelling_step(model, placement, shape)
    assert isinstance(model, Generative)
    if isinstance(strategy, BeamSearch):
        return beam_search_step(model, placement, shape, strategy, rules)
    return generation_step(model, placement, shape, strategy, rules)
