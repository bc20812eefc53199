import itertools

import pytest

from mtf_lib.decoding.beam_search import BeamSearch
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.layers.attention.full import CrossAttention
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from tests import formulas
from tests.commands import slow
from tests.meshes import Letters, every_attention, make_sampler, tiny_model, tiny_t5


class ThreeLetters(Letters):
    size = 5


class Numbers(Letters):
    """Enough ids for every part of a split vocabulary to hold some."""

    size = 120

    def decode(self, ids):
        return " ".join(map(str, ids))


PROMPTS = ["abcabc", "", "c", "bacbabbacc", "ab"]
TINY = {"vocab_size": 5, "tie_output": False}
MODELS = {
    "two stacks": tiny_t5(**TINY),
    "one stack": tiny_model(
        decoder=every_attention(("experts", MixtureOfExperts(4, Experts(8)))), **TINY
    ),
}


def search(sampler):
    return [[(x.text, x.score) for x in done.candidates()] for done in sampler.decode(PROMPTS, 0)]


def assert_same_texts(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == [(text, pytest.approx(score, rel=1e-4)) for text, score in theirs]


@pytest.mark.parametrize(("name", "alpha"), [("two stacks", 0.6), slow("one stack", 2.0)])
def test_a_beam_that_holds_every_text_equals_exhaustive_search(name, alpha):
    model, letters = MODELS[name], ThreeLetters()
    generation = Generation(4, BeamSearch(3**3, alpha, n_best=6))
    sampler, weights = make_sampler(model, generation, vocabulary=letters)
    texts = ["".join(x) for size in range(4) for x in itertools.product("abc", repeat=size)]

    def best(prompt):
        inputs, scores = letters.encode(prompt), {}
        for text in texts:
            log_prob = formulas.log_prob(model, weights, inputs, letters.encode(f"{text}."))
            scores[text] = log_prob / ((5 + len(text) + 1) / 6) ** alpha
        return sorted(scores.items(), key=lambda item: -item[1])[:6]

    assert_same_texts(search(sampler), map(best, PROMPTS))


def narrow_search(model, weights, inputs, size, limit):
    """With no early stop. Finished texts come first."""
    live, finished = [(0.0, [])], []
    for _ in range(limit):
        extended = [
            (before + log_p, [*ids, token])
            for before, ids in live
            for token, log_p in enumerate(
                formulas.log_softmax(formulas.target_logits(model, weights, inputs, ids)[-1])
            )
            if token
        ]
        extended = sorted(extended, reverse=True)[: 2 * size]
        finished += [x for x in extended if x[1][-1] == 1]
        live = [x for x in extended if x[1][-1] != 1][:size]
    scored = (
        sorted(((log_p / ((5 + len(ids)) / 6) ** 0.6, ids) for log_p, ids in x), reverse=True)
        for x in (finished, live)
    )
    return [([x for x in ids if x != 1], score) for score, ids in itertools.chain(*scored)][:size]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocabulary", "mesh", "batch_size"),
    [
        (Numbers(), "batch:2,model:4", 4),
        slow(Letters(), "", 1),
        *(
            slow(vocabulary, mesh, size)
            for vocabulary in (Numbers(), Letters())
            for mesh, size in [("", 5), ("batch:8", 8), ("model:4", 2), ("batch:3,model:2", 3)]
        ),
    ],
)
def test_a_narrow_beam_is_the_same_under_any_layout_and_batch_size(vocabulary, mesh, batch_size):
    plain = tiny_model(layers=1).decoder
    block = Block([*plain.block.sublayers, ("cross", CrossAttention(4, 4))])
    model = tiny_t5(
        encoder=plain, decoder=Stack(block, 1), vocab_size=vocabulary.size, tie_output=False
    )
    generation = Generation(None, BeamSearch(3, n_best=3))
    sampler, weights = make_sampler(model, generation, mesh, batch_size, vocabulary)

    def expected(prompt):
        limit = min((len(prompt) + 1) * 3 // 2 + 10, model.max_length)
        found = narrow_search(model, weights, vocabulary.encode(prompt), 3, limit)
        return [(vocabulary.decode(ids), score) for ids, score in found]

    assert_same_texts(search(sampler), map(expected, PROMPTS))


def test_a_length_penalty_without_beams_is_pointed_out(caplog):
    choose_strategy()
    choose_strategy(beam_size=2, length_penalty=1.0)
    assert not caplog.text
    assert choose_strategy(length_penalty=1.0) is None
    assert "length_penalty has no effect" in caplog.text
