"""Workload W, and the line protocol by which a worker is timed. Needs only NumPy."""

import argparse
import json
import sys
import time
from collections.abc import Callable

import numpy as np

LAYERS, D_MODEL, HEADS, D_KV, D_FF = 4, 256, 4, 64, 1024
VOCAB, ROWS, LENGTH = 8192, 8, 256


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--experts", type=int, default=0)
    return parser.parse_args()


def targets() -> np.ndarray:
    return np.random.default_rng(0).integers(2, VOCAB, (ROWS, LENGTH), np.int32)


def serve(parameters: int, step: Callable[[], float]) -> None:
    """Announces the model's size, then times one step for each line of standard input."""
    print(json.dumps({"parameters": parameters}), flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        loss = step()
        print(json.dumps({"seconds": time.perf_counter() - start, "loss": loss}), flush=True)
