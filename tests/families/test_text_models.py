"""Each family of text, split over a mesh and padded, against its oracle on each example alone."""

from dataclasses import replace

import numpy as np
import pytest

from mtf_lib import UserError, mtf, parts
from mtf_lib.data.examples.text import Prompt
from mtf_lib.decoding.beam_search import BeamSearch
from mtf_lib.decoding.choice import Sampling
from mtf_lib.interfaces.loss import MaskedBatch
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import Sampler
from tests.commands import slow_except
from tests.families import oracles
from tests.families.checks import MESH, Alphabet, Endless, check_against, shake
from tests.formulas import log_softmax
from tests.meshes import check_splits, make_runner, pair_rows

PAIRS = [("abc", "fe"), ("f", "d"), ("deadbeef", "cabbed"), ("cafe", "")]
WITH_FACTS = [("ab\ncd\nfe", "fe"), ("f", "d"), ("dead\n\nbee", "cabbed"), ("a\nb\nc\nd", "")]
LABELLED = [(text, str(len(text) % 2)) for text, _ in PAIRS]
SIZES = {"vocab_size": Alphabet.size, "max_length": 32, "d_model": 12}
ATTENTION = "attention", parts.SelfAttention(2, 4, rotary=parts.Rotary())
ENCODER = parts.Stack(parts.Block([ATTENTION, ("dense", parts.FeedForward(8))]), 1)
DECODER = parts.Stack(parts.Block([ATTENTION, ("cross", parts.CrossAttention(2, 4))]), 1)
STACKS = {"encoder": ENCODER, "decoder": DECODER}
LSTM = parts.LSTMSeq2Seq(**SIZES)
STACK = parts.NeuralStack(units=8, slot_size=4, **SIZES)
SLICE_NET = parts.SliceNet(
    encoder_layers=1, decoder_layers=1, num_heads=2, windows=(3, 2, 5, 1), **SIZES
)
# Each has its oracle, and the dimension that a mesh's axis `model` splits.
MODELS = {
    "lstm": (LSTM, oracles.lstm_seq2seq, "units"),
    "bahdanau": (
        replace(LSTM, attention="bahdanau", bidirectional=True),
        oracles.lstm_seq2seq,
        "units",
    ),
    "luong": (
        replace(LSTM, attention="luong", area_width=2, num_layers=1),
        oracles.lstm_seq2seq,
        "units",
    ),
    "lstm encoder": (parts.LSTMEncoder(**SIZES), oracles.lstm_encoder, "units"),
    "stack": (STACK, oracles.neural_stack, "slot_width"),
    "queue": (replace(STACK, memory="queue"), oracles.neural_stack, "slot_width"),
    "deque": (replace(STACK, memory="deque"), oracles.neural_stack, "slot_width"),
    "bytenet": (parts.ByteNet(num_layers=1, **SIZES), oracles.byte_net, "channels"),
    "slicenet": (SLICE_NET, oracles.slice_net, "channels"),
    "text cnn": (
        parts.TextCNN(windows=(2, 3), num_filters=4, **SIZES),
        oracles.text_cnn,
        "channels",
    ),
    "neural gpu": (parts.NeuralGPU(num_layers=2, **SIZES), oracles.neural_gpu, "channels"),
    "diagonal": (parts.NeuralGPU(diagonal=True, **SIZES), oracles.neural_gpu, "channels"),
    "shuffle": (parts.ShuffleExchange(num_layers=1, **SIZES), oracles.shuffle_exchange, "channels"),
    "residual shuffle": (
        parts.ShuffleExchange(num_layers=1, residual=True, **SIZES),
        oracles.shuffle_exchange,
        "channels",
    ),
    "edits": (parts.Seq2Edits(**STACKS, **SIZES), oracles.seq2edits, "heads"),
    "facts": (parts.NeuralAssistant(**STACKS, **SIZES), oracles.neural_assistant, "heads"),
}
WRITERS = [name for name, (model, _, _) in MODELS.items() if hasattr(model, "decode")]


def pairs_for(model):
    if hasattr(model, "classes"):
        return LABELLED
    return WITH_FACTS if isinstance(model, parts.NeuralAssistant) else PAIRS


def rows_and_batch(model, pairs):
    rows = pair_rows(pairs, model.example_format, 12, Alphabet(), target_length=24)
    assert len(rows) == len(pairs)
    batch = next(rows.once(4, range(4)))
    return rows, {name: ("batch length", x) for name, x in batch.items()}


def logits_of(name, weights, source, inputs=None):
    model, oracle, _ = MODELS[name]
    given = [list(source)] if inputs is None else [list(source), list(inputs)]
    return oracle(model, weights, *given)[..., : model.vocab_size]


