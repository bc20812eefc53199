"""What the benchmarks on SmolLM2-135M share: its import, their text, and running commands."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROWS = ["--gin_param=batch_size=2", "--gin_param=sequence_length=256", "--mesh=batch:1"]
HELD_OUT_CHARACTERS = 24_000


@dataclass(frozen=True)
class Finished:
    output: str
    peak_bytes: int


def mtf(*arguments: object) -> Finished:
    """Runs a command in a process of its own, and gives its output and its peak memory."""
    command = [sys.executable, "-m", "mtf_lib", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"mtf {arguments[0]} has failed.")
    return Finished(output, usage.ru_maxrss * 1024)


def prepare(description: str) -> tuple[argparse.Namespace, Path]:
    """Reads the flags, and cuts the text into `train.txt` and `held_out.txt` in the folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--text", required=True, type=Path, help="such as Tiny Shakespeare")
    parser.add_argument("--folder", required=True, type=Path, help="for the runs")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    text = options.text.read_text()
    (folder / "train.txt").write_text(text[:-HELD_OUT_CHARACTERS])
    (folder / "held_out.txt").write_text(text[-HELD_OUT_CHARACTERS:])
    return options, folder


def imported(folder: Path, weights: str = "float32") -> Path:
    run = folder / weights
    if not run.exists():
        mtf("import", f"--from={MODEL}", f"--model_dir={run}", f"--weights={weights}")
    return run


def held_out_loss(run: Path) -> float:
    # Looping over the layers only shortens the compiling.
    arguments = f"--data={run.parent}/held_out.txt", *ROWS, "--gin_param=Stack.loop=True"
    return json.loads(mtf("eval", f"--model_dir={run}", *arguments).output)["loss"]


def checkpoint_bytes(run: Path) -> int:
    newest = max((run / "checkpoints").iterdir())
    return sum(path.stat().st_size for path in newest.iterdir())
