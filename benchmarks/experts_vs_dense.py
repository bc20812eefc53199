"""Trains a dense model and one with experts, of equal FLOPs a token, and draws their losses.

The text is the source of Python's standard library. Needs matplotlib.
"""

import argparse
import json
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from pathlib import Path

from matplotlib import pyplot, rcParams

SHARED = ["d_model=64", "num_heads=2", "batch_size=32", "learning_rate=0.004"]
EXPERTS = ["--gin_file=experts/fine_grained.gin", "--gin_param=expert_hidden_size=84"]
# Each has its flags, and its share of the steps. The rate decays over a run's own steps.
RUNS = {
    # Eleven more hidden units than two experts have cost what the router does.
    "dense": (["--gin_param=d_ff=179"], 1.0),
    "32 experts": (EXPERTS, 1.0),
    "32 experts, shorter": (EXPERTS, 0.6),
}
HELD_OUT_ONE_IN = 50


def write_corpus(folder: Path) -> None:
    root = Path(sysconfig.get_path("stdlib"))
    with open(folder / "train.jsonl", "w") as train, open(folder / "held.jsonl", "w") as held:
        for path in sorted(root.rglob("*.py")):
            name = path.relative_to(root)
            if "site-packages" not in name.parts:
                record = {"text": path.read_text("utf-8", errors="replace")}
                file = train if zlib.crc32(name.as_posix().encode()) % HELD_OUT_ONE_IN else held
                print(json.dumps(record), file=file)


def curve(folder: Path, name: str, options: argparse.Namespace) -> dict[int, float]:
    run = folder / name
    flags, share = RUNS[name]
    command = [sys.executable, "-m", "mtf_lib", "train", f"--model_dir={run}"]
    command += [f"--data={folder}/train.jsonl", f"--eval_data={folder}/held.jsonl"]
    command += [f"--steps={round(share * options.steps)}", f"--eval_every={options.steps // 10}"]
    command += ["--gin_file=models/lm_char.gin", *(f"--gin_param={x}" for x in SHARED)]
    subprocess.run([*command, f"--seed={options.seed}", *flags], check=True)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", default="experts_vs_dense.svg")
    options = parser.parse_args()
    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6, 3.5), layout="constrained")
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder))
        for name in RUNS:
            losses = curve(Path(folder), name, options)
            print(name, {step: round(loss, 3) for step, loss in losses.items()}, flush=True)
            axes.plot(losses.keys(), losses.values(), marker="o", label=name)
    axes.set(xlabel="step", ylabel="held-out loss (nats a byte)")
    axes.legend()
    figure.savefig(options.figure, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
