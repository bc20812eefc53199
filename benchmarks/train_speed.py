"""Times workload W here and in unmodified mesh-tensorflow, step by step in turn."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
UPSTREAM_REQUIREMENTS = HERE / "requirements-upstream.txt"
WARM_UP_STEPS = 3


def upstream_python(folder: Path, base: str) -> Path:
    """An environment in which upstream runs as it is. TensorFlow 2.12 needs Python 3.8 to 3.11."""
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        print(f"Installing upstream in {folder}", file=sys.stderr)
        subprocess.run([base, "-m", "venv", folder], check=True)
        install = [python, "-m", "pip", "install", "--quiet", "-r", UPSTREAM_REQUIREMENTS]
        subprocess.run(install, check=True)
        ready.touch()
    return python


class Worker:
    def __init__(self, python: Path | str, script: str, arguments: list[str]) -> None:
        self._process = subprocess.Popen(
            [python, HERE / script, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.parameters = self._answer()["parameters"]

    def _answer(self) -> dict[str, float]:
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"{self._process.args[1]} has failed.")
        return json.loads(line)

    def step(self) -> dict[str, float]:
        print(file=self._process.stdin, flush=True)
        return self._answer()

    def close(self) -> None:
        self._process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--experts", type=int, default=0, help="Switch experts in each layer")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--upstream_env", type=Path, default=HERE.parent / ".venv-upstream")
    parser.add_argument("--upstream_base", default=sys.executable, help="Python 3.11 or older")
    options = parser.parse_args()

    arguments = [f"--dtype={options.dtype}", f"--experts={options.experts}"]
    python = upstream_python(options.upstream_env, options.upstream_base)
    workers = {
        "upstream": Worker(python, "worker_upstream.py", arguments),
        "mtf_lib": Worker(sys.executable, "worker_mtf_lib.py", arguments),
    }
    sizes = {name: worker.parameters for name, worker in workers.items()}
    if len(set(sizes.values())) > 1:
        sys.exit(f"The models differ in size: {sizes}")

    steps = {name: [] for name in workers}
    for _ in range(WARM_UP_STEPS + options.steps):
        for name, worker in workers.items():
            steps[name].append(worker.step())

    print(f"Workload W, {options.dtype}, {sizes['mtf_lib']:,} parameters, {options.steps} steps")
    medians = {}
    for name, worker in workers.items():
        worker.close()
        times = [1000 * step["seconds"] for step in steps[name][WARM_UP_STEPS:]]
        low, medians[name], high = statistics.quantiles(times, n=4)
        first, last = steps[name][0]["loss"], steps[name][-1]["loss"]
        print(
            f"{name:9} {medians[name]:6.0f} ms a step (quartiles {low:.0f} to {high:.0f}), "
            f"loss {first:.2f} to {last:.2f}"
        )
    print(f"mtf_lib is {medians['upstream'] / medians['mtf_lib']:.2f}x as fast")


if __name__ == "__main__":
    main()
