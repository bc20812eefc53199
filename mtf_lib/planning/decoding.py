"""What it costs a job's devices to generate one more token for each row of a batch."""

from dataclasses import dataclass

import numpy as np

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.layout import Placement
from mtf_lib.core.step import building
from mtf_lib.decoding.rules import GenerationShape, TokenRules, prompt_inputs
from mtf_lib.interfaces.decoder import Decoder
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.planning.estimate import WEIGHTS, estimate
from mtf_lib.planning.job import Job
from mtf_lib.planning.savings import stacks_of, with_stacks
from mtf_lib.system.errors import UserError


@dataclass(frozen=True)
class DecodingCost:
    """One token for each of `rows`, with a full cache.

    Attributes:
        bytes: What a device holds: its weights and its part of the cache.
    """

    rows: int
    bytes: int
    seconds: float


def _one_token(
    model: BaseModel, placement: Placement, shape: GenerationShape, hardware: Hardware
) -> np.ndarray:
    """A device's bytes of weights and cache, and a token's FLOPs and seconds of traffic."""
    decoder = model.make_decoder()
    if not isinstance(decoder, Decoder):
        raise UserError("It does not decode a token at a time.")
    for name in decoder.whole_dimensions:
        placement = placement.without(name)
    with building(placement, model.weight_settings) as graph:
        prompts = prompt_inputs(graph, shape, TokenRules(usable=1))
        _, state = decoder.prefill(prompts)
        # As inputs, they cut the pass over the prompts off from what is counted.
        cache = tuple(graph.input(f"state_{n}", x.shape.dims, x.dtype) for n, x in enumerate(state))
        token = graph.input("token", prompts.padding.shape.dims)
        logits, _ = decoder.step(token, graph.input("generated"), cache)
        step = graph.finish("decoding", {"peak": mtf.reduce_max(logits)})
    cost = estimate(step, hardware)
    cache_bytes = sum(map(placement.slice_bytes, cache))
    held = cost.memory[WEIGHTS] + cache_bytes
    return np.array([held, cost.flops, sum(cost.traffic_seconds.values())], np.float64)


def decoding_cost(job: Job, placement: Placement, hardware: Hardware) -> DecodingCost | None:
    """The cost of decoding a microbatch of full rows. None for a model that cannot.

    Decoding does not loop over layers, so a deep model would take long to build. It is built with
    one repeat of its blocks and with two, and the rest are taken to cost the same.
    """
    rows = placement.round_up("batch", job.data.in_microbatches(job.update.microbatches).batch_size)
    length = job.data.sequence_length
    new_tokens = job.data.target_length or length // 2
    prompt_length = length if job.data.target_length else length - new_tokens
    shape = GenerationShape(rows, prompt_length, max(new_tokens, 1))
    deep = {name: x for name, x in stacks_of(job.model).items() if x.cycles > 1}
    shallow = {name: stack.with_cycles(1) for name, stack in deep.items()}
    try:
        base = _one_token(with_stacks(job.model, shallow), placement, shape, hardware)
        total = base.copy()
        for name, stack in deep.items():
            deeper = with_stacks(job.model, shallow | {name: stack.with_cycles(2)})
            total += (_one_token(deeper, placement, shape, hardware) - base) * (stack.cycles - 1)
    except UserError:
        return None
    held, flops, traffic_seconds = total
    is_float32 = getattr(job.model, "activation_dtype", "float32") == "float32"
    slowdown = hardware.chip.float32_slowdown if is_float32 else 1
    return DecodingCost(
        rows, int(held), hardware.compute_seconds(flops, held, slowdown) + traffic_seconds
    )
