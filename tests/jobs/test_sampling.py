import numpy as np
import pytest

from mtf_lib.decoding.choice import Sampling
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.layers.attention.full import CrossAttention, SelfAttention
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.models.transformers.language_model import PrefixLanguageModel
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from tests import formulas
from tests.commands import slow_except
from tests.meshes import Letters, every_attention, make_runner, make_sampler, tiny_model, tiny_t5

PROMPTS = ["abcabc", "", "f", "deadbeefcafe", "bad"]
GROUPED = SelfAttention(4, 4, num_kv_heads=2, rotary=Rotary())
MODELS = {
    "learned": tiny_model(vocab_size=8, tie_output=False),
    "rotary": tiny_model(GROUPED, vocab_size=8, tie_output=False, learned_positions=False),
    "every attention": tiny_model(decoder=every_attention(), vocab_size=8, tie_output=False),
    "experts": tiny_model(None, MixtureOfExperts(4, Experts(8)), vocab_size=8, tie_output=False),
}


def greedy_by_full_passes(model, weights, prompt, count):
    """When the window is full, it starts again with the last half, or with all that fits."""
    text, window, new = Letters().encode(prompt), None, []
    while len(new) < count:
        if window is None or len(window) >= model.max_length:
            window = text + new
            if len(window) >= model.max_length:
                window = window[-max(model.max_length // 2, model.max_length - count + len(new)) :]
        token = 1 + formulas.logits(model, weights, [0, *window])[-1, 1:].argmax()
        if token == 1:
            break
        new.append(token)
        window = [*window, token]
    return Letters().decode(new)


@pytest.mark.parametrize("name", slow_except(MODELS, "learned", "rotary"))
def test_cached_decoding_equals_full_passes(name):
    sampler, weights = make_sampler(MODELS[name], Generation(30, Sampling(0)))
    prompts = [*PROMPTS, "abcdef" * 4]
    expected = [greedy_by_full_passes(MODELS[name], weights, prompt, 30) for prompt in prompts]
    assert list(sampler(prompts, seed=0)) == expected
    assert len(set("".join(expected))) > 2


SMALL = {"vocab_size": 8, "tie_output": False, "max_length": 32}
PAIR_MODELS = {
    "prefix": PrefixLanguageModel(decoder=every_attention(), d_model=16, **SMALL),
    "two stacks": tiny_t5(
        encoder=every_attention(),
        decoder=every_attention(("cross", CrossAttention(4, 4, 1))),
        learned_positions=True,
        **SMALL,
    ),
    "two stacks of experts": tiny_t5(MixtureOfExperts(4, Experts(8)), **SMALL),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIR_MODELS)
def test_cached_decoding_of_pairs_equals_full_passes(name):
    model = PAIR_MODELS[name]
    sampler, weights = make_sampler(model, Generation(9))

    def greedy(prompt):
        inputs, new = Letters().encode(prompt), []
        while len(new) < 9 and 1 not in new:
            new.append(1 + formulas.target_logits(model, weights, inputs, new)[-1, 1:].argmax())
        return Letters().decode(new).rstrip(".")

    expected = list(map(greedy, PROMPTS))
    assert list(sampler(PROMPTS, seed=0)) == expected
    assert len(set(expected)) > 2


def test_samples_depend_on_the_seed_but_not_on_the_mesh_or_batch():
    split, _ = make_sampler(MODELS["learned"], Generation(20))
    alone, _ = make_sampler(MODELS["learned"], Generation(20), "", batch_size=1)
    samples = list(split(PROMPTS * 2, seed=5))
    assert samples == list(alone(PROMPTS * 2, seed=5)) != list(split(PROMPTS * 2, seed=6))
    assert samples[:5] != samples[5:]
    assert min(map(len, samples)) < max(map(len, samples)) <= 20
    assert not np.isin(list("".join(samples)), [" ", "."]).any()


def test_the_end_of_a_long_prompt_can_be_cut_or_the_prompt_refused():
    model = MODELS["learned"]
    sampler, weights = make_sampler(model, Generation(4, Sampling(0), truncate="end"), "")
    assert list(sampler(["abcdef" * 4], 0)) == [
        greedy_by_full_passes(model, weights, "abcdef" * 2, 4)
    ]
    with pytest.raises(UserError, match="Prompt 2 has 24 tokens"):
        list(
            Sampler(make_runner(), model, Letters(), Generation(truncate="error"), 4)(
                ["a", "ab" * 12], 0
            )
        )


def test_unknown_tokens_of_a_prompt_are_counted(monkeypatch):
    class WithoutF(Letters):
        unknown_id = 7

    warnings = []
    monkeypatch.setattr(log, "warning", lambda text, *values: warnings.append(text % values))
    sampler, _ = make_sampler(MODELS["learned"], Generation(30, Sampling(0)), vocabulary=WithoutF())
    list(sampler(PROMPTS, seed=0))
    assert "3 token(s) of the prompts are unknown to the vocabulary." in warnings
