"""YellowFin and Diet Adam, on a mesh, against their formulas."""

import numpy as np
import pytest

import mtf_lib
from mtf_lib import UserError, mtf, parts
from mtf_lib.core.layout import Placement
from mtf_lib.jobs.training.step import training_step
from tests.meshes import normal, tiny_model

CURVATURE = np.float32([[1, 2, 3, 4], [8, 7, 6, 5]])


class Quadratic(mtf_lib.Model):
    """Its gradient is `curvature * (w - centre)`."""

    def __init__(self, shape="rows:2,d_ff:4"):
        self.inputs = {"centre": (shape, "float32"), "curvature": (shape, "float32")}

    def loss(self, batch, training):
        examples, *dims = batch["centre"].shape
        w = mtf_lib.weight(batch["centre"].mesh, "w", dims, mtf_lib.Constant(0))
        return (
            mtf.reduce_sum(
                batch["curvature"] * mtf.square(batch["centre"] - w), output_shape=[examples]
            )
            / 2
        )


def trained(model, optimizer, rate, data, steps, folder):
    update = parts.Update(optimizer, parts.Schedule("constant", rate))
    with mtf_lib.Trainer(model, folder, update=update, mesh="model:2", batch_size=1) as trainer:
        trainer.train(data, steps=steps // 2)
    with mtf_lib.Trainer(model, folder, update=update, mesh="model:2", batch_size=1) as trainer:
        trainer.train(data, steps=steps)
        return trainer.variables()["w"]


def test_yellowfin_follows_its_formulas_across_a_resume(tmp_path):
    centre, sums, squares = 3 * normal(2, 4), {}, []
    w = change = np.zeros((2, 4))
    for step in range(1, 13):

        def average(name, x, step=step):
            sums[name] = 0.9 * sums.get(name, 0) + 0.1 * x
            return sums[name] / (1 - 0.9**step)

        g = CURVATURE * (w - centre)
        squares.append((g**2).sum())
        low, high = average("low", min(squares[-3:])), average("high", max(squares[-3:]))
        square = average("square", squares[-1])
        variance = max(square - (average("g", g) ** 2).sum(), 1e-6 * square)
        distance = average("distance", average("norm", squares[-1] ** 0.5) / square)
        roots = np.roots([1, -3, 3 + (distance * low) ** 2 / (2 * variance), -1])
        spread = (high / low) ** 0.5
        root = max(roots[np.abs(roots.imag).argmin()].real, (spread - 1) / (spread + 1))
        change = root**2 * change + 2 * (1 - root) ** 2 / low * g
        w = w - change
    data = {"centre": centre[None], "curvature": CURVATURE[None]}
    found = trained(Quadratic(), parts.YellowFin(0.9, window=3), 2.0, data, 12, tmp_path)
    np.testing.assert_allclose(found, w, rtol=2e-3)


def test_yellowfin_cannot_see_one_weight_at_a_time():
    update = parts.Update(parts.ByPattern([("*", parts.YellowFin())]))
    with pytest.raises(UserError, match=r"make it Update\.optimizer"):
        training_step(tiny_model(layers=1), update, Placement(), 2, 4)


def test_diet_adam_rounds_to_its_levels_without_bias(tmp_path):
    spacing, ones = 10 / 32767, np.ones((1, 100, 100), np.float32)
    model, data = Quadratic("rows:100,d_ff:100"), {"centre": 100 * ones, "curvature": ones}
    levels = trained(model, parts.DietAdam(), 0.3 * spacing, data, 2, tmp_path) / spacing
    np.testing.assert_allclose(levels, levels.round(), atol=1e-4)
    shares = np.bincount(levels.round().astype(int).ravel()) / levels.size
    assert shares == pytest.approx([0.49, 0.42, 0.09], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [parts.DietAdam(limit=1000.0), parts.YellowFin()])
def test_a_loop_and_a_mesh_change_nothing(optimizer, tmp_path):
    def weights(loop, mesh):
        stack = parts.Stack(parts.Block([("dense", parts.FeedForward(8))]), 2, loop=loop)
        update = parts.Update(optimizer, parts.Schedule("constant", 0.01))
        model = tiny_model(decoder=stack, vocab_size=258)
        with mtf_lib.Trainer(model, tmp_path / str(loop), update=update, mesh=mesh) as trainer:
            trainer.train({"text": ["one two"]}, steps=3)
            return trainer.variables()

    plain, looped = weights(False, "batch:1"), weights(True, "batch:2,model:2")
    for name in (x for x in plain if "block" in x and "optimizer" not in x):
        np.testing.assert_allclose(looped[name], plain[name], atol=1e-5, err_msg=name)
