"""Repeats what `record.py` kept on this machine's first device, and compares. Needs no TensorFlow.

Each case goes on from its own weights, so its errors add up over the steps.
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.executable import Executable
from mtf_lib.runners.xla.held import HeldVariables
from mtf_lib.runners.xla.program import Program

TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}


def replay(folder: Path) -> tuple[dict[str, float], set[str]]:
    """The largest relative difference of each output, and the kernels that were used."""
    held, errors, kernels = HeldVariables(), defaultdict(float), set()
    for path in sorted(folder.glob("*.safetensors")):
        if path.with_suffix(".json").exists():
            program = Program.from_json(path.with_suffix(".json").read_text())
            executable = Executable(program, devices.arrange(program.mesh))
            kernels.update(re.findall(r"cudnn\$fmha|gpu\.triton", executable.compiled.as_text()))
            held.arrange(executable.variable_shardings)
        kept = safetensors.numpy.load_file(path)
        inputs = executable.place({x.name: kept[f"inputs/{x.name}"] for x in program.inputs})
        for name, x in executable(inputs, held.arrays).items():
            expected, key = kept[f"outputs/{name}"], f"{program.name}/{name}"
            if expected.dtype.kind in "bi":
                error = np.mean(x != expected)
            else:
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
                error = np.abs(np.where(x == expected, 0, x - expected)).max() / scale
            errors[key] = float(np.maximum(errors[key], error))
    return errors, kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="?", default="*", help="such as 'dense-*'")
    options = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for folder in sorted(options.folder.glob(f"checked/{options.cases}")):
        dtype = folder.name.rpartition("-")[2]
        errors, kernels = replay(folder)
        beyond = {k: f"{x:.1e}" for k, x in errors.items() if not x <= TOLERANCES[dtype]}
        print(
            f"{folder.name:18} loss {errors['training/nats']:.1e}"
            f"  gradient norm {errors['training/gradient_norm']:.1e}"
            f"  evaluation {errors['evaluation/nats']:.1e}  {sorted(kernels)}"
            f"  of {len(errors)} outputs, beyond {TOLERANCES[dtype]:g}: {beyond or 'none'}",
            flush=True,
        )


if __name__ == "__main__":
    main()
