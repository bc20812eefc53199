"""Objectives of one's own, written with public names alone."""

import numpy as np
import pytest

import mtf_lib
from mtf_lib import Loss, Mean, UserError, mtf, parts
from mtf_lib.core.layout import Placement
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.training.step import training_step
from tests.formulas import log_softmax
from tests.meshes import ROWS, SEGMENT, check_splits, normal, tiny_model

X = normal(8, 4)


def plain(rate, **settings):
    return parts.Update(parts.SGD(0), parts.Schedule("constant", rate), **settings)


class Pair(mtf_lib.Model):
    inputs = {"x": ("features:4", "float32")}  # noqa: RUF012

    def outputs(self, batch):
        return [mtf_lib.linear(batch["x"], name, [batch["x"].shape[1]], []) for name in "ab"]


class Opposed(mtf_lib.Objective):
    """Both losses depend on both weights, and each trains only one."""

    def __init__(self, second="b"):
        self.second = second

    def losses(self, model, batch, random, frozen):
        a, b = model.outputs(batch)
        with_momentum = parts.SGD(0.5)
        return {
            "near": Loss(Mean.of(mtf.square(a - b), batch.mask), variables="a"),
            "far": Loss(
                Mean.of(-a * b, batch.mask), variables=self.second, optimizer=with_momentum
            ),
        }


def test_each_loss_trains_its_own_weights_with_its_own_optimizer(tmp_path):
    settings = {"objective": Opposed(), "batch_size": 8, "update": plain(0.1, microbatches=2)}
    with mtf_lib.Trainer(Pair(), tmp_path, "batch:2", **settings) as trainer:
        trainer.train({"x": X}, steps=0)
        a, b = (np.float64(trainer.variables()[name]) for name in "ab")
        lines = trainer.train({"x": X}, steps=3, log_every=1)
        figures, trained = trainer.evaluate({"x": X[:5]}), trainer.variables()
    velocity, gram = 0, X.T @ X / len(X)
    for line in lines:
        near, far = (a - b) @ gram @ (a - b), -a @ gram @ b
        assert [line["loss"], line["near_loss"], line["far_loss"]] == pytest.approx(
            [near, near, far], rel=1e-4
        )
        velocity = 0.5 * velocity - gram @ a
        a, b = a - 0.1 * 2 * gram @ (a - b), b - 0.1 * velocity
    np.testing.assert_allclose([trained["a"], trained["b"]], [a, b], atol=1e-5)
    assert figures["examples"] == 5
    assert figures["far_loss"] == pytest.approx(-np.mean((X[:5] @ a) * (X[:5] @ b)), rel=1e-4)


class Returns(mtf_lib.Objective):
    def __init__(self, make):
        self.make = make

    def losses(self, model, batch, random, frozen):
        return self.make(model.outputs(batch)[0], batch.mask)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (Opposed("*"), "different optimizers train 'a'"),
        (Opposed("c"), "Loss.variables 'c' matches no variable"),
        (Returns(lambda y, mask: y), "Returns.losses must return a Loss"),
        (Returns(lambda y, mask: Loss(y)), "'loss' must be a Mean"),
        (Returns(lambda y, mask: Loss(Mean.of(mtf.reduce_sum(y), mask))), "boolean mask with no"),
        (Returns(lambda y, mask: Loss(Mean.of(y, mask), minimized=y)), "must be a scalar"),
        (
            Returns(lambda y, m: Loss(Mean.of(y, m), metrics={"step": Mean.of(y, m)})),
            "Returns gives 'step', a name that the logs use",
        ),
        (None, "Pair has no method `loss`"),
    ],
)
def test_a_mistake_in_an_objective_is_named(objective, message):
    with pytest.raises(UserError, match=message):
        training_step(Pair(), parts.Update(), Placement(), 4, 1, None, LoadedObjective(objective))


