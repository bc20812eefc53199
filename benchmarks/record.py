"""Runs small commands on the CPU, and keeps each program with what it was given and what it gave.

`replay.py` repeats them on an accelerator, where only JAX need be installed. The large training
steps of `compare.py gpu --programs` are kept too, and not run.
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
import safetensors.numpy
from compare import ON_A_GPU
from worker_mtf_lib import build

from mtf_lib.cli.main import run
from mtf_lib.core.layout import Placement
from mtf_lib.core.variables import initial_values
from mtf_lib.runners.xla.executable import Executable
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


def record(folder: Path, model: str, bindings: list[str]) -> None:
    """Call N is `N.safetensors`, of the program `N.json` or else of the last one before it."""
    folder.mkdir(parents=True)
    numbers, call, last = itertools.count(), Executable.__call__, [None]

    def recorded(self: Executable, inputs: list, variables: dict) -> dict:
        program, path = self.program, folder / f"{next(numbers):03d}"
        if last[0] is not program:
            path.with_suffix(".json").write_text(program.to_json())
            last[0] = program
        arrays = {f"inputs/{x.name}": y for x, y in zip(program.inputs, inputs, strict=True)}
        outputs = call(self, inputs, variables)
        arrays |= {f"outputs/{name}": x for name, x in outputs.items()}
        arrays = {name: np.array(x, order="C") for name, x in arrays.items()}
        safetensors.numpy.save_file(arrays, path.with_suffix(".safetensors"))
        return outputs

    Executable.__call__ = recorded
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        os.environ["MTF_CACHE_DIR"] = scratch
        for command in commands(model, bindings, scratch):
            if run(command):
                raise SystemExit(f"{folder.name} has failed.")
    Executable.__call__ = call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    folder = parser.parse_args().folder
    (folder / "timed").mkdir(parents=True)
    for name, w in ON_A_GPU.items():
        step = build(w, Placement())
        first = initial_values(Placement(), step.variables.values())
        for part in step, first:
            (folder / "timed" / f"{name}-{part.name}.json").write_text(lower(part).to_json())
    for (name, (model, bindings)), dtype in itertools.product(
        CASES.items(), ["float32", "bfloat16"]
    ):
        own = [*bindings, f"activation_dtype='{dtype}'"]
        record(folder / "checked" / f"{name}-{dtype}", model, own)


if __name__ == "__main__":
    main()
