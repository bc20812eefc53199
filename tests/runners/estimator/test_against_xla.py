import os

import numpy as np
import pytest

from tests.commands import finish, losses, mtf, spawn, train, train_arguments
from tests.moe.test_commands import TOP_2, assert_same_routing

MESH = "--mesh=batch:2,model:2"


def under_xla(*arguments):
    if "XLA_PYTHON" not in os.environ:
        pytest.skip("XLA_PYTHON must name the Python of an environment without the extra")
    result = finish(spawn(*arguments, "--runner=xla", python=os.environ["XLA_PYTHON"]))
    assert result.status == 0, result.err
    return result


def test_the_runners_agree_and_resume_each_other(tmp_path, text_file):
    ours, theirs, mixed = (tmp_path / name for name in ("estimator", "xla", "mixed"))
    under_xla(*train_arguments(theirs, text_file, "--mesh=batch:1", "--save_every=3"))
    train(ours, text_file, MESH, "--runner=estimator", "--save_every=3")
    np.testing.assert_allclose(losses(ours), losses(theirs), rtol=1e-5)

    train(mixed, text_file, "--mesh=model:2", "--steps=3")
    under_xla(*train_arguments(mixed, text_file, "--mesh=batch:1", "--steps=7"))
    train(mixed, text_file, MESH)
    np.testing.assert_allclose(losses(mixed), losses(theirs), rtol=1e-5)

    evaluate = ["eval", f"--data={text_file}"]
    (found,) = mtf(*evaluate, f"--model_dir={ours}", MESH).records
    (expected,) = under_xla(*evaluate, f"--model_dir={theirs}").records
    assert found == pytest.approx(expected, rel=1e-4)

    sample = ["sample", "--json", "--max_new_tokens=8", *(f"--prompt={n} and" for n in range(5))]
    found = mtf(*sample, f"--model_dir={ours}", MESH).records
    assert found == under_xla(*sample, f"--model_dir={theirs}").records


def test_experts_agree_and_drop_the_same_tokens(tmp_path, text_file):
    under_xla(*train_arguments(tmp_path / "xla", text_file, "--mesh=batch:1", *TOP_2))
    train(tmp_path / "estimator", text_file, MESH, *TOP_2)
    assert_same_routing(tmp_path / "estimator", tmp_path / "xla")
    sample = ["sample", f"--model_dir={tmp_path}/xla", "--json", "--max_new_tokens=8"]
    assert mtf(*sample, "--mesh=batch:2").records == under_xla(*sample).records


def test_xla_is_refused_here_by_name(tmp_path, text_file):
    result = mtf(*train_arguments(tmp_path, text_file, "--runner=xla"))
    assert result.status == 2
    assert "needs jax" in result.err
