from dataclasses import replace

import numpy as np
import pytest

import mtf_lib
from mtf_lib import UserError, mtf, parts
from mtf_lib.compat.tensorflow import tf
from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.settings import Data
from mtf_lib.data.vocabulary.kinds import IdVocabulary
from tests.meshes import assert_same, normal, tiny_t5

SGD = parts.Update(parts.SGD(momentum=0), parts.Schedule("constant", 0.1))
DATA = {"x": normal(10, 4), "y": normal(10, seed=1)}


class Regression(mtf_lib.Model):
    def __init__(self):
        self.inputs = {"x": ("features:4", "float32"), "y": ("", "float32")}

    def predict(self, batch):
        x = batch["x"]
        w = mtf_lib.weight(x.mesh, "w", [x.shape[1]], mtf_lib.Constant(0))
        return mtf.einsum([x, w], [x.shape[0]])

    def loss(self, batch, training):
        return mtf.square(self.predict(batch) - batch["y"])


@pytest.mark.slow
def test_a_dataset_is_read_in_order_across_evaluations_and_a_resume(tmp_path):
    dataset = tf.data.Dataset.from_tensor_slices(DATA)
    update = replace(SGD, microbatches=2)
    with mtf_lib.Trainer(Regression(), tmp_path, "batch:2", batch_size=4, update=update) as run:
        run.train(dataset.batch(3), 3, dataset.filter(lambda _: True), eval_every=2)
    with mtf_lib.Trainer(Regression(), tmp_path, "", batch_size=4, update=SGD) as run:
        metrics = run.train(dataset.batch(3), 5)
    x, y, w = DATA["x"], DATA["y"], np.zeros(4)
    for rows in np.arange(20).reshape(5, 4) % 10:
        w -= 0.1 * 2 * x[rows].T @ (x[rows] @ w - y[rows]) / 4
    assert [line["step"] for line in metrics if "eval_loss" in line] == [2, 3]

    with mtf_lib.Trainer(Regression(), tmp_path, "a:2", "features:a", batch_size=4) as run:
        np.testing.assert_allclose(run.variables()["w"], w, atol=1e-6)
        np.testing.assert_allclose(run.predict({"x": x}), x @ w, atol=1e-6)
        expected = {"loss": np.mean((x @ w - y) ** 2), "examples": 10}
        assert run.evaluate(DATA) == pytest.approx(expected)


class Normalized(Regression):
    def loss(self, batch, training):
        return mtf.layers.batch_norm(batch["x"], training, 0.5, name="norm")[0]


def test_upstreams_batch_norm_moves_its_statistics(tmp_path):
    with mtf_lib.Trainer(Normalized(), tmp_path, "batch:2", batch_size=10) as run:
        run.train(DATA, 20)
        found = run.variables()
    np.testing.assert_allclose(found["norm/bn_moving_mean"], DATA["x"].mean(0), atol=1e-4)
    np.testing.assert_allclose(found["norm/bn_moving_variance"], DATA["x"].var(0), atol=1e-4)


class TwoBack(mtf_lib.TextModel):
    """Reads the last two tokens, and has a weight for each place."""

    def predict(self, ids, context):
        length, hidden = ids.shape[1], mtf.Dimension("hidden", 32)
        x = mtf_lib.weight(ids.mesh, "places", [length, hidden], mtf_lib.Normal(0.01))
        for back in range(2):
            table = mtf_lib.weight(ids.mesh, f"back{back}", [self.vocab, hidden], mtf_lib.Normal(1))
            x += mtf.gather(table, mtf.shift(ids, back, length, wrap=False), self.vocab)
        return mtf.layers.dense(mtf.relu(x), self.vocab, [hidden], name="out")


@pytest.mark.slow
def test_a_text_model_learns_and_decodes_token_ids(tmp_path):
    rows = np.array([[2, 5, 6, 7, 1, 0], [3, 5, 8, 9, 4, 0]] * 8)
    update = parts.Update(parts.AdamW(), parts.Schedule("constant", 0.03))
    model = TwoBack(vocab_size=10, max_length=6)
    with mtf_lib.Trainer(model, tmp_path, "a:2", "hidden:a", vocab="ids", update=update) as run:
        run.train({"text": rows}, 60)
        # All but the choice of the first token is certain.
        found = run.evaluate(tf.data.Dataset.from_tensor_slices(rows))
        assert found["tokens"] == 88 and found["loss"] == pytest.approx(np.log(2) / 5.5, abs=0.01)
        assert run.sample([[2], [3, 5]], temperature=0) == [[5, 6, 7], [8, 9, 4]]
    with mtf_lib.Trainer(model, tmp_path, "batch:2") as run:
        assert run.sample([[2, 5], [3]], beam_size=2) == [[6, 7], [5, 8, 9, 4]]


@pytest.mark.slow
def test_pairs_in_memory_train_as_their_file_does(tmp_path, pairs_file):
    inputs, targets = zip(
        *(x.split("\t") for x in pairs_file.read_text().splitlines()), strict=True
    )
    forms = pairs_file, {"inputs": inputs, "targets": np.array(targets)}
    forms += (tf.data.Dataset.from_tensor_slices((list(inputs), list(targets))).batch(7),)
    found = []
    for number, data in enumerate(forms):
        with mtf_lib.Trainer(tiny_t5(vocab_size=258), tmp_path / str(number), "") as run:
            run.train(data, 2)
            found.append(run.variables())
    for other in found[1:]:
        assert_same(other, found[0], 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": DATA["x"]}, "lacks 'y'"),
        (
            DATA | {"x": normal(10, 3)},
            r"shape \[10, 3\], but the model takes \[examples, features=4",
        ),
        (DATA | {"y": normal(9)}, "differ in their numbers of examples"),
        (DATA | {"y": ["a"] * 10}, "not an array of numbers"),
        ({name: x[:0] for name, x in DATA.items()}, "is empty"),
        (DATA["x"], "not ndarray"),
    ],
)
def test_bad_data_is_named(data, message, tmp_path):
    with (
        mtf_lib.Trainer(Regression(), tmp_path, "") as run,
        pytest.raises(UserError, match=message),
    ):
        run.train(data, 1)


def test_a_loss_must_be_given_for_each_example(tmp_path):
    class Averaged(Regression):
        def loss(self, batch, training):
            return mtf.reduce_mean(super().loss(batch, training))

    with pytest.raises(UserError, match=r"Averaged.loss must give 'loss' for each example"):
        mtf_lib.Trainer(Averaged(), tmp_path, "").train(DATA, 1)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"text": tf.ragged.constant([[2, 3], [4]]), "weight": [0.5, 1]}, 5),
        (tf.data.Dataset.from_generator(lambda: ["2 3", "4"], tf.string), 5),
        (
            {"text": np.arange(2, 9)},
            "Example 1 of the data must be a string, or a row of token ids",
        ),
        ({"text": b"2 3"}, "must be a list of examples"),
        ({"text": [[2, 0, 3]]}, "'0' is not a token id from 2 to 9"),
        ({"words": ["2"]}, "needs 'text'"),
    ],
)
def test_text_is_read_or_refused(data, expected):
    settings = Data(sequence_length=8)
    how = IdVocabulary(10), ContinuationExamples()
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            settings.given_rows(data, *how)
    else:
        (batch,) = settings.given_rows(data, *how).once(1, [0])
        assert batch["targets"][0, :expected].tolist() == [2, 3, 1, 4, 1]
