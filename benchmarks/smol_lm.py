"""What the benchmarks on SmolLM2-135M share: its import, their text, and running commands."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH_SIZE = 2
LENGTH = 256
ROWS = [
    f"--gin_param=batch_size={BATCH_SIZE}",
    f"--gin_param=sequence_length={LENGTH}",
    "--mesh=batch:1",
]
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


def flags(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--text", required=True, type=Path, help="such as Tiny Shakespeare")
    parser.add_argument("--folder", required=True, type=Path, help="for the runs")
    return parser


def prepared(options: argparse.Namespace) -> Path:
    """Cuts the text into `train.txt` and `held_out.txt`, and gives their folder."""
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    text = options.text.read_text()
    (folder / "train.txt").write_text(text[:-HELD_OUT_CHARACTERS])
    (folder / "held_out.txt").write_text(text[-HELD_OUT_CHARACTERS:])
    return folder


def prepare(description: str) -> tuple[argparse.Namespace, Path]:
    """Reads the usual flags, and gives them with the folder of the texts."""
    parser = flags(description)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    return options, prepared(options)


def imported(folder: Path, weights: str = "float32") -> Path:
    run = folder / weights
    if not run.exists():
        mtf("import", f"--from={MODEL}", f"--model_dir={run}", f"--weights={weights}")
    return run


def held_out_loss(run: Path) -> float:
    arguments = f"--data={run.parent}/held_out.txt", *ROWS
    return json.loads(mtf("eval", f"--model_dir={run}", *arguments).output)["loss"]


def checkpoint_bytes(run: Path) -> int:
    newest = max((run / "checkpoints").iterdir())
    return sum(path.stat().st_size for path in newest.iterdir())
