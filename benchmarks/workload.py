"""What the workers compute, and the line protocol by which they are timed. Needs only NumPy."""

import json
import math
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Workload:
    """A decoder with learned positions, RMS norms, ReLU and a tied output. The defaults are W."""

    layers: int = 4
    d_model: int = 256
    heads: int = 4
    d_kv: int = 64
    d_ff: int = 1024
    vocab: int = 8192
    rows: int = 8
    length: int = 256
    experts: int = 0
    # Each token goes to two experts by sigmoid scores, and not to one that has a capacity.
    dropless: bool = False
    dtype: str = "float32"
    optimizer: str = "Adafactor"

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every weight but the norms' scales, which are ones. The names are mtf_lib's."""
        width, inner = self.d_model, self.heads * self.d_kv
        each = (self.experts,) * bool(self.experts)
        block = {f"attention/{name}": (width, inner) for name in ("query", "key", "value")}
        block["attention/output"] = inner, width
        feed_forward = "feed_forward/experts" if each else "feed_forward"
        block[f"{feed_forward}/input"] = *each, width, self.d_ff
        block[f"{feed_forward}/output"] = *each, self.d_ff, width
        if each:
            block["feed_forward/router/scores"] = width, self.experts
        shapes = {"embedding": (self.vocab, width), "decoder/positions": (self.length, width)}
        for layer in range(self.layers):
            shapes |= {f"decoder/block_{layer}/{name}": x for name, x in block.items()}
        return shapes

    @property
    def norms(self) -> list[str]:
        sublayers = "attention", "feed_forward"
        return [
            "decoder",
            *(f"decoder/block_{n}/{x}" for n in range(self.layers) for x in sublayers),
        ]

    def weight(self, name: str) -> np.ndarray:
        """The same in every worker, so that their results can be compared."""
        shape = self.shapes[name]
        stddev = shape[-2] ** -0.5 if "block" in name else 0.3
        stddev *= self.d_kv**-0.5 if name.endswith("query") else 1
        draws = np.random.default_rng(list(self.shapes).index(name))
        return draws.standard_normal(shape, np.float32) * np.float32(stddev)

    def targets(self) -> np.ndarray:
        return np.random.default_rng(0).integers(2, self.vocab, (self.rows, self.length), np.int32)

    def inputs(self) -> np.ndarray:
        return np.pad(self.targets()[:, :-1], [(0, 0), (1, 0)])

    def prompts(self) -> np.ndarray:
        """For decoding: the first half of each row."""
        return self.targets()[:, : self.length // 2]

    def batch(self) -> dict[str, object]:
        """All that mtf_lib's training step takes, but its number."""
        targets = self.targets()
        rows = {"segment": np.ones_like(targets), "position": np.indices(targets.shape)[1]}
        return rows | {"targets": targets, "inputs": self.inputs(), "seed": 0, "total_steps": 10**6}

    def gin(self) -> tuple[list[str], list[str]]:
        """The files and the bindings that describe it to mtf_lib."""
        macros = {"d_model": self.d_model, "d_ff": self.d_ff, "num_heads": self.heads}
        macros |= {"d_kv": self.d_kv, "num_layers": self.layers, "dropout_rate": 0}
        macros |= {"batch_size": self.rows, "sequence_length": self.length}
        macros |= {"num_experts": self.experts} if self.experts else {}
        macros |= {"activation_dtype": repr(self.dtype), "Update.optimizer": f"@{self.optimizer}()"}
        macros |= {"learning_rate": 0.01} if self.optimizer == "AdamW" else {}
        model = "lm_dropless" if self.dropless else "lm_switch" if self.experts else "lm_base"
        return [f"models/{model}.gin"], [f"{name}={value}" for name, value in macros.items()]

    @property
    def flops(self) -> int:
        """Of a training step's products, counting masked attention but no empty slots."""
        used = (
            math.prod(shape[-2:]) * (2 if self.dropless and "experts" in name else 1)
            for name, shape in self.shapes.items()
            if "positions" not in name
        )
        attention = 2 * self.layers * self.length * self.heads * self.d_kv
        return 6 * self.rows * self.length * (sum(used) + attention)


def request() -> dict:
    """What `peers.Worker` was asked for."""
    return json.loads(sys.argv[1])


def _bytes_of(figure: str) -> int:
    return 1024 * int(re.findall(rf"{figure}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _report(seconds: float, result: object) -> None:
    answer = {"seconds": seconds, "result": result}
    answer |= {"peak": _bytes_of("VmHWM"), "mapped": _bytes_of("RssFile")}
    print(json.dumps(answer), file=sys.__stdout__, flush=True)


def serve(parameters: int, turn: Callable[[], object]) -> None:
    """Announces the model's size, then times one turn for each line of standard input."""
    print(json.dumps({"parameters": int(parameters)}), flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        result = turn()
        _report(time.perf_counter() - start, result)


def serve_steps(parameters: int, train: Callable[[Callable[[object], None]], object]) -> None:
    """The same for a trainer that owns its loop. It calls its argument after every step."""
    print(json.dumps({"parameters": int(parameters)}), flush=True)
    sys.stdout = sys.stderr
    sys.stdin.readline()
    start = time.perf_counter()

    def after_step(result: object) -> None:
        nonlocal start
        _report(time.perf_counter() - start, result)
        if not sys.stdin.readline():
            os._exit(0)  # Nothing is to be saved.
        start = time.perf_counter()

    train(after_step)
