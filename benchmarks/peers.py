"""Starting each program in an environment of its own, and timing them in turn."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
# The other workers have an environment of their own name.
_ENVIRONMENTS = {"transformers": "torch", "program": "mtf_lib"}
# What the `mtf` command asks of glibc.
KEEPING_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
}


@dataclass(frozen=True)
class Peers:
    """Attributes:
    pythons: Interpreters to use, by environment, in the place of new ones.
    base: Makes the new ones. Upstream's TensorFlow needs Python 3.11 or older.
    """

    pythons: Mapping[str, str]
    base: str
    same_allocator: bool
    programs: str | None = None

    def python(self, worker: str) -> str:
        name = _ENVIRONMENTS.get(worker, worker)
        if name == "mtf_lib" or name in self.pythons:
            return self.pythons.get(name, sys.executable)
        folder, wanted = HERE.parent / f".venv-{name}", HERE / f"requirements-{name}.txt"
        python, installed = folder / "bin/python", folder / "requirements.txt"
        if not installed.exists() or installed.read_text() != wanted.read_text():
            print(f"Installing {name} in {folder}", file=sys.stderr)
            subprocess.run([self.base, "-m", "venv", folder], check=True)
            install = [python, "-m", "pip", "install", "--quiet", "--requirement", wanted]
            subprocess.run(install, check=True, stdout=sys.stderr)
            shutil.copy(wanted, installed)
        return str(python)

    def start(self, worker: str, **request: object) -> "Worker":
        settings = KEEPING_MEMORY if self.same_allocator else {}
        command = [self.python(worker), HERE / f"worker_{worker}.py", json.dumps(request)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return Worker(subprocess.Popen(command, env=os.environ | settings, **pipes))


class Worker:
    """It is ready when this returns, so that no two workers compute at once."""

    def __init__(self, process: subprocess.Popen) -> None:
        self._process = process
        self.parameters = self._answer()["parameters"]

    def _answer(self) -> dict:
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self._process.args[1]} has failed.")
        return json.loads(line)

    def turn(self) -> dict:
        print(file=self._process.stdin, flush=True)
        return self._answer()

    def close(self) -> None:
        self._process.communicate()


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    results: list = field(default_factory=list)
    peak: int = 0
    mapped: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        many = len(self.seconds) > 1
        low, _, high = statistics.quantiles(self.seconds, method="inclusive") if many else [0] * 3
        return f"{self.median * 1e3:,.0f} ms" + f" ({low * 1e3:,.0f} to {high * 1e3:,.0f})" * many


def in_turn(workers: Mapping[str, Worker], turns: int, warm_up: int) -> dict[str, Timing]:
    """Ends the workers. Those that have a model must agree on its size."""
    sizes = {name: x.parameters for name, x in workers.items() if x.parameters}
    if len(set(sizes.values())) > 1:
        sys.exit(f"The models differ in size: {sizes}")
    timings = {name: Timing() for name in workers}
    for number in range(warm_up + turns):
        for name, worker in workers.items():
            answer = worker.turn()
            timings[name].seconds += [answer["seconds"]] * (number >= warm_up)
            timings[name].results.append(answer["result"])
            timings[name].peak, timings[name].mapped = answer["peak"], answer["mapped"]
    for worker in workers.values():
        worker.close()
    return timings
