import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf as mesh_tf
from mtf_lib.compat.tensorflow import tf
from mtf_lib.core.step import building
from mtf_lib.core.variables import Constant, weight
from mtf_lib.optim.guard import SkipSteps
from tests.commands import losses, metrics, mtf, saved_bytes, train, train_arguments
from tests.meshes import held_variables, make_runner


def test_spikes_and_non_finite_steps_change_nothing_and_a_lasting_rise_is_accepted():
    runner = make_runner()
    with building(runner.placement) as graph:
        norm, count = (
            graph.input("norm", dtype=tf.float32),
            weight(graph.mesh, "count", [], Constant(0)),
        )
        skipped, updates = SkipSteps(4)({"count": count + 1}, mesh_tf.zeros_like(norm), norm)
        step = graph.finish("test", {"skipped": skipped}, updates)
    runner.initialize(list(step.variables.values()), seed=0)
    norms = [1, 2, np.nan, 50, np.inf, 1, *[10] * 10]
    with runner.running(step, [{"norm": x} for x in norms]) as advance:
        found = [bool(output["skipped"]) for output in advance(len(norms))]
    assert found[:7] == [False, False, True, True, True, False, True]
    assert not found[-1]
    assert held_variables(runner)["count"] == found.count(False)


@pytest.mark.slow
def test_a_run_counts_its_skipped_steps_and_gives_up_on_endless_ones(tmp_path, text_file):
    skipping = [
        "--mesh=batch:1",
        "--gin_param=Update.skip=@SkipSteps()",
        "--gin_param=learning_rate=1e22",
    ]
    train(tmp_path, text_file, *skipping, "--steps=1")
    before = saved_bytes(tmp_path)
    train(tmp_path, text_file, *skipping, "--steps=4")
    assert [line["skipped_steps"] for line in metrics(tmp_path)] == [0, 1, 2, 3]
    assert saved_bytes(tmp_path) == before
    result = mtf(*train_arguments(tmp_path, text_file, *skipping, "--steps=200"))
    assert result.status == 2
    assert "100 steps up to step 104 were skipped" in result.err


@pytest.mark.slow
def test_skipping_spikes_can_be_turned_on_and_off_in_a_run(tmp_path, text_file, trained_run):
    spikes = ["--gin_param=Update.skip=@SkipSteps()", "--gin_param=SkipSteps.spike_factor=5"]
    for steps, more in (3, []), (6, spikes), (10, ["--gin_param=Update.skip=None"]):
        train(tmp_path, text_file, "--mesh=batch:1", f"--steps={steps}", *more)
    np.testing.assert_allclose(losses(tmp_path), losses(trained_run), rtol=1e-5)
