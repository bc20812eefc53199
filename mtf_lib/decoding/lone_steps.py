"""The two steps of a model that decodes one text at a time, through any `Decoder`.

A text's state stays on the devices between them, so that texts can take turns.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import cast

from mtf_lib.core.layout import Placement
from mtf_lib.core.step import Step, building
from mtf_lib.decoding.checked import CheckedDecoder
from mtf_lib.decoding.row_choice import row_choices
from mtf_lib.decoding.rules import GenerationShape, TokenRules, prompt_inputs
from mtf_lib.interfaces.decoder import Decoder
from mtf_lib.interfaces.model import TokenModel


@dataclass(frozen=True)
class LoneSteps:
    """Builds those steps. The rows of their `batch` are copies, so that the mesh divides them.

    Attributes:
        new_tokens: The most tokens that follow a prompt.
        around_building: Gives a context in which each step is built.
    """

    model: TokenModel
    placement: Placement
    new_tokens: int
    rules: TokenRules
    around_building: Callable[[], AbstractContextManager[object]] = nullcontext

    def step(self, prompt_length: int, is_first: bool) -> Step:
        """The step that reads `prompts`, or if not `is_first` a later `token`.

        Either gives `row_choices`. `count` is how many tokens follow the prompt, with `token`.
        """
        with self.around_building():
            own = cast(Decoder, self.model.make_decoder())
        decoder = CheckedDecoder(own)
        placement = self.placement
        for name in own.whole_dimensions:
            placement = placement.without(name)
        shape = GenerationShape(placement.ways("batch"), prompt_length, self.new_tokens)
        with self.around_building(), building(placement, self.model.weight_settings) as graph:
            prompts = prompt_inputs(graph, shape, self.rules)
            # A later step computes only as much of this again as the decoder has kept on itself.
            logits, state = decoder.prefill(prompts)
            names = [f"state_{number}" for number in range(len(state))]
            if not is_first:
                old = [
                    graph.input(k, x.shape.dims, x.dtype) for k, x in zip(names, state, strict=True)
                ]
                token = graph.input("token", prompts.padding.shape.dims)
                logits, state = decoder.step(token, graph.input("count"), tuple(old))
            outputs = row_choices(graph, logits, self.rules, self.model.vocab_size)
            name = f"{prompt_length}-token prompt" if is_first else "next-token"
            return graph.finish(name, outputs, dict(zip(names, state, strict=True)))
