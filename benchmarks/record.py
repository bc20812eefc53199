"""Runs small commands on the CPU, and keeps each program with what it was given and what it gave.

`replay.py` repeats them on an accelerator, where only JAX need be installed. The large steps of
`compare.py gpu --programs` are kept too, and not run.
"""

import argparse
import contextlib
import io
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from calls import recording
from compare import DECODED_ON_A_GPU, TRAINED_ON_A_GPU
from worker_mtf_lib import build, configuration
from workload import Workload

from mtf_lib.cli.main import run
from mtf_lib.core.layout import Placement
from mtf_lib.core.step import Step
from mtf_lib.core.weight_settings import WeightSettings
from mtf_lib.data.vocabulary.kinds import IdVocabulary
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import GenerationShape
from mtf_lib.decoding.steps import decoding_step
from mtf_lib.jobs.sampling.requests import token_rules
from mtf_lib.runners.xla.lowering import lower

SIZES = {"d_model": 32, "d_ff": 64, "num_heads": 2, "d_kv": 64, "num_layers": 2, "batch_size": 4}
SIZES |= {"sequence_length": 128, "num_experts": 4, "expert_hidden_size": 96, "warmup_steps": 100}
PICTURES = ["image_size=8", "batch_size=4"]
SAVING = ["Stack.loop=True", "Stack.recompute=True", "Update.microbatches=2"]
# The shipped model, and its other settings. Without dropout, attention is a kernel.
CASES = {
    "dense": ("lm_base", ["dropout_rate=0"]),
    "dropout": ("lm_base", ["dropout_rate=0.1"]),
    "looped": ("lm_base", ["dropout_rate=0", *SAVING]),
    "llama": ("llama", ["SelfAttention.num_kv_heads=1"]),
    "switch": ("lm_switch", ["dropout_rate=0"]),
    "dropless": ("lm_dropless", ["dropout_rate=0"]),
    "t5": ("t5", ["dropout_rate=0"]),
    "resnet": ("resnet_small", ["ResNet.stage_blocks=[1, 1]", "ResNet.stage_filters=[8, 16]"]),
}


def commands(model: str, bindings: list[str], folder: str) -> Iterator[list[str]]:
    data, sizes = "generated:reverse@validation", [f"{k}={x}" for k, x in SIZES.items()]
    if model.startswith("resnet"):
        data, sizes = f"{folder}/images.npz", PICTURES
        pictures = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3))
        np.savez(data, image=pictures, label=np.arange(12) % 3)
    settings = [f"--gin_param={x}" for x in (*sizes, *bindings)]
    run_folder = f"--model_dir={folder}/run"
    yield [
        *("train", run_folder, f"--gin_file=models/{model}.gin", *settings),
        *(f"--data={data}", "--holdout=0.25" if sizes is PICTURES else "--holdout=0.02"),
        "--steps=5",
    ]
    for way in ("--temperature=1", "--beam_size=3") if sizes is not PICTURES else ():
        yield ["sample", run_folder, "--prompt=abcd", "--max_new_tokens=8", way]


def record(case: Path, model: str, bindings: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        os.environ["MTF_CACHE_DIR"] = scratch
        with recording(case):
            for command in commands(model, bindings, scratch):
                if run(command):
                    raise SystemExit(f"{case.name} has failed.")


def decoding(w: Workload) -> Step:
    """The step of `mtf sample --weights bfloat16`, for as many new tokens as a prompt has."""
    vocabulary, half = IdVocabulary(w.vocab), w.length // 2
    model = configuration(w).model(vocabulary).with_weight_settings(WeightSettings("bfloat16"))
    shape = GenerationShape(w.rows, half, half)
    return decoding_step(model, Placement(), shape, Sampling(0), token_rules(vocabulary))


def record_timed(folder: Path) -> None:
    steps = {name: build(w, Placement()) for name, w in TRAINED_ON_A_GPU.items()}
    steps |= {name: decoding(w) for name, w in DECODED_ON_A_GPU.items()}
    folder.mkdir(parents=True)
    for name, step in steps.items():
        (folder / f"{name}.json").write_text(lower(step).to_json())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    folder = parser.parse_args().folder
    record_timed(folder / "timed")
    for (name, (model, bindings)), dtype in itertools.product(
        CASES.items(), ["float32", "bfloat16"]
    ):
        own = [*bindings, f"activation_dtype='{dtype}'"]
        record(folder / "checked" / f"{name}-{dtype}", model, own)


if __name__ == "__main__":
    main()
