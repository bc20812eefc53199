import functools

import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.random import RandomStream
from mtf_lib.models.transformers.denoiser import MASK, Denoiser, MaskNoise, ModelNoise, ZipfNoise
from tests import formulas
from tests.meshes import ROWS, SEGMENT, check_splits, compute, tiny_t5

denoiser = functools.partial(Denoiser, encoder=tiny_t5().encoder, max_length=8, d_model=16)
TARGETS = np.random.default_rng(0).integers(0, 50, (4, 8))
BATCH = {"targets": ("batch length", TARGETS), **ROWS}


def stream(x):
    return RandomStream(mtf.constant(x.mesh, 7, dtype=tf.int32))


def test_noise_has_its_rate_and_its_weights():
    def fn(targets):
        noises = {"mask": MaskNoise(0.3), "zipf": ZipfNoise(0.5)}
        return {k: x({"targets": targets}, 20, stream(targets))[0] for k, x in noises.items()}

    found = compute(fn, {"targets": ("batch length", np.full((100, 1000), 20))})
    assert set(np.unique(found["mask"])) == {MASK, 20}
    assert (found["mask"] == MASK).mean() == pytest.approx(0.3, abs=0.01)
    weights = 1 / (np.arange(20) + 10)
    shares = np.bincount(found["zipf"].ravel()) / 1e5
    np.testing.assert_allclose(shares, [*weights / weights.sum() / 2, 0.5], rtol=0.1)


def test_evaluation_scores_every_token_and_masks_a_row_alike_anywhere():
    model = denoiser(vocab_size=50, eval_noise=MaskNoise(0.4))

    def fn(**batch):
        return {
            "ids": model.corrupt(batch, None)[0],
            "nats": model.predict_targets(batch).scores().nats,
        }

    found = compute(fn, BATCH, "batch:2,model:2")
    assert 4 < (found["ids"] == MASK).sum() < 20
    turned = compute(fn, {name: (dims, x[::-1]) for name, (dims, x) in BATCH.items()})
    np.testing.assert_array_equal(turned["ids"][::-1], found["ids"])

    weights = found | {"encoder/embedding": np.vstack([found["embedding"], found["mask"]])}
    for row, number in np.argwhere([np.isin(range(4), row[row > 0]) for row in SEGMENT]):
        part = SEGMENT[row] == number
        x = formulas.encode(model, weights, found["ids"][row, part])
        log_p = formulas.log_softmax(formulas.output_logits(model, found, x))
        expected = -log_p[range(len(x)), TARGETS[row, part]]
        np.testing.assert_allclose(found["nats"][row, part], expected, atol=2e-5)


@pytest.mark.slow
def test_a_model_as_noise_trains_alongside_on_any_mesh():
    model = denoiser(vocab_size=50, noise=ModelNoise(denoiser))

    def minimized(**batch):
        predictions = model.predict_targets(batch, stream(batch["targets"]))
        return predictions.cross_entropy().with_auxiliary_terms()

    whole = check_splits(minimized, BATCH)
    assert np.abs(whole["d/training_only/embedding"]).max() > 0
