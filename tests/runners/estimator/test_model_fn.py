import shutil

import numpy as np
import pytest

import mtf_lib
from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.settings import Data
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.runners.estimator.estimators import Tpu, make_estimator
from tests.commands import MACROS, mtf
from tests.runners.estimator import fake_tpu

BINDINGS = [f"{name} = {value}" for name, value in MACROS.items()]
PROMPTS = {"prompts": [[0, 0, 51]] * 4, "padding": [1] * 4, "example": list(range(4))}


def input_fn(batches):
    stacked = {name: np.int32([batch[name] for batch in batches]) for name in batches[0]}
    return lambda params: tf.data.Dataset.from_tensor_slices(stacked)


def model_fn(mesh):
    bindings = [*BINDINGS, f"Run.mesh = '{mesh}'"]
    return mtf_lib.estimator_model_fn(["models/lm_base.gin"], bindings, max_new_tokens=5)


@pytest.fixture
def rows(text_file):
    return Data(str(text_file), sequence_length=16).training_rows(
        ByteVocabulary(), ContinuationExamples()
    )[0]


@pytest.mark.slow
def test_a_users_estimator_gets_the_results_of_the_commands(tmp_path, text_file, trained_run, rows):
    config = tf1.estimator.tpu.RunConfig(model_dir=str(tmp_path / "own"))
    estimator = tf1.estimator.tpu.TPUEstimator(
        model_fn("batch:2,model:2"), config=config, use_tpu=False, train_batch_size=4
    )
    batches = [next(rows.shuffled(4, range(4), 0, 4 * step)) for step in range(10)]
    estimator.train(input_fn(batches))
    actual = estimator.evaluate(input_fn(list(rows.once(4, range(4)))))
    (expected,) = mtf("eval", f"--model_dir={trained_run}", f"--data={text_file}").records
    assert actual["global_step"] == 10
    assert actual["loss_per_token"] == pytest.approx(expected["loss"], rel=1e-5)

    ours = tf.train.latest_checkpoint(shutil.copytree(trained_run, tmp_path / "ours"))
    samples = estimator.predict(input_fn([PROMPTS]), checkpoint_path=ours)
    sample = ["sample", f"--model_dir={trained_run}", "--json", "--max_new_tokens=5"]
    expected = [x["output"] for x in mtf(*sample, *["--prompt=1"] * 4).records]
    assert [ByteVocabulary().decode(x["tokens"].tolist()) for x in samples] == expected


@pytest.mark.parametrize("mode", ["train", "eval", "infer"])
def test_it_builds_for_a_tpu(mode, monkeypatch, tmp_path, rows):
    fake_tpu.install(monkeypatch)
    api = tf1.estimator.tpu
    config = make_estimator(model_fn("batch:1"), Tpu(), 10, str(tmp_path)).config
    sizes = {f"{name}_batch_size": 4 for name in ("train", "eval", "predict")}
    config = config.replace(save_checkpoints_steps=10)
    estimator = api.TPUEstimator(model_fn("batch:2,model:4"), config=config, **sizes)
    batch = PROMPTS if mode == "infer" else next(rows.once(4, range(4)))
    graph, _ = fake_tpu.build_graph(estimator, input_fn([batch]), mode)
    assert "CrossReplicaSum" in {op.type for op in graph.get_operations()}
    assert "embedding:0" in [x.name for x in graph.get_collection("variables")]
