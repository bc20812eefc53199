import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_lib import Output
from mtf_lib.compat.tensorflow import mtf
from mtf_lib.data.vocabulary.kinds import IdVocabulary
from mtf_lib.decoding.choice import Sampling
from mtf_lib.engine.lone import LoneEngine
from mtf_lib.engine.paged import PagedEngine
from mtf_lib.engine.rows import Row
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.attention.latent import LatentAttention
from mtf_lib.layers.attention.local import LocalAttention
from mtf_lib.layers.attention.relative import RelativePositions
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.layers.universal import UniversalStack
from mtf_lib.models.transformers.language_model import PrefixLanguageModel
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.system.errors import UserError
from tests.commands import slow
from tests.engine.engines import (
    IDS,
    SIZES,
    check_scores,
    finished,
    ids_of,
    make_engine,
    random_ids,
    row_of,
)
from tests.meshes import every_attention, tiny_model, tiny_t5

MODEL = tiny_model(SelfAttention(4, 4, num_kv_heads=2, rotary=Rotary()), **SIZES)
SPLIT = "batch:2,model:2"
RELATIVE = RelativePositions(8, 20)
LOCAL = LocalAttention(4, 4, 1, radius=9, relative=RELATIVE, shared_kv=True, extra_logit=True)


@pytest.fixture(scope="module")
def whole():
    return make_engine(MODEL)


@pytest.fixture(scope="module")
def cramped():
    """Each lane has the pages for just one longest row, so that rows must give way."""
    return make_engine(MODEL, SPLIT, slots=6, cache_tokens=2 * 96)[0]


SAMPLINGS = [Sampling(0), Sampling(1), Sampling(0.7, 3), Sampling(2, 0, 0.8), Sampling(1, 5, 0.9)]
REQUEST = st.fixed_dictionaries(
    {
        "arrival": st.integers(0, 30),
        "shared": st.sampled_from([0, 16, 37]),
        "own": st.integers(1, 30),
        "budget": st.integers(1, 29),
        "sampling": st.sampled_from(SAMPLINGS),
        "scores_prompt": st.booleans(),
        "leaves_at": st.none() | st.none() | st.integers(0, 50),
    }
)


@settings(max_examples=25)
@given(st.lists(REQUEST, min_size=2, max_size=9))
def test_a_row_depends_on_no_other_row_nor_on_its_arrival_or_the_mesh(whole, cramped, requests):
    def row(number, shared, own, budget, sampling, scores_prompt, **_):
        prompt = random_ids(np.random.default_rng(0), shared)
        prompt += random_ids(np.random.default_rng(number), own)
        return Row(prompt, budget, sampling, seed=number, rivals=3, scores_prompt=scores_prompt)

    rows = [row(n, **x) for n, x in enumerate(requests)]
    step = 0
    while step <= 50 or cramped.is_busy:
        for x, request in zip(rows, requests, strict=True):
            if request["arrival"] == step:
                cramped.add([x])
            if request["leaves_at"] == step:
                x.cancel()
        cramped.step()
        step += 1
    engine, weights = whole
    for number, (together, request) in enumerate(zip(rows, requests, strict=True)):
        engine.forget()
        (alone,) = finished(engine, [row(number, **request)])
        count = len(together.output) if together.is_cancelled else request["budget"]
        assert together.is_done and ids_of(together) == ids_of(alone)[:count]
        if together.output:
            check_scores(MODEL, weights, together)
    assert all(lane.pool.available == 6 and not lane.slots for lane in cramped._lanes)


def test_rows_give_way_when_pages_run_out_and_all_end_as_they_would_have(whole, cramped):
    def rows():
        return [Row([2 + n] * 10, 80, Sampling(1), seed=n) for n in range(6)]

    before = cramped.counts.restarts
    found = list(map(ids_of, finished(cramped, rows())))
    assert found == list(map(ids_of, finished(whole[0], rows())))
    assert cramped.counts.restarts > before


def test_a_shared_prefix_is_read_once_also_by_rows_that_arrive_together(whole):
    engine, weights = whole
    engine.forget()
    prefix = random_ids(np.random.default_rng(1), 64)
    before = engine.counts.read
    rows = finished(engine, [Row([*prefix, 2 + n], 1, rivals=1) for n in range(4)])
    rows += finished(engine, [Row([*prefix[:40], 2], 1, rivals=1)])
    assert engine.counts.read - before == 64 + 4 + 9
    assert [row.reused for row in rows] == [0, 64, 64, 64, 32]
    for row in rows:
        check_scores(MODEL, weights, row)


