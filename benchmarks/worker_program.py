"""Trains a workload with the programs that `record.py` kept. Needs JAX, but no TensorFlow."""

import itertools
from pathlib import Path

import jax
import numpy as np
from workload import Workload, request, serve

from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.executable import Executable
from mtf_lib.runners.xla.program import Program


def compiled(path: str) -> Executable:
    program = Program.from_json(Path(path).read_text())
    return Executable(program, devices.arrange(program.mesh))


def train(prefix: str, **sizes: object) -> None:
    w, variables, steps = Workload(**sizes), {}, itertools.count()
    first, step = (compiled(f"{prefix}-{name}.json") for name in ("initialization", "training"))
    first(first.place({"seed": 0}), variables)
    for name in w.shapes:
        old = variables.pop(name)
        variables[name] = jax.device_put(w.weight(name).reshape(old.shape), old.sharding)
    batch = w.batch()
    ahead = [step.place(batch | {"step": next(steps)})]

    def one_step() -> float:
        output = step(ahead.pop(), variables)
        ahead.append(step.place(batch | {"step": next(steps)}))  # As the runner's prefetching does.
        output = jax.device_get(output)
        return float(output["nats"] / output["tokens"])

    serve(sum(np.size(x) for k, x in variables.items() if "optimizer/" not in k), one_step)


if __name__ == "__main__":
    asked = request()
    globals()[asked.pop("task")](**asked)
