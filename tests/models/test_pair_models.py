"""Packed rows on a split mesh, against the formulas on each pair alone."""

import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.layers.attention.full import CrossAttention
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.models.transformers.encoder import Encoder
from mtf_lib.models.transformers.language_model import PrefixLanguageModel
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.system.errors import UserError
from tests import formulas
from tests.commands import slow_except
from tests.meshes import (
    Letters,
    compute,
    every_attention,
    make_sampler,
    normal,
    pair_rows,
    tiny_model,
    tiny_t5,
)

PAIRS = [("abc", "fe"), ("", "d"), ("deadbeef", "cabbed"), ("a", ""), ("fade", "bead"), ("cc", "a")]
SIZES = {"vocab_size": 8, "max_length": 16, "d_model": 16}
EXPERTS = MixtureOfExperts(4, Experts(8))
MODELS = {
    "t5 with experts": tiny_t5(EXPERTS, **SIZES),
    "two stacks": tiny_t5(
        encoder=every_attention(),
        decoder=Stack(Block([("cross", CrossAttention(4, 4, 2, shared_kv=True))]), 1),
        share_embedding=False,
        learned_positions=True,
        **SIZES,
    ),
    "prefix": PrefixLanguageModel(decoder=every_attention(("experts", EXPERTS)), **SIZES),
    "continued": tiny_model(layers=1, **SIZES),
}


def check_loss_and_gradients(model, pairs, formula):
    rows = pair_rows(pairs, model.example_format, 16, target_length=12)
    assert len(rows) <= 4 < len(pairs)
    batch = {name: ("batch length", x) for name, x in next(rows.once(4, range(4))).items()}

    def fn(**batch):
        loss = model.predict_targets(batch).cross_entropy()
        weights = loss.minimized.graph.trainable_variables
        slopes = mtf.gradients([loss.minimized], [weight.value for weight in weights])
        found = {f"d/{w.name}": x for w, x in zip(weights, slopes, strict=True)}
        return found | {"loss": loss.minimized, "tokens": loss.mean.count}

    found = compute(fn, batch, "batch:2,model:2")
    weights = {key[2:]: np.float64(found[key[2:]]) for key in found if key.startswith("d/")}
    assert found["loss"] * found["tokens"] == pytest.approx(formula(weights), rel=1e-5)

    for key, weight in weights.items():
        nudge = 1e-6 * normal(*weight.shape)
        up, down = (formula(weights | {key: weight + h}) for h in (nudge, -nudge))
        slope = (found[f"d/{key}"] * nudge).sum() * found["tokens"]
        assert slope == pytest.approx((up - down) / 2, rel=2e-3, abs=1e-9), key


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_only_the_target_is_scored(name):
    model, encode = MODELS[name], Letters().encode

    def nats(weights):
        return -sum(formulas.log_prob(model, weights, encode(a), encode(f"{b}.")) for a, b in PAIRS)

    check_loss_and_gradients(model, PAIRS, nats)


def label_logits(model, weights, text):
    x = formulas.encode(model, weights, Letters().encode(f"{text}."))
    if model.label_each == "token":
        return formulas.output_logits(model, weights, x[:-1])
    starts = [n for n, letter in enumerate(text) if n == 0 or letter == " "]
    x = x.mean(0, keepdims=True) if model.label_each == "sequence" else x[starts]
    return x @ weights["labels"] + weights["labels_bias"]


TEXTS = ["ab c", "f", "dead beef a", "cab", "e e e"]
TARGETS = {
    "sequence": ["x", "z", "y", "y", "x"],
    "word": ["x y", "z", "y z x", "y", "z z x"],
    "token": ["cdef", "a", "abcdefabcde", "bbb", "fedcb"],
}


@pytest.mark.parametrize("each", slow_except(TARGETS, "sequence", "word"))
def test_an_encoder_is_scored_at_its_labels_and_gives_the_likeliest(each):
    labels = [] if each == "token" else list("xyz")
    model = Encoder(encoder=tiny_t5().encoder, label_each=each, classes=labels, **SIZES)
    names, separator = (labels, " ") if labels else (" .abcdef", "")
    pairs = list(zip(TEXTS, TARGETS[each], strict=True))

    def nats(weights):
        return -sum(
            log_p[names.index(label)]
            for text, target in pairs
            for log_p, label in zip(
                formulas.log_softmax(label_logits(model, weights, text)),
                target.replace(" ", ""),
                strict=True,
            )
        )

    check_loss_and_gradients(model, pairs, nats)
    sampler, weights = make_sampler(model, Generation())
    assert list(sampler(TEXTS, 0)) == [
        separator.join(names[n] for n in label_logits(model, weights, text).argmax(-1))
        for text in TEXTS
    ]


@pytest.mark.parametrize(
    ("target", "message"), [("x yy", "'yy' is not among"), ("x", "2 word.s., but the target has 1")]
)
def test_a_wrong_label_is_named(target, message):
    model = Encoder(encoder=every_attention(), label_each="word", classes=["x", "y"], **SIZES)
    with pytest.raises(UserError, match=f"line 7: .*{message}"):
        pair_rows([("a b", target, "line 7")], model.example_format, 16)
