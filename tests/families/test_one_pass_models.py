"""The Latent Transformers and CycleGAN, which give a whole target at once."""

import numpy as np
import pytest

from mtf_lib import Pass, UserError, mtf, parts
from mtf_lib.decoding.beam_search import BeamSearch
from mtf_lib.decoding.choice import Sampling
from mtf_lib.interfaces.loss import MaskedBatch
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.layers.context import EncoderOutput
from tests.families.checks import MESH, Alphabet, Draws, Endless, check_against
from tests.families.oracles import conv_unit, dense
from tests.families.test_text_models import ATTENTION, PAIRS, rows_and_batch
from tests.formulas import softmax, under
from tests.meshes import check_splits, compute, make_runner, normal

LAYOUT = "batch:batch,heads:model,channels:model,vocab:model,codes:model"
SIZES = {"vocab_size": Alphabet.size, "max_length": 24, "d_model": 12}
CROSS = "cross", parts.CrossAttention(2, 4)
ENCODER = parts.Stack(parts.Block([ATTENTION], dropout_rate=0.1), 1)
DECODER = parts.Stack(parts.Block([ATTENTION, CROSS], dropout_rate=0.1), 1)
STACKS = {"encoder": ENCODER, "decoder": DECODER}
LATENT = {"prior": DECODER, "halvings": 2, **STACKS, **SIZES}
MODELS = {
    "hash": parts.LatentTransformer(bottleneck=parts.SemanticHash(3), **LATENT),
    "vq": parts.LatentTransformer(bottleneck=parts.VectorQuantizer(4, 6), **LATENT),
    "flow": parts.FlowTransformer(
        posterior=DECODER,
        coupling=DECODER,
        latent_size=4,
        flow_steps=2,
        max_difference=2,
        **STACKS,
        **SIZES,
    ),
    "cycle": parts.CycleGAN(num_layers=1, **SIZES),
}


def losses(model, batch, random):
    masked = MaskedBatch(batch, model.example_format.mask(batch))
    return model.default_objective().losses(model, masked, random, {})


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_no_layout_changes_the_losses_with_their_noise(name):
    model = MODELS[name]

    def total(**batch):
        graph = batch["targets"].graph
        found = losses(model, batch, graph.random)
        each = found.values() if isinstance(found, dict) else [found]
        figures = {k: x for loss in each for k, x in loss.report.metrics.items()}
        figures |= {f"new {k}": x for k, x in graph.take_assignments().items()}
        return {"y": mtf.add_n([loss.with_auxiliary_terms() for loss in each]), **figures}

    assert check_splits(total, rows_and_batch(model, PAIRS)[1], (MESH, LAYOUT))["y"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_decoding_gives_what_evaluation_does_which_ignores_the_targets(name):
    model = MODELS[name]
    pairs = [(text, "abcdefabc") for text, _ in PAIRS]
    _, batch = rows_and_batch(model, pairs)

    def logits(**batch):
        other = batch | {"targets": batch["targets"] * 0, "segment": batch["segment"] * 0}
        return {
            k: model.target_logits(x, None)[0].value for k, x in (("y", batch), ("blind", other))
        }

    found = compute(logits, batch)
    np.testing.assert_array_equal(found["y"], found["blind"])
    for strategy in [Sampling(0)] + [BeamSearch(2)] * (name == "vq"):
        runner = make_runner(MESH, LAYOUT)
        sampler = Sampler(runner, model, Endless(), Generation(9, strategy), 4)
        runner.initialize(list(sampler.variables.values()), seed=0)
        outputs = [x.candidates()[0].ids for x in sampler.decode([x for x, _ in pairs], 0)]
        but_padding = found["y"][:, :9, 1 : Alphabet.size]
        np.testing.assert_array_equal(outputs, but_padding.argmax(-1) + 1)


def test_each_greedy_choice_is_the_likeliest_after_those_before_it():
    model = MODELS["hash"]

    def next_logits(previous, forward):
        hidden = forward.apply("stack", DECODER, model.embed(previous))
        return mtf.sin(hidden * 9)

    def fn(source):
        ones = mtf.to_int32(mtf.ones(source.mesh, source.shape.dims[:2]))
        encoded = EncoderOutput(source, mtf.rename_dimension(ones, "length", "memory_length"))
        chosen = model.greedy(next_logits, 6, Pass.over(ones, encoded=encoded))
        previous = mtf.shift(chosen + 1, 1, chosen.shape[-1], wrap=False) - 1
        whole = Pass.over(mtf.ones_like(chosen), causal=True, encoded=encoded)
        return {"chosen": chosen, "logits": next_logits(previous, whole)}

    found = compute(fn, {"source": ("batch length d_model", normal(4, 3, 12))}, MESH, LAYOUT)
    np.testing.assert_array_equal(found["chosen"], found["logits"].argmax(-1))
    assert len(np.unique(found["chosen"])) > 4


@pytest.mark.slow
def test_the_losses_of_a_cycle_gan():
    model = MODELS["cycle"]
    pairs = PAIRS[:3] + PAIRS[:1]
    _, batch = rows_and_batch(model, pairs)
    draws = Draws()

    def total(**batch):
        batch["targets"].graph.random = draws.on(batch["targets"])
        found = losses(model, batch, draws)
        return found["cycle"].minimized + found["critic"].minimized * 3

    def network(tokens, w, name):
        w = under(w, f"{name}/")
        x = tokens @ w["embedding"]
        return dense(x + conv_unit(x, under(w, "layer_0/")), w, "output")

    def translated(tokens, w, kind):
        logits = network(tokens, w, f"from_{kind}")
        return softmax(np.where(np.arange(model.vocab.size) < Alphabet.size, logits, -np.inf))

    def formula(w, fixed):
        total = 0
        one_hot = np.eye(model.vocab.size)
        for side, (own, other) in enumerate([("source", "target"), ("target", "source")]):
            terms = []
            for row, pair in enumerate(pairs):
                real = one_hot[Alphabet().encode(pair[side])]
                fake, still = translated(real, w, own), translated(real, fixed, own)
                noise = draws.drawn["token"][side][row, : len(real)]
                drawn = one_hot[(np.log(still + 1e-300) + noise).argmax(-1)] + fake - still
                of_fake = network(drawn, w, f"critic_{other}")
                cycle = np.abs(translated(fake, w, other) - real).sum(-1)
                judging = (network(real, w, f"critic_{own}") - 0.9) ** 2 + of_fake**2
                terms += list(10 * cycle + (of_fake - 0.9) ** 2 + 3 * judging)
            total += np.mean(terms)
        return total

    check_against(formula, total, batch, LAYOUT)


@pytest.mark.parametrize("bottleneck", [parts.TanhBottleneck(3), parts.SemanticHash(21)])
def test_codes_that_cannot_be_predicted_are_refused(bottleneck):
    with pytest.raises(UserError, match="must be discrete, with at most 1,048,576 codes"):
        parts.LatentTransformer(bottleneck=bottleneck, **LATENT)
