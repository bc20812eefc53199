"""Runs a workload with the programs that `record.py` kept. Needs JAX, but no TensorFlow."""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from workload import Workload, request, serve

from mtf_lib.core import stacking
from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.executable import Executable
from mtf_lib.runners.xla.program import ArraySpec, Program


def first_value(w: Workload, spec: ArraySpec) -> np.ndarray:
    """The workload's weights. Norms' scales start as ones, and all else as zeros."""
    names = [name.removesuffix("/bfloat16") for name in stacking.members(spec.name)]
    if names[0] in w.shapes:
        return np.stack([w.weight(name) for name in names]).reshape(spec.shape)
    return np.full(spec.shape, is_scale(spec.name), np.float32)


def is_scale(name: str) -> bool:
    return name.endswith("norm/scale") and "optimizer/" not in name


def loaded(path: str, w: Workload) -> tuple[Executable, dict[str, jax.Array], int]:
    """The compiled program, its variables, and the number of parameters among them."""
    program = Program.from_json(Path(path).read_text())
    step = Executable(program, devices.arrange(program.mesh))
    variables = {
        x.name: jax.device_put(
            first_value(w, x).astype(jnp.dtype(x.dtype)), step.variable_shardings[x.name]
        )
        for x in program.variables
    }
    # A router's bias is not trained.
    trained = [x for k, x in variables.items() if "optimizer/" not in k and "/bias" not in k]
    return step, variables, sum(x.size for x in trained)


def train(path: str, **sizes: object) -> None:
    w, steps = Workload(**sizes), itertools.count()
    step, variables, parameters = loaded(path, w)
    batch = w.batch()
    ahead = [step.place(batch | {"step": next(steps)})]

    def one_step() -> float:
        output = step(ahead.pop(), variables)
        ahead.append(step.place(batch | {"step": next(steps)}))  # As the runner's prefetching does.
        nats, tokens = jax.device_get([output["nats"], output["tokens"]])
        return float(nats / tokens)

    serve(parameters, one_step)


def decode(path: str, **sizes: object) -> None:
    w = Workload(**sizes)
    step, variables, parameters = loaded(path, w)
    zeros = np.zeros(w.rows)
    batch = {"prompts": w.prompts(), "budget": zeros + w.length // 2, "seed": 0}
    batch |= {"padding": zeros, "example": zeros, "generated": zeros}

    def turn() -> list[list[int]]:
        output = jax.device_get(step(step.place(batch), variables))
        return [x[:n].tolist() for x, n in zip(output["tokens"], output["count"], strict=True)]

    serve(parameters, turn)


if __name__ == "__main__":
    asked = request()
    globals()[asked.pop("task")](**asked)
