import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.layers.sinusoids import Sinusoids
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from tests import formulas
from tests.commands import slow_except
from tests.meshes import POSITION, ROWS, SEGMENT, compute, every_attention, normal, tiny_model

IDS, TARGETS = np.random.default_rng(0).integers(0, 50, (2, 4, 8))
BATCH = {"inputs": ("batch length", IDS), "targets": ("batch length", TARGETS), **ROWS}
MODELS = {
    "base": tiny_model(),
    "modern": tiny_model(
        SelfAttention(4, 4, num_kv_heads=2, rotary=Rotary(), scale_logits=True),
        FeedForward(32, activation="swish", gated=True),
        learned_positions=False,
        scale_tied_output=False,
        sinusoids=Sinusoids(),
        embedding_scale=2.0,
        logit_cap=8.0,
    ),
    "experts": tiny_model(
        feed_forward=MixtureOfExperts(4, Experts(8, activation="swish", gated=True))
    ),
    "every attention": tiny_model(
        decoder=every_attention(
            ("dense", FeedForward(8, activation="gelu_exact", use_bias=True)), layers=2
        )
    ),
    "untied": tiny_model(
        SelfAttention(4, 4, num_kv_heads=1),
        FeedForward(32, activation="gelu"),
        LayerNorm(),
        tie_output=False,
    ),
}


def examples():
    for row, segments in enumerate(SEGMENT):
        for number in range(1, segments.max() + 1):
            yield row, segments == number


def formula_loss(model, weights):
    """Each example is computed alone."""
    nats = 0
    for row, part in examples():
        log_p = formulas.log_softmax(formulas.logits(model, weights, IDS[row, part]))
        nats -= log_p[POSITION[row, part], TARGETS[row, part]].sum()
    return nats / np.count_nonzero(SEGMENT)


def outputs(model):
    def fn(**batch):
        predictions = model.predict_targets(batch)
        loss = predictions.cross_entropy()
        weights = batch["inputs"].graph.trainable_variables
        slopes = mtf.gradients([loss.minimized], [weight.value for weight in weights])
        found = {"logits": predictions.logits, "loss": loss.minimized, "tokens": loss.mean.count}
        return found | {f"d/{w.name}": x for w, x in zip(weights, slopes, strict=True)}

    return compute(fn, BATCH, "batch:2,model:2")


@pytest.mark.parametrize("name", slow_except(MODELS, "base", "modern"))
def test_packed_logits_loss_and_gradients_follow_the_formulas(name):
    model, found = MODELS[name], outputs(MODELS[name])
    weights = {key[2:]: np.float64(found[key[2:]]) for key in found if key.startswith("d/")}
    for row, part in examples():
        expected = formulas.logits(model, weights, IDS[row, part])
        np.testing.assert_allclose(found["logits"][row, part, :50], expected, atol=5e-5)
    assert found["tokens"] == np.count_nonzero(SEGMENT)
    assert found["loss"] == pytest.approx(formula_loss(model, weights), rel=1e-5)

    for key, weight in weights.items():
        nudge = 1e-6 * normal(*weight.shape)
        up, down = (formula_loss(model, weights | {key: weight + h}) for h in (nudge, -nudge))
        slope = (found[f"d/{key}"] * nudge).sum()
        assert slope == pytest.approx((up - down) / 2, rel=2e-3, abs=1e-10), key


def test_bfloat16_activations_keep_float32_weights_and_gradients():
    found = outputs(tiny_model(activation_dtype="bfloat16"))
    assert found["logits"].dtype.name == "float32"
    assert found["embedding"].dtype == found["d/embedding"].dtype == np.float32
    weights = {key[2:]: found[key[2:]] for key in found if key.startswith("d/")}
    assert found["loss"] == pytest.approx(formula_loss(tiny_model(), weights), rel=0.02)
