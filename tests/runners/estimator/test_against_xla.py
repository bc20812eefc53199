import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import mtf_lib
from tests.commands import TINY_T5, finish, losses, mtf, spawn, train, train_arguments
from tests.exchange.runs import succeed
from tests.exchange.test_saved_model import BYTES, export, served, text_of
from tests.images import TILES, TINY_RESNET, tiled_transformer, train_on_images
from tests.moe.test_commands import TOP_2, assert_same_routing
from tests.promises.store import STORED, trained

MESH = "--mesh=batch:2,model:2"


def under_xla(*arguments):
    """Runs an `mtf` command with the xla runner, in the environment that has it."""
    if "XLA_PYTHON" not in os.environ:
        pytest.skip("XLA_PYTHON must name the Python of an environment without the extra")
    result = finish(spawn(*arguments, "--runner=xla", python=os.environ["XLA_PYTHON"]))
    assert result.status == 0, result.err
    return result


def test_it_goes_on_from_runs_that_xla_stored(tmp_path):
    folder = shutil.copytree(STORED / "v1", tmp_path / "v1")
    expected = json.loads((folder / "losses.json").read_text())
    for name, mesh in ("experts", MESH), ("imported", "--mesh=batch:1"):
        assert trained(folder, name, 4, mesh) == pytest.approx(expected[name], rel=1e-4)


@pytest.mark.slow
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
    (actual,) = mtf(*evaluate, f"--model_dir={ours}", MESH).records
    (expected,) = under_xla(*evaluate, f"--model_dir={theirs}").records
    assert actual == pytest.approx(expected, rel=1e-4)

    sample = ["sample", "--json", "--max_new_tokens=8", *(f"--prompt={n} and" for n in range(5))]
    actual = mtf(*sample, f"--model_dir={ours}", MESH).records
    assert actual == under_xla(*sample, f"--model_dir={theirs}").records


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "more"), [("sft", []), ("dpo", []), ("dpo", ["--lora=2"]), ("reward", [])]
)
def test_post_training_agrees(tmp_path, tuning, objective, more):
    under_xla(*tuning(objective, tmp_path / "xla", *more))
    succeed(*tuning(objective, tmp_path / "estimator", MESH, "--runner=estimator", *more))
    np.testing.assert_allclose(losses(tmp_path / "estimator"), losses(tmp_path / "xla"), rtol=1e-4)


@pytest.mark.slow
def test_experts_agree_and_drop_the_same_tokens(tmp_path, text_file):
    under_xla(*train_arguments(tmp_path / "xla", text_file, "--mesh=batch:1", *TOP_2))
    train(tmp_path / "estimator", text_file, MESH, *TOP_2)
    assert_same_routing(tmp_path / "estimator", tmp_path / "xla")
    sample = ["sample", f"--model_dir={tmp_path}/xla", "--json", "--max_new_tokens=8"]
    assert mtf(*sample, "--mesh=batch:2").records == under_xla(*sample).records


@pytest.mark.slow
def test_an_encoder_decoder_trains_scores_and_searches_alike(tmp_path, pairs_file):
    ours = tmp_path / "estimator"
    theirs = tmp_path / "xla"
    under_xla(*train_arguments(theirs, pairs_file, "--mesh=batch:1", *TINY_T5))
    train(ours, pairs_file, "--mesh=model:2", *TINY_T5)
    np.testing.assert_allclose(losses(ours), losses(theirs), rtol=1e-4)

    search = ["sample", "--json", "--beam_size=2", "--prompt=after 8", "--prompt=1"]
    for command in search, ["score", f"--input={pairs_file}"]:
        actual = mtf(*command, f"--model_dir={theirs}", MESH).records
        expected = under_xla(*command, f"--model_dir={theirs}").records
        for record in expected:
            number = "score" if "score" in record else "log_prob"
            record[number] = pytest.approx(record[number], rel=1e-4)
        assert actual == expected


@pytest.mark.slow
def test_a_predictor_and_both_exports_work_here(tmp_path, pairs_run):
    prompts = ["after 8", "1"]
    sample = ["sample", f"--model_dir={pairs_run}", "--json", *(f"--prompt={x}" for x in prompts)]
    expected = [record["output"] for record in under_xla(*sample).records]
    succeed("export", f"--model_dir={pairs_run}", f"--output={tmp_path}/out")
    succeed("import", f"--from={tmp_path}/out", f"--model_dir={tmp_path}/back")
    with mtf_lib.Predictor(tmp_path / "back", mesh="model:2") as predict:
        assert [predict(prompt) for prompt in prompts] == expected
    export(pairs_run, tmp_path / "served")
    actual = served(tmp_path / "served", [[*BYTES.encode(x), 1] for x in prompts])
    assert list(map(text_of, actual)) == expected


def test_xla_is_refused_here_by_name(tmp_path, text_file):
    result = mtf(*train_arguments(tmp_path, text_file, "--runner=xla"))
    assert result.status == 2
    assert "needs jax" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resnet", "student", "transformer"])
def test_models_of_images_agree(kind, tmp_path, image_folders, resnet_run):
    student = [*TINY_RESNET, f"--teacher={resnet_run}"]
    model = {"resnet": TINY_RESNET, "student": student, "transformer": tiled_transformer()}[kind]
    shared_flags = [f"--data={image_folders}", "--steps=4", "--log_every=1", *model]
    under_xla("train", f"--model_dir={tmp_path}/xla", *shared_flags, "--mesh=batch:1")
    run = train_on_images(tmp_path / "estimator", image_folders, *model, *TILES)
    np.testing.assert_allclose(losses(run), losses(tmp_path / "xla"), rtol=1e-4)
    if kind == "transformer":
        command = "sample", f"--model_dir={run}", "--num_images=2", "--mesh=model:2"
        ours = succeed(*command, f"--output={tmp_path}/a").out.split()
        theirs = under_xla(*command, f"--output={tmp_path}/b").out.split()
        assert [Path(x).read_bytes() for x in ours] == [Path(x).read_bytes() for x in theirs]
