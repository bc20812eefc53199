"""Every pair of family, runner, split, dtype, hosts and command works, or is refused by name.

A case that works must give what one device gives. Each environment runs its own runner's cases.
"""

import functools
import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from mtf_lib.runners.choice import default_runner
from tests.commands import MACROS, finish, metrics, mtf, spawn
from tests.exchange.runs import succeed
from tests.images import TINY_RESNET, tiled_transformer
from tests.pairwise import covering_cases, leaves, refusals


def text_model(name, *bindings):
    sizes = (f"{k}={x}" for k, x in MACROS.items())
    return [f"--gin_file=models/{name}.gin", *(f"--gin_param={x}" for x in (*sizes, *bindings))]


FAMILIES = {
    "language": text_model("lm_base"),
    "switch": text_model("lm_switch", "num_experts=4", "expert_hidden_size=8"),
    "t5": text_model("t5"),
    "prefix": text_model("prefix_lm"),
    "encoder": text_model("encoder"),
    "denoiser": text_model("denoiser"),
    "resnet": TINY_RESNET,
    "pixels": tiled_transformer(batch_size=4),
}
OF_IMAGES = "resnet", "pixels"
# The layout for a model of text, and for one of images.
SPLITS = {
    "batch": ("batch:x", "batch:x"),
    "model": ("heads:x,d_ff:x,vocab:x,expert_hidden:x", "heads:x,d_ff:x,channels:x"),
    "experts": ("batch:x,experts:x", "batch:x,experts:x"),
    "stored": ("batch:x,stored.d_model:x", "batch:x,stored.d_model:x,stored.channels:x"),
    "space": ("length:x", "rows:x"),
}


class Case(NamedTuple):
    family: str
    runner: str
    split: str
    dtype: str
    hosts: str
    command: str


COMMANDS = [
    "train",
    "eval",
    "sample",
    "score",
    "classify",
    "bleu",
    "prune",
    "inspect",
    "plan",
    "export",
]
VALUES = FAMILIES, ["xla", "estimator"], SPLITS, ["float32", "bfloat16"], ["1", "2"], COMMANDS
REFUSED = {
    ("estimator", "2"): "estimator runner is one process",
    **{("2", x): f"`mtf {x}` runs in one process" for x in ("plan", "export")},
    **{("2", "inspect", x): "runs in one process" for x in OF_IMAGES},
    **{(x, "classify"): "does not classify" for x in FAMILIES if x not in ("resnet", "encoder")},
    **{(x, y): "images|ResNet|ImageTransformer" for x in OF_IMAGES for y in ("score", "bleu")},
    **{("denoiser", x): "Denoiser" for x in ("sample", "score", "bleu", "export")},
    ("resnet", "sample"): "mtf classify",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory, text_file, pairs_file, image_folders):
    folder = tmp_path_factory.mktemp("data")
    (folder / "labels.tsv").write_text("".join(f"is {n} odd\t{n % 2}\n" for n in range(20)))
    (folder / "lines.txt").write_text("after 8\n1\n")
    own = {"t5": pairs_file, "prefix": pairs_file, "encoder": folder / "labels.tsv"}
    own |= dict.fromkeys(OF_IMAGES, image_folders)
    return dict.fromkeys(FAMILIES, text_file) | own | {x.stem: x for x in folder.iterdir()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data):
    @functools.cache
    def run_of(family):
        folder = tmp_path_factory.mktemp(family)
        settings = f"--data={data[family]}", *FAMILIES[family], "--steps=2", "--log_every=1"
        succeed("train", f"--model_dir={folder}", *settings, "--mesh=batch:1")
        return folder

    return run_of


def arguments(case, run, data):
    own, lines, short = data[case.family], data["lines"], "--max_new_tokens=4"
    has_text = case.family not in OF_IMAGES
    rest = {
        "train": ["--steps=4"],
        "eval": [f"--data={own}", "--no_decode"],
        "sample": [f"--input={lines}", "--json", short]
        if case.family != "pixels"
        else ["--num_images=2", f"--output={run}/images"],
        "score": [f"--input={data['labels']}"],
        "classify": [f"--input={lines if has_text else own}", "--json", "--logits"],
        "bleu": [f"--input={lines}", f"--reference={lines}", short],
        "prune": [f"--data={own}", "--sparsity=0.5"],
        "inspect": ["--json", *["--prompt=after", f"--html={run}/maps.html"] * has_text],
        "plan": ["--json"],
        "export": ["--format=saved_model", f"--output={run}/served", *[short] * has_text],
    }[case.command]
    return [
        case.command,
        f"--model_dir={run}",
        f"--gin_param=activation_dtype='{case.dtype}'",
        *rest,
    ]


def attempt(case, run, data, mesh, layout):
    placed = [f"--mesh={mesh}", f"--layout={layout}", f"--runner={case.runner}"]
    command = arguments(case, run, data)
    if case.command == "export":  # It takes no mesh, but the run has come from one.
        succeed(*arguments(case._replace(command="train"), run, data), *placed)
    else:
        command += placed
    if case.hosts == "1":
        return mtf(*command)
    return finish(spawn("launch", "local", "--hosts=2", "--", *command))


def outcome(case, run, result):
    assert result.status == 0, result.err
    if case.command in ("train", "export"):
        assert case.command == "train" or (run / "served/saved_model.pb").exists()
        return [x["loss"] for x in metrics(run)]
    if case.command == "plan":
        return [json.loads(result.out)["parameters"]]
    if (case.command, case.family) == ("sample", "pixels"):
        return [Path(x).read_bytes() for x in result.out.split()]
    return leaves([json.loads(x) for x in result.out.replace(str(run), "").splitlines()])


def pytest_generate_tests(metafunc):
    cases = [x for x in covering_cases(Case, VALUES, REFUSED) if x.runner == default_runner()]
    metafunc.parametrize("case", cases, ids="-".join)


@pytest.mark.slow
def test_it_gives_what_one_device_does_or_is_refused(case, trained, data, tmp_path):
    split, whole = (shutil.copytree(trained(case.family), tmp_path / x) for x in ("split", "whole"))
    result = attempt(case, split, data, "x:2", SPLITS[case.split][case.family in OF_IMAGES])
    assert "Traceback" not in result.err
    if refused := refusals(case, REFUSED):
        assert result.status == 2, result.err
        assert re.search(f"Error: .*({REFUSED[refused[0]]})", result.err), result.err
        return
    found, alone = outcome(case, split, result), case._replace(hosts="1")
    expected = outcome(alone, whole, attempt(alone, whole, data, "batch:1", "batch:batch"))
    assert expected
    exact = case.dtype == "float32"
    tolerance = {"rel": 1e-4, "abs": 1e-5} if exact else {"rel": 3e-2, "abs": 5e-2}
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, float):
            assert ours == pytest.approx(theirs, **tolerance)
        elif exact:  # In bfloat16, rounding may change a choice between near ties, and so a text.
            assert ours == theirs
