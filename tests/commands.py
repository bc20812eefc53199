"""Running `mtf` commands, in this process or in a new one."""

import io
import json
import os
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest

from mtf_lib.checkpoint.reading import checkpoints
from mtf_lib.cli.main import run

ROOT = Path(__file__).parent.parent
MACROS = {"d_model": 16, "d_ff": 32, "num_heads": 4, "d_kv": 4, "num_layers": 1}
MACROS |= {"batch_size": 4, "sequence_length": 16, "dropout_rate": 0.1, "warmup_steps": 100}
TINY = ["--gin_file=models/lm_base.gin", *(f"--gin_param={k}={v}" for k, v in MACROS.items())]
TINY_T5 = ["--gin_file=models/t5.gin", "--gin_param=learning_rate=3"]


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def records(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


def slow(*values):
    """A case of a parametrized test that only the slow tier runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(cases, *quick):
    assert set(quick) <= set(cases)
    return [case if case in quick else slow(case) for case in cases]


def mtf(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = run(list(map(str, arguments)))
    return Result(status, out.getvalue(), err.getvalue())


def train_arguments(model_dir, data, *more):
    usual = [f"--model_dir={model_dir}", "--steps=10", "--log_every=1", *TINY]
    return ["train", *usual, *([f"--data={data}"] if data else []), *map(str, more)]


def train(model_dir, data, *more):
    result = mtf(*train_arguments(model_dir, data, *more))
    assert result.status == 0, result.err
    return model_dir


def spawn(*arguments, python=sys.executable, env=(), **options):
    inherited = {name: x for name, x in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    return subprocess.Popen(
        [python, "-m", "mtf_lib", *map(str, arguments)],
        env=inherited | {"PYTHONPATH": str(ROOT)} | dict(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return Result(process.returncode, out, err)


def wait_for(condition, *processes, timeout=240, pause=0.005):
    end = time.monotonic() + timeout
    while not condition():
        for process in processes:
            assert process.poll() is None, finish(process).err
        assert time.monotonic() < end
        time.sleep(pause)


def logged_lines(model_dir):
    path = model_dir / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def metrics(model_dir, key="loss"):
    lines = map(json.loads, (model_dir / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def losses(model_dir):
    return [line["loss"] for line in metrics(model_dir)]


def saved_steps(model_dir):
    return [checkpoint.step for checkpoint in checkpoints(str(model_dir))]


def saved_bytes(model_dir):
    latest = checkpoints(str(model_dir))[-1]
    return {name: latest.read(name).tobytes() for name in latest.shapes}
