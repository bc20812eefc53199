"""Each family as users meet it: its gin file, the commands, and the names that its file uses."""

import ast
import importlib

import pytest

import mtf_lib
from mtf_lib.data.settings import Data
from mtf_lib.exchange.hugging_face.differences import differences
from mtf_lib.planning.job import Job
from mtf_lib.planning.savings import Savings
from mtf_lib.runners.choice import default_runner
from tests.commands import MACROS, ROOT, losses, metrics, mtf
from tests.families.pictures import OF_IMAGES, bindings, write_pairs
from tests.families.shipped import ALL_FAMILIES, FAMILIES, OF_ARRAYS, data_for
from tests.meshes import tiny_model

MODELS = ROOT / "mtf_lib/models"
FOLDERS = ["recurrent", "convolutional", "graphs", "images"]
FOLDERS += ["speech", "video", "questions"]
FILES = [
    *(
        x
        for folder in FOLDERS
        for x in MODELS.glob(f"{folder}/*.py")
        # These are written inside the package: each has a kind of input or decoder of its own.
        if x.stem not in ("resnet", "image_transformer", "whisper")
    ),
    *(MODELS / f"transformers/{x}.py" for x in ("seq2edits", "similarity", "neural_assistant")),
    *(MODELS / f"transformers/{x}_transformer.py" for x in ("latent", "flow")),
]


def test_a_family_imports_only_public_names():
    public = {name: getattr(mtf_lib, name) for name in mtf_lib.__all__}
    public |= {name: getattr(mtf_lib.parts, name) for name in mtf_lib.parts.__all__}
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mtf_lib"):
                module = importlib.import_module(node.module)
                for name in (x.name for x in node.names):
                    assert public.get(name) is getattr(module, name), (path.name, name)


@pytest.mark.slow
@pytest.mark.skipif(default_runner() != "estimator", reason="the next test covers the other runner")
@pytest.mark.parametrize("name", ALL_FAMILIES)
def test_it_takes_a_step_under_the_estimator(name, tmp_path, unoptimized_graphs):
    if name in OF_IMAGES:
        data, more = write_pairs(tmp_path), bindings(name, "Training.pictures=0")
    else:
        data, more = data_for(name, tmp_path), [f"{key}={value}" for key, value in MACROS.items()]
        # Without XLA a convolution has operations for every tap.
        more += ["SliceNet.encoder_layers=1", "SliceNet.windows=[3,3,3,3]"] * (name == "slice_net")
    result = mtf(
        *("train", f"--model_dir={tmp_path}/run", "--mesh=model:2", f"--data={data}", "--steps=1"),
        *(f"--gin_file=models/{name}.gin", *(f"--gin_param={x}" for x in more)),
    )
    assert result.status == 0, result.err
    assert metrics(tmp_path / "run")[0]["gradient_norm"] > 0


@pytest.mark.skipif(default_runner() != "xla", reason="the estimator takes minutes for each")
@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_it_trains_evaluates_and_gives_outputs_in_bfloat16(name, tmp_path):
    settings = MACROS | {"activation_dtype": "'bfloat16'", "warmup_steps": 1, "learning_rate": 0.01}
    more = ["SliceNet.encoder_layers=1"] * (name == "slice_net")
    more += [f"{key}={value}" for key, value in settings.items()]
    data = data_for(name, tmp_path)
    usual = f"--model_dir={tmp_path}/run", "--mesh=batch:2,model:2"
    result = mtf(
        *("train", *usual, f"--gin_file=models/{name}.gin", f"--data={data}", "--steps=8"),
        *("--log_every=1", f"--eval_data={data}", *(f"--gin_param={x}" for x in more)),
    )
    assert result.status == 0, result.err
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0]
    if name in OF_ARRAYS:
        result = mtf("sample", *usual, f"--input={data}", f"--output={tmp_path}/out.jsonl")
    elif "similarity" in name:
        result = mtf("score", *usual, f"--input={data}")
    else:
        result = mtf("sample", *usual, "--prompt=yes", "--max_new_tokens=3")
    assert result.status == 0, result.err


def refusal(name, tmp_path, data, *more):
    settings = (f"--gin_param={key}={value}" for key, value in MACROS.items())
    arguments = f"--model_dir={tmp_path}/run", f"--gin_file=models/{name}.gin", f"--data={data}"
    result = mtf("train", *arguments, "--steps=0", "--mesh=batch:1", *settings, *more)
    assert result.status == 2, result.err
    return result.err


def test_data_that_a_family_would_misread_is_refused(tmp_path):
    graphs = data_for("graph_attention", tmp_path)
    one_type = "--gin_param=MessagePassing.node_types=1"
    assert "holds 1, but with its settings" in refusal(
        "graph_attention", tmp_path, graphs, one_type
    )
    (tmp_path / "long.tsv").write_text(f"{'a' * 16}\tb\nc\td\n")
    assert "edits need it whole" in refusal(
        "transformer_seq2edits", tmp_path, tmp_path / "long.tsv"
    )


def test_a_reversible_stack_is_not_taken_for_a_plain_one():
    block = mtf_lib.parts.Block([("dense", mtf_lib.parts.FeedForward(8))])
    reversible = mtf_lib.parts.ReversibleStack(block, 2)
    assert "a ReversibleStack" in "".join(differences(reversible, mtf_lib.parts.Stack(block, 2)))
    job = Job(tiny_model(decoder=reversible), mtf_lib.parts.Update(), Data())
    assert job.saving(Savings(recompute=True)).model == job.model
