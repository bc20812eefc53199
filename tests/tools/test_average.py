import numpy as np
import pytest

from mtf_lib.checkpoint import slices
from mtf_lib.compat.tensorflow import tf
from tests.commands import mtf, saved_steps, train


@pytest.fixture(scope="module")
def run(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("run")
    return train(folder, text_file, "--mesh=batch:1", "--steps=6", "--save_every=2")


def weights(model_dir, step):
    """As TensorFlow itself reads them."""
    reader = tf.train.load_checkpoint(f"{next(model_dir.glob(f'checkpoints/*{step}'))}/model")
    names = reader.get_variable_to_shape_map().keys() - {"global_step"}
    return {name: reader.get_tensor(name) for name in names}


@pytest.mark.parametrize(("more", "steps"), [([], [2, 4, 6]), (["--checkpoints", 4, 2], [2, 4])])
def test_the_mean_of_the_weights_alone_is_a_run(run, more, steps, tmp_path, monkeypatch, text_file):
    monkeypatch.setattr(slices, "_PIECE_BYTES", 400)
    assert mtf("average", f"--model_dir={run}", f"--output={tmp_path}", *more).status == 0
    assert saved_steps(tmp_path) == steps[-1:]
    found, each = weights(tmp_path, steps[-1]), [weights(run, step) for step in steps]
    assert found.keys() == {name for name in each[0] if not name.startswith("optimizer/")}
    for name, value in found.items():
        np.testing.assert_allclose(value, np.mean([x[name] for x in each], 0), atol=1e-6)
    result = mtf("eval", f"--model_dir={tmp_path}", f"--data={text_file}", "--mesh=batch:1")
    assert result.records[0]["step"] == steps[-1]
    assert (
        "--init_from" in mtf("train", f"--model_dir={tmp_path}", "--steps=9", "--mesh=batch:1").err
    )


def test_nothing_is_overwritten_or_left_out(run, tmp_path):
    assert "already holds a run" in mtf("average", f"--model_dir={run}", f"--output={run}").err
    result = mtf("average", f"--model_dir={run}", f"--output={tmp_path}", "--last=4")
    assert "has 3 checkpoint(s), not 4" in result.err
