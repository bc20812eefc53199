"""Every pair of job, runner, split, dtype, hosts and weights works, or is refused by name.

A job trains on from a run, by one objective, and then gives the result to a command. Both must give
what one device gives. Each environment runs its own runner's cases.
"""

import functools
import json
import re
from typing import NamedTuple

import pytest

from mtf_lib.runners.choice import default_runner
from tests.commands import MACROS, finish, losses, mtf, spawn
from tests.exchange.runs import succeed
from tests.families import pictures
from tests.media import tiny
from tests.media.test_splits import data_and_bindings
from tests.pairwise import covering_cases, leaves, refusals
from tests.post_training.inputs import GRPO

EVAL = "eval", "DATA"
CHAT = "sample", "--chat", "--prompt=Hi", "--json", "--max_new_tokens=3"
PLAY = "play", "--episodes=4"
ATTACK = "attack", "--attack=fgsm", "--epsilon=1", "DATA"
# The model, the flags that it is trained with, and the command.
JOBS = {
    "sft": ("llama", ["--objective=sft"], CHAT),
    "dpo": ("llama", ["--objective=dpo"], EVAL),
    "reward": ("llama", ["--objective=reward"], EVAL),
    "grpo": ("llama", ["--objective=grpo", *GRPO], CHAT),
    "distillation": ("lstm_seq2seq", ["TEACHER"], EVAL),
    "adversarial": ("vit", ["--objective=adversarial"], ATTACK),
    "autoencoder": ("autoencoder_vq", [], EVAL),
    "speech": ("transformer_librispeech", [], EVAL),
    "video": ("next_frame_basic_deterministic", [], EVAL),
    "questions": ("vqa_self_attention", [], EVAL),
    "ppo": ("feed_forward_categorical_policy", [], PLAY),
    "dqn": ("feed_forward_categorical_policy", [], PLAY),
}
_SIZES = [f"{key}={x}" for key, x in MACROS.items()]
_MODEL = "d_ff:x,heads:x"
MODEL_SPLITS = dict.fromkeys(JOBS, _MODEL) | dict.fromkeys(["autoencoder", "video"], "channels:x")
MODEL_SPLITS |= {"distillation": "vocab:x"}
SPLITS = {
    "batch": "batch:x",
    "model": None,
    "stored": "batch:x,stored.d_model:x,stored.channels:x",
    "stages": "layers:x",
}
WEIGHTS = {
    "whole": [],
    "lora": ["--lora=2"],
    "int8": ["--lora=2", "--weights=int8"],
    "int4": ["--lora=2", "--weights=int4"],
}


class Case(NamedTuple):
    job: str
    runner: str
    split: str
    dtype: str
    hosts: str
    weights: str


VALUES = JOBS, ["xla", "estimator"], SPLITS, ["float32", "bfloat16"], ["1", "2"], WEIGHTS
REFUSED = {
    ("estimator", "2"): "estimator runner is one process",
    **{("dqn", x): "DQN .* takes no --weights" for x in ("int8", "int4")},
}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, tuning, pairs_file, image_folders):
    """Gives the run that a job starts from, and its data."""

    @functools.cache
    def run_and_data(job):
        folder, name = tmp_path_factory.mktemp(job), JOBS[job][0]
        flags = []
        if name == "llama":
            data, bindings = tuning.files["sft"], [*_SIZES, "batch_size=8", "sequence_length=96"]
            flags = ["--chat_template=plain"]
        elif job == "distillation":
            data, bindings = pairs_file, list(_SIZES)
        elif name in pictures.OF_IMAGES:
            data, bindings = image_folders, pictures.bindings(name, "Training.pictures=0")
        elif name in tiny.POLICIES:
            data, bindings = None, tiny.bindings(name, tiny.PLAY[job])
            flags = ["--environment=CartPole-v1", f"--objective={job}"]
        else:
            data, more = data_and_bindings(name, folder)
            bindings = tiny.bindings(name, more)
        if "num_layers=1" in bindings and name not in pictures.GENERATORS:
            bindings += ["num_layers=2", *["decoder/Stack.num_layers=2"] * (job == "speech")]
        succeed(
            *("train", f"--model_dir={folder}/run", f"--gin_file=models/{name}.gin", "--steps=0"),
            *("--mesh=batch:1", *[f"--data={data}"] * bool(data), *flags),
            *(f"--gin_param={x}" for x in bindings),
        )
        return folder / "run", tuning.files.get(job, data)

    return run_and_data


def attempt(case, first, data, run, mesh, layout):
    """The results of training and of the command, or of training alone if that fails."""
    name, flags, command = JOBS[case.job]
    data_flags = [f"--data={data}"] * bool(data)
    training = ["train", f"--init_from={first}", "--steps=2", "--log_every=1", *data_flags]
    training += [x.replace("TEACHER", f"--teacher={first}") for x in flags]
    training += [*WEIGHTS[case.weights], f"--gin_param=activation_dtype='{case.dtype}'"]
    if name == "llama":
        training += ["--chat_template=plain", "--holdout=0"]
    command = [x.replace("DATA", f"--data={data}") for x in command]
    placed = f"--model_dir={run}", f"--mesh={mesh}", f"--layout={layout}", f"--runner={case.runner}"
    for words in training, command:
        if case.hosts == "1":
            yield mtf(*words, *placed)
        else:
            yield finish(spawn("launch", "local", "--hosts=2", "--", *words, *placed))


def outcome(results, run):
    for result in results:
        assert result.status == 0, result.err
    printed = [json.loads(x) for x in result.out.splitlines()]
    return losses(run) + leaves(printed)


def pytest_generate_tests(metafunc):
    cases = [x for x in covering_cases(Case, VALUES, REFUSED) if x.runner == default_runner()]
    metafunc.parametrize("case", cases, ids="-".join)


@pytest.mark.slow
def test_it_gives_what_one_device_does_or_is_refused(case, first_run, tmp_path, unoptimized_graphs):
    split, whole = tmp_path / "split", tmp_path / "whole"
    layout = SPLITS[case.split] or MODEL_SPLITS[case.job]
    results = attempt(case, *first_run(case.job), split, "x:2", layout)
    if refused := refusals(case, REFUSED):
        result = next(results)
        assert result.status == 2 and "Compiling" not in result.err, result.err
        assert re.search(f"Error: .*({REFUSED[refused[0]]})", result.err), result.err
        return
    found, alone = outcome(results, split), case._replace(hosts="1")
    expected = outcome(attempt(alone, *first_run(case.job), whole, "batch:1", "batch:batch"), whole)
    if case.dtype == "float32":
        assert found == [
            pytest.approx(x, rel=1e-3, abs=1e-5) if isinstance(x, float) else x for x in expected
        ]
    else:  # Rounding may change a choice between near ties, and with it all that follows.
        assert found[0] == pytest.approx(expected[0], rel=3e-2, abs=5e-2)
