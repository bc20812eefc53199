"""Sampling and greedy decoding, in one loop on the devices."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.layout import Placement
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import Step, building
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.reader import Generative, Reader, prompt_inputs
from mtf_lib.decoding.rules import GenerationShape, TokenRules


def generation_step(
    model: Generative,
    placement: Placement,
    shape: GenerationShape,
    sampling: Sampling,
    rules: TokenRules,
) -> Step:
    """A step that continues each row until it ends or has used its budget.

    Inputs, for each row: `prompts`; its `padding`; its `budget` of new tokens; and, as the key
    of its random numbers beside `seed`, its `example` number and how many tokens it has
    `generated` before. Outputs: `tokens`, and the `count` of them, the end of sequence included.
    """
    with building(placement) as graph:
        prompts, padding = prompt_inputs(graph, shape)
        (batch,), seed = padding.shape, graph.input("seed")
        budget, example, generated = (
            graph.input(name, [batch]) for name in ("budget", "example", "generated")
        )
        reader = Reader(model, prompts, padding, shape.new_tokens, rules.start_id)

        def emit(
            logits: mtf.Tensor,
            turn: mtf.Tensor,
            live: mtf.Tensor,
            count: mtf.Tensor,
            tokens: mtf.Tensor,
        ) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
            random = RandomStream(seed, example, generated + turn)
            token = ops.select(live, sampling.choose(logits, rules, random), 0)
            count += mtf.cast(live, tf.int32)
            goes_on = mtf.logical_and(mtf.logical_not(rules.ends(token)), mtf.less(count, budget))
            live, tokens = mtf.logical_and(live, goes_on), ops.write(tokens, token, turn)
            return mtf.reduce_any(live), [token, turn + 1, live, count, tokens]

        def body(carried: list[mtf.Tensor]) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
            token, turn, live, count, tokens, *state = carried
            logits, state = reader.step(token, turn, state)
            go_on, carried = emit(logits, turn, live, count, tokens)
            return go_on, carried + state

        zero = mtf.constant(graph.mesh, 0, dtype=tf.int32)
        blank = mtf.broadcast(zero, [batch, mtf.Dimension("_new_tokens", shape.new_tokens)])
        go_on, carried = emit(
            reader.first_logits, zero, mtf.greater(budget, 0), mtf.zeros_like(budget), blank
        )
        _, _, _, count, tokens, *_ = ops.loop(body, go_on, carried + reader.first_state)
        return graph.finish("sampling", {"tokens": tokens, "count": count})
