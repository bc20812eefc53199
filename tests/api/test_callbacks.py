import numpy as np
import pytest

import mtf_lib
from mtf_lib import UserError, mtf, parts
from mtf_lib.checkpoint.reading import checkpoints

DATA = {"x": np.ones((4, 1))}


class Slope(mtf_lib.Model):
    """Its one weight falls by exactly 1 in each step."""

    inputs = {"x": ("one:1", "float32")}  # noqa: RUF012

    def predict(self, batch):
        return batch["x"] * mtf_lib.weight(batch["x"].mesh, "w", [], mtf_lib.Constant(0))

    def loss(self, batch, training):
        return mtf.reduce_sum(self.predict(batch), output_shape=batch["x"].shape[:1])


@pytest.fixture
def trainer(tmp_path):
    update = parts.Update(parts.SGD(0), parts.Schedule("constant", 1))
    with mtf_lib.Trainer(Slope(), tmp_path, "batch:2", batch_size=4, update=update) as trainer:
        yield trainer


def test_a_callback_sees_each_line_with_its_weights_and_may_stop(trainer, tmp_path):
    seen = []

    def note(metrics, run):
        seen.append(metrics)
        assert run.variables()["w"] == run.predict(DATA)[0, 0] == -metrics["step"]
        assert trainer.evaluate(DATA)["loss"] == -metrics["step"]  # It restores no checkpoint.
        for call in trainer.close, lambda: trainer.train(DATA, 1):
            with pytest.raises(UserError, match="train"):
                call()
        return len(seen)  # Only True stops.

    callbacks = [note, lambda metrics, run: metrics["step"] == 6]
    lines = trainer.train(DATA, 100, DATA, callbacks=callbacks, log_every=3, eval_every=4)
    assert seen == lines
    assert [(x["step"], "eval_loss" in x) for x in seen] == [(3, False), (4, True), (6, False)]
    last = checkpoints(str(tmp_path))[-1]
    assert (last.step, last.progress.final) == (6, True)
    assert trainer.train(DATA, 8)[-1]["loss"] == -7


def test_a_callback_that_fails_loses_no_step(trainer, tmp_path):
    with pytest.raises(ZeroDivisionError):
        trainer.train(DATA, 100, callbacks=[lambda metrics, run: 1 / 0], log_every=7)
    assert trainer.variables()["w"] == -7
    with pytest.raises(UserError, match=r"must take \(metrics, run\)"):
        trainer.train(DATA, 100, callbacks=[lambda metrics: None])
