"""Launches, steps and memory of SmolLM2-135M, in turn with `transformers`. It needs [peers]."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from peers import HERE, KEEPING_MEMORY, Peers, in_turn
from smol_lm import ROWS, flags, imported, prepared

OURS, PEER = "mtf_lib", "transformers"
MTF = sys.executable, "-m", "mtf_lib"
PLAIN = sys.executable, HERE / "plain_transformers.py"
PROMPT = "Once upon a time, there was"


@dataclass(frozen=True)
class Launch:
    """A whole process: the seconds to its first step and to its end, and its peak memory."""

    first_step: float | None
    seconds: float
    peak: int
    output: str


def launch(command: Sequence[object], cache: str) -> Launch:
    environment = os.environ | KEEPING_MEMORY | {"MTF_CACHE_DIR": cache}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes) as process:
        lines = [(time.perf_counter() - start, line) for line in process.stderr]
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("".join(line for _, line in lines))
    first_step = next((at for at, line in lines if "Step 1: loss" in line), None)
    return Launch(first_step, time.perf_counter() - start, usage.ru_maxrss * 1024, output)


def train(name: str, folder: Path, cache: str, *more: str) -> Launch:
    """Fine-tunes, and saves the result."""
    ours = [*MTF, "train", f"--init_from={imported(folder)}", *ROWS]
    with tempfile.TemporaryDirectory() as run:
        shared = f"--model_dir={run}", f"--data={folder}/train.txt", *more
        return launch([*(ours if name == OURS else PLAIN), *shared], cache)


def over_the_peer(seconds: Mapping[str, list[float]]) -> Iterator[str]:
    """Each program's median time, and the median of its ratios to the peer's in the same turn."""
    for name, times in seconds.items():
        ratios = [x / y for x, y in zip(times, seconds[PEER], strict=True)]
        yield (
            f"{name}: {statistics.median(times):.1f} s, {statistics.median(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


def first_step(folder: Path, turns: int) -> Iterator[str]:
    """Each turn starts with our cache empty."""
    seconds = {"first launch": [], PEER: [], "second launch": []}
    for _ in range(turns):
        with tempfile.TemporaryDirectory() as cache:
            for name, times in seconds.items():
                program = PEER if name == PEER else OURS
                times.append(train(program, folder, cache, "--steps=1").first_step)
    yield from over_the_peer(seconds)


def sampling(folder: Path, turns: int) -> Iterator[str]:
    asked = f"--prompt={PROMPT}", "--max_new_tokens=64"
    ours = [*MTF, "sample", f"--model_dir={imported(folder)}", "--temperature=0", *asked]
    seconds = {PEER: [], "later launches": []}
    with tempfile.TemporaryDirectory() as cache:
        yield f"first launch: {launch(ours, cache).seconds:.1f} s"
        for _ in range(turns):
            launches = launch([*PLAIN, *asked], cache), launch(ours, cache)
            if len({x.output for x in launches}) > 1:
                sys.exit(f"The texts differ: {launches}")
            for times, found in zip(seconds.values(), launches, strict=True):
                times.append(found.seconds)
    yield from over_the_peer(seconds)


def memory(folder: Path, _turns: int) -> Iterator[str]:
    """The peak of a whole launch: compiling, four steps and a save."""
    for kind, more in ("full", ()), ("LoRA", ("--lora=8",)):
        with tempfile.TemporaryDirectory() as cache:
            ours, peer = (train(x, folder, cache, "--steps=4", *more).peak for x in (OURS, PEER))
        yield f"{kind}: {ours / 1e9:.2f} GB, {PEER} {peer / 1e9:.2f} GB, {ours / peer:.2f}x"


def steps(folder: Path, turns: int) -> Iterator[str]:
    workers = "fine_tuning", "peft"
    peers = Peers(dict.fromkeys(workers, sys.executable), sys.executable, same_allocator=True)
    for kind, rank in ("full", 0), ("LoRA", 8):
        job = {"text": f"{folder}/train.txt", "lora": rank}
        started = {
            OURS: peers.start("fine_tuning", base=str(imported(folder)), **job),
            PEER: peers.start("peft", **job),
        }
        timings = in_turn(started, 3 * turns, warm_up=2)
        pairs = zip(timings[PEER].seconds, timings[OURS].seconds, strict=True)
        speed = statistics.median(peer / ours for peer, ours in pairs)
        yield f"{kind}: {timings[OURS]}, {PEER} {timings[PEER]}, {speed:.2f}x as fast"


MEASURES = {"launch": first_step, "sample": sampling, "memory": memory, "steps": steps}


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--rows", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    folder = prepared(options)
    for row in options.rows:
        for line in MEASURES[row](folder, options.turns):
            print(f"{row}, {line}", flush=True)


if __name__ == "__main__":
    main()
