"""Measures whole launches of `mtf train`, as a user makes them."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics

from workload import Workload

TEXT = "\n".join(topics.values())


@dataclass(frozen=True)
class Launch:
    seconds: float
    peak: int
    metrics: list[dict]

    def median(self, figure: str) -> float:
        """The first steps fault their memory in."""
        return statistics.median(x[figure] for x in self.metrics[2:])


def launch(folder: Path, w: Workload, steps: int, copies: int = 1) -> Launch:
    """A new run on that many `copies` of some text. Launches in one `folder` share a cache."""
    data, run = folder / f"{copies}.txt", Path(tempfile.mkdtemp(dir=folder))
    if not data.exists():
        data.write_text(TEXT * copies)
    files, bindings = w.gin()
    command = [sys.executable, "-m", "mtf_lib", "train", f"--model_dir={run}", f"--data={data}"]
    command += [f"--steps={steps}", "--log_every=1", *(f"--gin_file={x}" for x in files)]
    # Bytes, with spare ids up to the workload's number.
    command += [f"--gin_param={x}" for x in (*bindings, f"Data.extra_ids={w.vocab - 258}")]
    start, environment = time.perf_counter(), os.environ | {"MTF_CACHE_DIR": f"{folder}/cache"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        lines = [(time.perf_counter() - start, line) for line in process.stderr]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("".join(line for _, line in lines))
    seconds = next(at for at, line in lines if f"Step {steps}: loss" in line)
    metrics = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    return Launch(seconds, usage.ru_maxrss * 1024, metrics)


def first_step(rounds: int) -> Iterator[str]:
    pairs = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            pairs.append([launch(Path(folder), Workload(), 1).seconds for _ in range(2)])
    for name, times in zip(
        ("first launch", "second launch"), zip(*pairs, strict=True), strict=True
    ):
        yield f"{name}: {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})"
    yield f"ratio: {statistics.median(second / first for first, second in pairs):.2f}"


def depth(rounds: int) -> Iterator[str]:
    """Cold launches of W with few and with many layers. One row keeps the step itself short."""
    times = {6: [], 48: []}
    for _ in range(rounds):
        for layers, seconds in times.items():
            with tempfile.TemporaryDirectory() as folder:
                w = Workload(layers=layers, rows=1)
                seconds.append(launch(Path(folder), w, 1).seconds)
    for layers, seconds in times.items():
        yield f"{layers} layers: {statistics.median(seconds):.1f} s"
    ratios = (deep / shallow for shallow, deep in zip(*times.values(), strict=True))
    yield f"ratio: {statistics.median(ratios):.2f}"


def input_wait(steps: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        found = launch(Path(folder), Workload(), steps + 2)
    share = statistics.mean(x["input_wait"] for x in found.metrics[2:])
    yield f"waiting for input: {share:.2%}, at {found.median('tokens_per_second'):,.0f} tokens/s"


def scaling(steps: int) -> Iterator[str]:
    w, base = Workload(), None
    cases = {
        "W, on 10 copies of the text": (w, 10),
        "10 times the rows": (replace(w, rows=10 * w.rows), 10),
        "10 times the length": (replace(w, length=10 * w.length), 10),
        "10 times the layers": (replace(w, layers=10 * w.layers), 10),
        "10 times the data": (w, 100),
    }
    for name, (case, copies) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            found = launch(Path(folder), case, steps + 2, copies)
        seconds = [x["tokens"] / x["tokens_per_second"] for x in found.metrics]
        figures = (
            case.flops,
            statistics.median(seconds[2:]),
            found.peak,
            found.seconds - sum(seconds),
        )
        base = base or figures
        work, step, peak, start = (x / y for x, y in zip(figures, base, strict=True))
        yield (
            f"{name}: {work:.1f}x the work; a step {figures[1]:.2f} s ({step:.1f}x); peak "
            f"{found.peak / 1e9:.2f} GB ({peak:.1f}x); {figures[3]:.0f} s to start ({start:.1f}x)"
        )