def test_each_tokens_log_probability_has_a_gradient():
    targets = np.random.default_rng(0).integers(2, 50, (4, 8))
    inputs = ROWS | dict.fromkeys(("inputs", "targets"), ("batch length", targets))

    def fn(**batch):
        predictions = tiny_model(layers=1).predict_targets(batch)
        each = predictions.log_probabilities()
        (slope,) = mtf.gradients([mtf.reduce_sum(mtf.square(each))], [predictions.logits])
        return {"y": each, "logits": predictions.logits, "slope": slope}

    found = check_splits(fn, inputs)
    all_ids = log_softmax(found["logits"][..., :50])
    expected = np.take_along_axis(all_ids, targets[..., None], -1)[..., 0] * (SEGMENT > 0)
    np.testing.assert_allclose(found["y"], expected, atol=1e-5)
    slope = 2 * expected[..., None] * (np.eye(50)[targets] - np.exp(all_ids))
    np.testing.assert_allclose(found["slope"][..., :50], slope, atol=1e-4)


def test_a_drawn_batch_has_the_very_tokens_that_were_sampled(tmp_path):
    """Random bytes are no UTF-8, so their text would be tokenized as something else."""
    seen = []

    def draw(metrics, run):
        (output,) = run.sample(["a"], max_new_tokens=10)
        batch = run.make_batch(["a", "b"], [output, "c"])
        seen.extend([output, batch["targets"][:2], batch["segment"].sum(1)])

    with mtf_lib.Trainer(tiny_model(vocab_size=258, layers=1), tmp_path, "batch:1") as trainer:
        trainer.train({"text": ["abc"]}, steps=1, callbacks=[draw])
        assert type(trainer.sample("a", 10)) is str
    output, targets, lengths = seen
    assert len(output.encode()) > 10 == len(output.token_ids)
    assert targets[0, 1:11].tolist() == output.token_ids
    assert targets[1, :3].tolist() == [-1, ord("c") + 2, 1]
    assert lengths[:3].tolist() == [11, 3, 0]


def letters():
    return tiny_model(vocab_size=6, max_length=4, layers=1)


class Reinforce(mtf_lib.Objective):
    """Rewards the id 5 after the prompt [2], and logs how far the model is from a reference."""

    on_policy = True
    extra_inputs = {"advantage": ("", "float32")}  # noqa: RUF012

    def __init__(self, reference):
        self.frozen_models = {"reference": reference}

    def draw_batch(self, run, batch, step):
        prompts = [[2]] * len(batch["inputs"])
        outputs = run.sample(prompts, max_new_tokens=1, seed=step)
        rewards = np.array([output == [5] for output in outputs], float)
        return run.make_batch(prompts, outputs) | {"advantage": rewards - rewards.mean()}

    def losses(self, model, batch, random, frozen):
        ours = model.predict_targets(batch, random).log_probabilities()
        with frozen["reference"] as reference:
            theirs = reference.predict_targets(batch).log_probabilities()
        drift = Mean.of(mtf.abs(ours - theirs), batch.mask)
        unused = mtf_lib.weight(ours.mesh, "baseline", [], mtf_lib.Constant(0))
        ours += unused * 0  # Sampling must do without the objective's own weights.
        return Loss(Mean.of(-ours * batch["advantage"], batch.mask), metrics={"drift": drift})


@pytest.mark.slow
def test_an_objective_draws_its_batches_and_reads_a_frozen_model(tmp_path):
    data = {"text": [[2, 3]]}
    with mtf_lib.Trainer(letters(), tmp_path / "base", vocab="ids") as base:
        base.train(data, steps=0)

    def train(name, mesh, steps):
        settings = {"objective": Reinforce(tmp_path / "base"), "update": plain(1.0)}
        with mtf_lib.Trainer(letters(), tmp_path / name, mesh, **settings) as trainer:
            lines = trainer.train(data, steps, log_every=1)
            assert not any("reference" in name for name in trainer.variables())
            return lines, trainer.sample([[2]] * 16, max_new_tokens=1)

    lines, outputs = train("whole", "batch:1", 30)
    assert outputs.count([5]) >= 14
    assert lines[0]["drift"] < 1e-5 and lines[-1]["drift"] > 0.3
    train("split", "batch:2,model:2", 2)
    with mtf_lib.Trainer(letters(), tmp_path / "base", update=plain(1.0)) as base:
        base.train(data, steps=1)  # The resumed run keeps the reference that it began with.
    resumed, _ = train("split", "batch:2,model:2", 4)
    for name in "loss", "drift":
        expected = [line[name] for line in lines[:4]]
        assert [line[name] for line in resumed] == pytest.approx(expected, abs=1e-4)
