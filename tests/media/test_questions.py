"""The models of visual questions, against NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest

from mtf_lib import parts
from mtf_lib.compat.tensorflow import mtf
from tests import formulas
from tests.commands import slow
from tests.families.checks import check_against
from tests.families.oracles import dense, lstm_step, relu
from tests.formulas import log_softmax, softmax, under
from tests.meshes import normal

SIZES = {"vocab_size": 8, "max_length": 4, "d_model": 8, "d_ff": 4}
SIZES |= {"image_size": 8, "classes": list("abc")}
ENCODER = parts.Stack(parts.Block([("attention", parts.SelfAttention(2, 4))]), 1)
REGIONS, IDS, LENGTHS = normal(2, 4, 4), np.int32([[2, 3, 4, 5], [6, 7, 0, 0]]), np.int32([4, 2])


def glimpses(model, w, regions, words):
    state = [(np.zeros(8),) * 2]
    for word in np.tanh(words):
        question, state = lstm_step(word, state, under(w, "question/"))
    hidden = relu(dense(regions, w, "attention/regions") + question @ w["attention/question"])
    return np.concatenate([*softmax((hidden @ w["attention/logits"]).T) @ regions, question])


def transformer(model, w, regions, words):
    angles = np.arange(len(words))[:, None] * 1e-4 ** (np.arange(4) / 4)
    words = words + np.stack([np.sin(angles), np.cos(angles)], -1).reshape(words.shape)
    x = np.vstack([dense(regions, w, "regions") + w["places"], words])
    unplaced = SimpleNamespace(learned_positions=False, sinusoids=None, encoder=ENCODER)
    return formulas.through(unplaced, w, "encoder", x, len(x)).mean(0)


@pytest.mark.parametrize(
    ("model", "oracle"),
    [
        (parts.Glimpses(**SIZES), glimpses),
        slow(parts.QuestionTransformer(**SIZES, encoder=ENCODER), transformer),
    ],
    ids=["glimpses", "transformer"],
)
def test_values_and_gradients_are_the_formulas(model, oracle):
    def total(regions, **batch):
        logits = model.answer(regions, batch, None).value
        answers = logits.shape[-1]
        second = mtf.one_hot(mtf.ones_like(batch["question_length"]), answers)
        return mtf.reduce_sum(mtf.log_softmax(logits, answers) * second)

    def of_one(w, regions, ids):
        x = oracle(model, w, np.float64(regions) * 2, w["embedding"][ids])
        return log_softmax(dense(relu(dense(x, w, "hidden")), w, "labels")[:3])[1]

    def formula(w):
        return sum(of_one(w, x, ids[:n]) for x, ids, n in zip(REGIONS, IDS, LENGTHS, strict=True))

    inputs = {"regions": ("batch,regions,_features", REGIONS), "question": ("batch,length", IDS)}
    inputs["question_length"] = "batch", LENGTHS
    check_against(formula, total, inputs, "regions:batch,answers:model,heads:model")