def test_a_long_prompt_holds_up_neither_running_rows_nor_a_short_one(whole):
    engine, _ = whole
    engine.forget()
    running, long, short = Row([2], 50), Row([3] * 90, 1), Row([4] * 5, 1)
    engine.add([running])
    engine.step()
    engine.add([long, short])
    for steps in range(2, 5):
        engine.step()
        assert len(running.output) == steps and short.is_done and not long.is_done
    running.cancel()
    long.cancel()
    engine.step()
    assert not engine.is_busy


def test_a_failed_step_ends_its_rows_and_spares_later_ones(whole, monkeypatch):
    engine, _ = whole
    (expected,) = finished(engine, [Row([2] * 20, 5)])
    with monkeypatch.context() as patch:
        patch.setattr(engine._model, "choose", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            finished(engine, [Row([2] * 20, 5)])
    assert ids_of(finished(engine, [Row([2] * 20, 5)])[0]) == ids_of(expected)


def test_a_cache_too_small_for_one_text_is_refused():
    with pytest.raises(UserError, match="cache_tokens must be at least 96"):
        make_engine(MODEL, cache_tokens=64)


def previous_token(x, context, state=()):
    if state:
        return Output(state[0], (x,))
    length = x.shape.get_dim_by_name("length")
    has_one = mtf.cast(mtf.greater(context.tokens.position, 0), x.dtype)
    state = (mtf.gather(x, length.size - 1, length),) if context.cache_size else ()
    return Output(mtf.shift(x, 1, length, wrap=False) * has_one, state)


def with_stack(stack):
    return tiny_model(decoder=stack, **SIZES)


PLAIN = [("attention", SelfAttention(4, 4)), ("feed_forward", FeedForward(8))]
LATENT = LatentAttention(num_heads=4, d_kv=4, d_rotary=2, d_value=6, d_latent=8)
# Each with the engine that it gets, and whether `tests.formulas` knows it.
MODELS = {
    "t5": (tiny_t5(MixtureOfExperts(4, Experts(8)), **SIZES), PagedEngine, True),
    "local": (tiny_model(LOCAL, **SIZES), PagedEngine, True),
    "own state": (with_stack(Stack(Block([("own", previous_token)]), 1)), LoneEngine, False),
    "capped": (
        tiny_model(SelfAttention(4, 4, soft_cap=0.5, d_value=6), **SIZES),
        PagedEngine,
        False,
    ),
    "latent": (tiny_model(LATENT, **SIZES), PagedEngine, False),
    "experts": (tiny_model(None, MixtureOfExperts(4, Experts(8)), **SIZES), PagedEngine, True),
    "universal": (with_stack(UniversalStack(Block(PLAIN), 2)), PagedEngine, False),
    "compressed": (with_stack(every_attention()), LoneEngine, True),
    "prefix": (
        PrefixLanguageModel(decoder=Stack(Block(PLAIN), 1), d_model=16, **SIZES),
        LoneEngine,
        False,
    ),
}


@pytest.mark.parametrize("name", [x if x == "own state" else slow(x) for x in MODELS])
def test_split_engines_sample_what_the_loop_does(name):
    model, kind, has_formula = MODELS[name]
    engine, weights = make_engine(model, SPLIT)
    assert type(engine) is kind
    random = np.random.default_rng(0)
    prompts = [random_ids(random, n) for n in (1, 70, 17, 33, 5)]
    sampling = Sampling(1.5, 8, 0.95)
    vocabulary = IdVocabulary(IDS)
    loop = Sampler(engine._runner, model, vocabulary, Generation(20, sampling), 8)
    requests = list(loop.decode(map(vocabulary.decode, prompts), seed=3))
    rows = []
    for number, prompt in enumerate(prompts):
        settings = {"seed": 3, "example": number, "end_ids": [1], "rivals": 2}
        if model.example_format.prompt_shares_row:
            prompt = model.example_format.framed(prompt, vocabulary)
            settings["scores_prompt"] = model.example_format.continues_prompt and number == 2
        rows.append(row_of(model, prompt, 20, sampling, **settings))
    assert list(map(ids_of, finished(engine, rows))) == [x.candidates()[0].ids for x in requests]
    assert max(len(row.output) for row in rows) > 5
    for row in rows if has_formula else ():
        check_scores(model, weights, row)
