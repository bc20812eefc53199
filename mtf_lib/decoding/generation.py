"""Sampling and greedy decoding, in one loop on the devices."""

from typing import NamedTuple

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.layout import Placement
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import Step, building
from mtf_lib.core.weight_settings import WeightSettings
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import GenerationShape, TokenRules, prompt_inputs
from mtf_lib.interfaces.decoder import Decoder


class _Outputs(NamedTuple):
    """What the rows have generated so far.

    Attributes:
        newest: [batch]. Each row's last token.
        steps: How many tokens the longest row has.
        live: [batch]. Whether a row goes on.
        lengths: [batch]. How many tokens each row has.
        tokens: [batch, _new_tokens]. All of them.
    """

    newest: mtf.Tensor
    steps: mtf.Tensor
    live: mtf.Tensor
    lengths: mtf.Tensor
    tokens: mtf.Tensor


def generation_step(
    decoder: Decoder,
    placement: Placement,
    shape: GenerationShape,
    sampling: Sampling,
    rules: TokenRules,
    weights: WeightSettings = WeightSettings(),
) -> Step:
    """A step that continues each row until it ends or has used its budget.

    Inputs, for each row: `prompts`; its `padding`; its `budget` of new tokens; and, as the key
    of its random numbers beside `seed`, its `example` number and how many tokens it has
    `generated` before. Outputs: `tokens`, and the `count` of them, the end of sequence included.

    A step is a graph to compile. `placement` is the mesh and layout, `shape` the sizes to compile
    for, and `rules` the ids that are allowed and that end a text. `weights` says which of the
    model's matrices are narrow or adapted.
    """
    with building(placement, weights) as graph:
        prompts = prompt_inputs(graph, shape, rules)
        (batch,) = prompts.padding.shape
        seed = graph.input("seed")
        budget = graph.input("budget", [batch])
        example = graph.input("example", [batch])
        generated_before = graph.input("generated", [batch])

        def append_token(logits: mtf.Tensor, outputs: _Outputs) -> _Outputs:
            """Chooses a token for each live row, and retires those that end or reach the budget."""
            random = RandomStream(seed, example, generated_before + outputs.steps)
            token = ops.select(outputs.live, sampling.choose(logits, rules, random), 0)
            count = outputs.lengths + mtf.to_int32(outputs.live)
            goes_on = mtf.logical_and(mtf.logical_not(rules.ends(token)), mtf.less(count, budget))
            live = mtf.logical_and(outputs.live, goes_on)
            tokens = ops.write(outputs.tokens, token, outputs.steps)
            return _Outputs(token, outputs.steps + 1, live, count, tokens)

        def body(carried: list[mtf.Tensor]) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
            """Generates a token. Gives whether any row goes on, and the new outputs and state."""
            outputs = _Outputs(*carried[:fields])
            logits, state = decoder.step(outputs.newest, outputs.steps, tuple(carried[fields:]))
            outputs = append_token(logits, outputs)
            return mtf.reduce_any(outputs.live), [*outputs, *state]

        fields = len(_Outputs._fields)
        logits, state = decoder.prefill(prompts)
        zero = mtf.constant(graph.mesh, 0, dtype=tf.int32)
        zeros = mtf.zeros_like(budget)
        blank = mtf.broadcast(zero, [batch, mtf.Dimension("_new_tokens", shape.new_tokens)])
        first = append_token(logits, _Outputs(zeros, zero, mtf.greater(budget, 0), zeros, blank))
        last = _Outputs(*ops.loop(body, mtf.reduce_any(first.live), [*first, *state])[:fields])
        return graph.finish("sampling", {"tokens": last.tokens, "count": last.lengths})
