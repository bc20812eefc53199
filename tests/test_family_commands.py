"""Each kind of model with each command, objective and option: it works, or is refused at once."""

import functools
import re
import shutil

import pytest

from mtf_lib.runners.choice import default_runner
from tests.commands import MACROS, mtf
from tests.exchange.runs import succeed
from tests.families import pictures
from tests.media import tiny
from tests.media.test_splits import data_and_bindings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(default_runner() != "xla", reason="the estimator takes minutes for each"),
]
KINDS = {
    "lstm": "lstm_seq2seq",
    "vit": "vit",
    "autoencoder": "autoencoder_basic",
    "speech": "transformer_librispeech",
    "video": "next_frame_epva",
    "questions": "vqa_self_attention",
    "policy": "feed_forward_categorical_policy",
}
_NEW_RUN = "train --model_dir=NEW --init_from=RUN --steps=1 DATA"
USES = {
    "eval": "eval --model_dir=RUN DATA",
    "eval in int8": "eval --model_dir=RUN --weights=int8 DATA",
    "sample": "sample --model_dir=RUN --input=INPUT",
    "score": "score --model_dir=RUN --input=INPUT",
    "classify": "classify --model_dir=RUN --input=INPUT",
    "attack": "attack --model_dir=RUN --attack=fgsm --epsilon=1 DATA",
    "play": "play --model_dir=RUN --episodes=2",
    "bleu": "bleu --model_dir=RUN --input=LINES --reference=LINES --max_new_tokens=2",
    "prune": "prune --model_dir=RUN --sparsity=0.5 DATA",
    "prune to a run": "prune --model_dir=RUN --sparsity=0.5 --output=NEW",
    "inspect": "inspect --model_dir=RUN",
    "inspect data": "inspect --model_dir=RUN --data",
    "average": "average --model_dir=RUN --output=NEW",
    "plan": "plan --model_dir=RUN",
    "export": "export --model_dir=RUN --output=NEW",
    "lora over int8": f"{_NEW_RUN} --lora=2 --weights=int8",
    "stages": f"{_NEW_RUN} --mesh=stage:2 --layout=layers:stage",
    "microbatches": f"{_NEW_RUN} --gin_param=Update.microbatches=2",
    "teacher": f"{_NEW_RUN} --teacher=RUN",
    **{x: f"{_NEW_RUN} --objective={x}" for x in ("sft", "dpo", "reward", "adversarial", "ppo")},
    "grpo": f"{_NEW_RUN} --objective=grpo --reward=tests.test_family_commands.length",
}
FOR_ALL = {"eval", "eval in int8", "prune", "prune to a run", "inspect", "average", "plan"}
FOR_ALL |= {"lora over int8", "microbatches"}
# A model with no stack takes stages, with a warning that they split nothing.
WORKS = {
    "lstm": {"sample", "score", "bleu", "inspect data", "teacher", "sft", "stages"},
    "vit": {"classify", "attack", "export", "teacher", "adversarial", "sft"},
    "autoencoder": {"sample", "export", "stages"},
    "speech": {"sample", "sft"},
    "video": {"sample", "export", "stages"},
    "questions": {"sample"},
    "policy": {"play", "ppo", "export", "stages"},
}


def length(completions, **_):
    return list(map(len, completions))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, pairs_file, image_folders):
    @functools.cache
    def run_and_data(kind):
        folder, name = tmp_path_factory.mktemp(kind), KINDS[kind]
        if kind == "lstm":
            data, bindings = pairs_file, [f"{key}={x}" for key, x in MACROS.items()]
        elif name in pictures.OF_IMAGES:
            data, bindings = image_folders, pictures.bindings(name, "Training.pictures=0")
        elif kind == "policy":
            data, bindings = None, tiny.bindings(name, "Environment.name='CartPole-v1'")
        else:
            data, more = data_and_bindings(name, folder)
            bindings = tiny.bindings(name, more)
        succeed(
            *("train", f"--model_dir={folder}/run", f"--gin_file=models/{name}.gin", "--steps=1"),
            *("--mesh=batch:1", *[f"--data={data}"] * bool(data)),
            *(f"--gin_param={x}" for x in bindings),
        )
        return folder / "run", data

    return run_and_data


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", KINDS)
def test_it_works_or_is_refused_before_anything_compiles(kind, use, trained, tmp_path):
    run, data = trained(kind)
    (lines := tmp_path / "lines.txt").write_text("after 8\n")
    paths = {"RUN": shutil.copytree(run, tmp_path / "run"), "NEW": tmp_path / "new", "LINES": lines}
    paths |= {"INPUT": data or lines, "DATA": f"--data={data}"}
    command, *flags = (x for x in USES[use].split() if data or x != "DATA")
    flags = [re.sub("|".join(paths), lambda name: str(paths[name[0]]), x) for x in flags]
    takes_mesh = command not in ("average", "export") and "--mesh" not in USES[use]
    result = mtf(command, *flags, *["--mesh=batch:1"] * takes_mesh)
    print(result.err.splitlines()[-1:])
    if use in FOR_ALL | WORKS[kind]:
        assert result.status == 0, result.err
    else:
        assert result.status == 2 and "Compiling" not in result.err, result.err
