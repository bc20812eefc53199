"""Auxiliary targets, scheduled sampling, regression and edits, and the figures of evaluation."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies
from scipy import stats

from mtf_lib import Trainer, UserError, parts
from mtf_lib.data.examples import edits
from mtf_lib.interfaces.loss import MaskedBatch
from mtf_lib.jobs.evaluation.sari import sari
from mtf_lib.objectives.classification import roc_auc
from mtf_lib.objectives.regression import regression_figures
from tests import formulas
from tests.families.checks import MESH, check_against
from tests.meshes import DEFAULT_LAYOUT, Letters, compute, normal, pair_rows, tiny_model, tiny_t5

PAIRS = [("abc", "fed"), ("", "d"), ("dead", "cabbed"), ("a", ""), ("fade", "bead")]
T5 = tiny_t5(vocab_size=8)
ENCODER = parts.Encoder(
    vocab_size=8, max_length=16, d_model=16, encoder=T5.encoder, regression=True
)


def batch_of(model, pairs):
    rows = pair_rows(pairs, model.example_format, 16)
    return {name: ("batch length", x) for name, x in next(rows.once(4, range(4))).items()}


def masked(model, batch):
    return MaskedBatch(batch, model.example_format.mask(batch))


@pytest.mark.slow
def test_auxiliary_targets_are_those_of_earlier_places_in_the_same_example():
    model = tiny_model(layers=1, vocab_size=8)

    def formula(weights):
        nats = [[], [], []]
        for prompt, target in PAIRS:
            ids = Letters().encode(f" {prompt}{target}.")
            hidden = formulas.through(model, weights, "decoder", weights["embedding"][ids[:-1]])
            tables = [
                weights["embedding"],
                *(weights[f"training_only/back_{n}"] for n in (1, 2)),
            ]
            for back, table in enumerate(tables):
                log_p = formulas.log_softmax(hidden @ table[:8].T / 4)
                places = range(len(prompt) + back, len(hidden))
                nats[back] += [-log_p[place, ids[place + 1 - back]] for place in places]
        return np.mean(nats[0]) + 0.5 * (np.mean(nats[1]) + np.mean(nats[2]))

    def total(**batch):
        objective = parts.AuxiliaryTargets(shifts=2, weight=0.5)
        return objective.losses(model, masked(model, batch), None, {}).minimized

    check_against(formula, total, batch_of(model, PAIRS), DEFAULT_LAYOUT)


@pytest.mark.slow
def test_a_share_of_no_own_tokens_changes_nothing(tmp_path):
    block = replace(T5.decoder.block, dropout_rate=0.2)
    model = replace(T5, decoder=replace(T5.decoder, block=block), vocab_size=258)
    data = dict(zip(("inputs", "targets"), map(list, zip(*PAIRS, strict=True)), strict=True))

    def losses(name, objective, mesh="batch:1"):
        with Trainer(model, tmp_path / name, objective=objective, mesh=mesh) as trainer:
            return [x["loss"] for x in trainer.train(data, steps=3, log_every=1)]

    usual = losses("usual", None)
    assert losses("none", parts.ScheduledSampling(share=0)) == pytest.approx(usual, rel=1e-6)
    half = parts.ScheduledSampling(warmup_steps=0)
    whole = losses("half", half)
    assert whole != pytest.approx(usual, rel=1e-4)
    assert losses("split", half, MESH) == pytest.approx(whole, rel=1e-5)


def test_scheduled_sampling_replaces_only_earlier_targets_by_the_models_own():
    # Logits this large leave nothing to chance.
    model = tiny_model(layers=1, vocab_size=8, embedding_stddev=1e4)
    objective = parts.ScheduledSampling(share=1, warmup_steps=0)

    def mixed(**batch):
        batch = masked(model, batch)
        inputs = objective.mixed_inputs(model, batch, batch.mask.graph.random)
        return {"mixed": inputs, "logits": model.predict_targets(batch).logits}

    batch = batch_of(model, PAIRS)
    found = compute(mixed, batch, MESH)
    inputs, targets, position = (batch[name][1] for name in ("inputs", "targets", "position"))
    was_target = (position > 0) & (np.roll(targets, 1, 1) >= 0)
    own = np.roll(found["logits"][..., :8].argmax(-1), 1, 1)
    assert was_target.any() and (found["mixed"] == np.where(was_target, own, inputs)).all()


def test_regression_is_least_squares_on_the_encoders_mean():
    pairs = [("abc", "1.5"), ("f", "-2e1"), ("dead", "0"), ("fade", " 7")]

    def formula(weights):
        means = [
            formulas.encode(ENCODER, weights, Letters().encode(f"{x}.")).mean(0) for x, _ in pairs
        ]
        predicted = np.ravel(means @ weights["labels"] + weights["labels_bias"])
        return np.mean((predicted - [float(y) for _, y in pairs]) ** 2)

    def total(**batch):
        loss = ENCODER.default_objective().losses(ENCODER, masked(ENCODER, batch), None, {})
        return loss.mean.value

    check_against(formula, total, batch_of(ENCODER, pairs), DEFAULT_LAYOUT)
    for target in "1,5", "nan", "1e39":
        with pytest.raises(UserError, match="the target must be a number"):
            batch_of(ENCODER, [("a", target)])


@pytest.mark.slow
def test_a_regressors_samples_are_the_numbers_that_it_is_evaluated_by(tmp_path):
    data = {"inputs": ["a", "bb", "ccc"], "targets": ["1", "2.5", "-4"]}
    model = replace(ENCODER, vocab_size=258, adds_start=True)
    with Trainer(model, tmp_path, mesh=MESH) as trainer:
        trainer.train(data, steps=3)
        predicted = np.float64(trainer.sample(data["inputs"]))
        figures = trainer.evaluate(data)
    for name, value in regression_figures(np.float64(data["targets"]), predicted).items():
        assert figures[name] == pytest.approx(value, rel=1e-4)


def test_the_figures_of_regression():
    true, other = normal(50), normal(50, seed=1)
    line = stats.linregress(true + other, true)
    fitted = line.slope * (true + other) + line.intercept
    rmse = np.linalg.norm(true - fitted) / 50**0.5
    expected = {"rmse": rmse, "r_squared": line.rvalue**2, "pearson": line.rvalue}
    assert regression_figures(true, fitted) == pytest.approx(expected, rel=1e-5)
    assert regression_figures(np.ones(2), np.zeros(2)) == {"rmse": 1}


def test_roc_auc_counts_the_pairs_that_are_in_order():
    scores = np.array([0.1, 0.4, 0.4, 0.8, 0.3])
    assert roc_auc(np.array([0, 0, 1, 1, 1], bool), scores) == pytest.approx(4.5 / 6)


def test_sari_by_hand():
    source, output, reference = ["a", "b", "c"], ["a", "d"], ["a", "b", "d"]
    words = 1 + 2 / 3 + 1 / 2  # Adds d; keeps a but not b; deletes c rightly, and b wrongly.
    pairs = 0 + 0 + 1 / 2
    triples = 0 + 1 + 1
    assert sari(source, output, reference) == pytest.approx((words + pairs + triples + 3) / 12)
    assert sari(source, reference, reference) == 1


@given(*[strategies.lists(strategies.integers(2, 5), max_size=12)] * 2)
def test_edits_rebuild_the_target(source, target):
    ids = [x for edit in edits.edits(source, target) for x in edit]
    assert edits.edited(source, ids) == target
    assert source != target or len(ids) <= 3
