"""Trains a small model for 20,000 steps, with saves and evaluations. Follows memory and speed."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

STEPS, PART = 20_000, 4_000
SIZES = {"d_model": 32, "d_ff": 64, "num_heads": 2, "d_kv": 16, "num_layers": 2, "batch_size": 4}
SIZES |= {"sequence_length": 32, "num_experts": 4, "expert_hidden_size": 32}


def logged(folder: str) -> list[dict]:
    path = Path(folder, "metrics.jsonl")
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [x for x in map(json.loads, whole_lines) if "loss" in x]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mtf_lib", "train", f"--model_dir={folder}"]
        command += ["--gin_file=models/lm_switch.gin", "--mesh=batch:2", "--holdout=0.02"]
        command += [f"--gin_param={k}={x}" for k, x in SIZES.items()]
        command += [f"--steps={STEPS}", "--log_every=100", "--save_every=100", "--eval_every=250"]
        readings = []
        with psutil.Popen(command) as process:
            while process.poll() is None:
                if (lines := logged(folder)) and lines[-1]["step"] < STEPS:
                    held = process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()
                    readings.append((lines[-1]["step"], *held))
                time.sleep(1)
        if process.returncode:
            sys.exit("Training has failed.")
        lines = logged(folder)
    for last in range(PART, STEPS + 1, PART):
        steps = range(last - PART + 1, last + 1)
        _, used, threads, files = zip(*(x for x in readings if x[0] in steps), strict=True)
        speed = statistics.median(x["tokens_per_second"] for x in lines if x["step"] in steps)
        print(
            f"to step {last:6,}: {statistics.median(used):,.0f} MB, {max(threads)} threads, "
            f"{max(files)} files, {speed:,.0f} tokens/s, {len(used)} s"
        )


if __name__ == "__main__":
    main()