def nats_of(name, weights, example):
    targets = example["targets"]
    if "source" in example:
        logits = logits_of(name, weights, example["source"], example["inputs"])
    else:
        logits = logits_of(name, weights, example["inputs"])
    logits = np.broadcast_to(logits, (len(targets), logits.shape[-1]))
    return -log_softmax(logits)[range(len(targets)), targets][targets >= 0].sum()


@pytest.mark.parametrize("name", slow_except(MODELS, "luong", "text cnn"))
def test_the_loss_and_its_gradients(name):
    model, _, split = MODELS[name]
    rows, batch = rows_and_batch(model, pairs_for(model))
    check_against(
        lambda weights: sum(nats_of(name, weights, example) for example in rows.in_order()),
        lambda **batch: -mtf.reduce_sum(model.predict_targets(batch).log_probabilities()),
        batch,
        f"batch:batch,{split}:model,vocab:model",
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_split_rows_change_nothing_with_dropout(name):
    model = replace(MODELS[name][0], dropout_rate=0.2)

    def loss(**batch):
        predictions = model.predict_targets(batch, batch["inputs"].graph.random)
        return predictions.cross_entropy().with_auxiliary_terms()

    _, batch = rows_and_batch(model, pairs_for(model))
    split = f"length:length,{MODELS[name][2]}:model"
    assert check_splits(loss, batch, ("length:2,model:2", split))["y"] > 0


def sample(name, strategy, prompts):
    model, _, split = MODELS[name]
    runner = make_runner(MESH, f"batch:batch,{split}:model,vocab:model")
    sampler = Sampler(runner, model, Endless(), Generation(7, strategy), 4)
    runner.initialize(list(sampler.variables.values()), seed=4)
    weights = shake(runner, sampler.variables)
    examples = model.example_format
    sources = [[*examples.encode_prompt(text, Alphabet()), 1] for text in prompts]
    return [x.candidates()[0] for x in sampler.decode(prompts, 0)], sources, weights


@pytest.mark.parametrize("name", slow_except(WRITERS, "luong"))
def test_beam_search_with_a_cache_scores_as_the_oracle_does(name):
    prompts = [text for text, _ in pairs_for(MODELS[name][0])]
    found, sources, weights = sample(name, BeamSearch(3, 3.0), prompts)
    assert {len(x.ids) for x in found} == {7}
    for best, source in zip(found, sources, strict=True):
        log_p = log_softmax(logits_of(name, weights, source, [0, *best.ids[:-1]]))
        expected = log_p[range(len(best.ids)), best.ids].sum() / ((5 + len(best.ids)) / 6) ** 3
        assert best.score == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if name not in WRITERS])
def test_one_pass_gives_the_oracles_likeliest_output(name):
    prompts = [text for text, _ in PAIRS]
    found, sources, weights = sample(name, Sampling(0), prompts)
    examples = MODELS[name][0].example_format
    for best, text, source in zip(found, prompts, sources, strict=True):
        ids = np.broadcast_to(logits_of(name, weights, source).argmax(-1), len(source)).tolist()
        assert best.text == examples.decode(Prompt(text, source[:-1]), ids, Alphabet())


@pytest.mark.parametrize("setting", ["label_smoothing", "z_loss"])
def test_similarity_refuses_the_settings_of_a_softmax(setting):
    with pytest.raises(UserError, match=setting):
        parts.Similarity(encoder=ENCODER, **SIZES, **{setting: 0.1})


@pytest.mark.slow
def test_similarity_tells_each_pair_from_the_other_pairings():
    model = parts.Similarity(encoder=ENCODER, **SIZES)
    rows, batch = rows_and_batch(model, PAIRS[:3])
    examples = list(rows.in_order())

    def formula(weights):
        odds = [
            [oracles.similarity(model, weights, a["source"], b["targets"]) for b in examples]
            for a in examples
        ]
        losses = np.logaddexp(0, odds * (1 - 2 * np.eye(3)))
        return losses.sum() + 3 * np.trace(losses)

    def total(**batch):
        batch = MaskedBatch(batch, model.example_format.mask(batch))
        scores = mtf.reduce_sum(model.predict_targets(batch).log_probabilities())
        return model.default_objective().losses(model, batch, None, {}).mean.total - scores * 3

    check_against(formula, total, batch, "batch:batch,heads:model")


def test_a_target_that_is_longer_than_its_input_is_refused_where_it_must_fit():
    with pytest.raises(UserError, match="the target has 3 tokens, and this model gives at most"):
        pair_rows([("ab", "abc")], MODELS["shuffle"][0].example_format, 8)
