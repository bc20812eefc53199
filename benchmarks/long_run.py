"""Trains a small model for 20,000 steps, with saves and evaluations. Follows memory and speed."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

STEPS, PARTS, LOG_EVERY = 20_000, 5, 100
SIZES = {"d_model": 32, "d_ff": 64, "num_heads": 2, "d_kv": 16, "num_layers": 2, "batch_size": 4}
SIZES |= {"sequence_length": 32, "num_experts": 4, "expert_hidden_size": 32}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mtf_lib", "train", f"--model_dir={folder}"]
        command += ["--gin_file=models/lm_switch.gin", "--mesh=batch:2", "--holdout=0.02"]
        command += [f"--gin_param={k}={x}" for k, x in SIZES.items()]
        command += [f"--steps={STEPS}", f"--log_every={LOG_EVERY}", "--save_every=100"]
        readings = []
        with subprocess.Popen([*command, "--eval_every=250"], stderr=subprocess.PIPE) as running:
            process = psutil.Process(running.pid)
            for line in running.stderr:
                if b"Step " in line and b": loss" in line:
                    used, cpu = process.memory_info().rss / 1e6, sum(process.cpu_times()[:2])
                    readings.append(
                        (used, process.num_threads(), process.num_fds(), cpu, time.time())
                    )
        if running.returncode:
            sys.exit("Training has failed.")
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        speeds = [x["tokens_per_second"] for x in lines if "loss" in x]
    size = len(readings) // PARTS
    for first in range(0, len(readings), size):
        used, threads, files, cpu, clock = zip(*readings[first : first + size], strict=True)
        steps = (size - 1) * LOG_EVERY
        print(
            f"to step {(first + size) * LOG_EVERY:6,}: {statistics.median(used):,.0f} MB, "
            f"{max(threads)} threads, {max(files)} files, "
            f"{statistics.median(speeds[first : first + size]):,.0f} tokens/s; a step with "
            f"its share of the rest takes {(clock[-1] - clock[0]) / steps * 1e3:.1f} ms, and "
            f"{(cpu[-1] - cpu[0]) / steps * 1e3:.1f} ms of CPU"
        )


if __name__ == "__main__":
    main()
