"""Repeats recorded calls on this machine's first device, and compares. Needs no TensorFlow.

Each case goes on from its own weights, so its errors add up over the steps.
"""

import argparse
import functools
import re
import sys
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np
from calls import repeated

from mtf_lib.runners.xla.executable import Executable

TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    """The share of integers that differ, or the largest error over the largest float."""
    if expected.dtype.kind in "biu":
        return np.sum(found != expected) / max(expected.size, 1)
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    differs = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    # A gradient that is 0 in exact arithmetic holds only rounding errors.
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
    errors = np.nan_to_num(np.abs(found[differs] - expected[differs]), nan=np.inf, posinf=np.inf)
    return errors.max(initial=0) / scale


@functools.lru_cache(16)
def features(executable: Executable) -> set[str]:
    """The fused kernels that a program calls, and `bf16` if it computes in that."""
    return set(re.findall(r"cudnn\$fmha|gpu\.triton|bf16", executable.compiled.as_text()))


def replay(case: Path) -> bool:
    """Prints the differences of a case, and tells whether all are within its tolerance."""
    errors, choices, used = defaultdict(float), set(), set()
    for executable, outputs in repeated(case):
        used |= features(executable)
        for name, pair in outputs.items():
            key = f"{executable.program.name}/{name}"
            errors[key] = max(errors[key], difference(*pair))
            if "accuracy" in name or pair[1].dtype.kind in "biu":
                choices.add(key)
    dtype = "bfloat16" if "bf16" in used else "float32"
    beyond = {name: f"{x:.1e}" for name, x in errors.items() if x > TOLERANCES[dtype]}
    # In bfloat16 rounding may settle a near tie, so choices that differ are only shown.
    is_within = beyond.keys() <= (choices if dtype == "bfloat16" else set())
    worst = max(errors.values(), default=0)
    loss = f"  loss {errors['training/nats']:.1e}" if "training/nats" in errors else ""
    print(
        f"{case.name}  {dtype}{loss}  worst of {len(errors)} outputs {worst:.1e}"
        f"  {sorted(used - {'bf16'})}  beyond {TOLERANCES[dtype]:g}: {beyond or 'none'}",
        flush=True,
    )
    return is_within


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=["*"], help="such as 'dense-*'")
    options = parser.parse_args()
    cases = sorted(x for y in options.cases for x in options.folder.glob(f"checked/{y}"))
    if not cases:
        parser.error(f"{options.folder}/checked has no case like {' or '.join(options.cases)}")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    status = 0
    for case in cases:
        try:
            status |= not replay(case)
        except Exception as error:  # The other cases may still tell something.
            print(f"{case.name}  did not run: {error!r:.600}", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
