import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import DEFAULT_LAYOUT
from mtf_lib.core.random import RandomStream
from mtf_lib.layers.losses import cross_entropy
from tests.formulas import log_softmax
from tests.meshes import ROWS, assert_same, check_splits, compute, normal, tiny_model

REAL = 9


@pytest.mark.parametrize(("smoothing", "z_loss"), [(0, 0), (0.1, 0.01)])
def test_cross_entropy_follows_the_formula_on_a_split_vocabulary(smoothing, z_loss):
    logits, labels = 3 * normal(4, 12), np.array([0, 8, 5, 6])

    def fn(logits, labels):
        found = cross_entropy(logits, labels, REAL, smoothing, z_loss)
        (slope,) = mtf.gradients([mtf.reduce_sum(found.objective)], [logits])
        return {"nats": found.nats, "objective": found.objective, "slope": slope}

    def objective(x):
        target = np.eye(REAL)[labels] * (1 - smoothing) + smoothing / REAL
        log_z = np.logaddexp.reduce(x[:, :REAL], -1)
        return -(target * log_softmax(x[:, :REAL])).sum(-1) + z_loss * log_z**2

    inputs = {"logits": ("batch vocab", logits), "labels": ("batch", labels)}
    placement = ("batch:2,model:4", "batch:batch,vocab:model")
    found, x = check_splits(fn, inputs, placement, gradients=False), np.float64(logits)
    slopes = [(objective(x + h) - objective(x - h)) / 2e-5 for h in 1e-5 * np.eye(12)]
    np.testing.assert_allclose(
        found["nats"], -log_softmax(x[:, :REAL])[range(4), labels], atol=1e-5
    )
    np.testing.assert_allclose(found["objective"], objective(x), atol=1e-5)
    np.testing.assert_allclose(found["slope"], np.transpose(slopes), atol=1e-5)


def test_a_loss_in_chunks_has_the_values_and_gradients_of_the_whole():
    ids = np.random.default_rng(0).integers(2, 50, (2, 4, 8))
    inputs = ROWS | {"inputs": ("batch length", ids[0]), "targets": ("batch length", ids[1])}

    def in_chunks(count):
        model = tiny_model(
            layers=1, label_smoothing=0.1, z_loss=0.01, loss_chunks=count, logit_cap=3.0
        )

        def fn(**batch):
            random = RandomStream(mtf.constant(batch["inputs"].mesh, 0, [], tf.int32))
            predictions = model.predict_targets(batch, random)
            loss = predictions.cross_entropy()
            operations = loss.minimized.graph.operations
            assert any("loop" in op.name for op in operations) == (count > 1)
            # Each token's log-probability gets a gradient of its own.
            each = predictions.log_probabilities()
            y = loss.minimized * 3 + mtf.reduce_sum(mtf.sin(each))
            return {"y": y, "nats": loss.mean.total, "each": each}

        return fn

    placement = "batch:2,model:2,width:2", f"{DEFAULT_LAYOUT},d_model:width"
    found = compute(in_chunks(4), inputs, *placement, gradients=True)
    assert_same(found, compute(in_chunks(1), inputs, gradients=True))
