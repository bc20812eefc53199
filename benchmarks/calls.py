"""Calls of compiled programs, kept as files so that another machine can repeat them.

A recording is a folder of cases, and a case is a folder of calls. Call N is `N.npz`, of the program
in `N.json`, or else of the one that its `program` entry numbers. It has the outputs, and those
arguments that no earlier call was given or has made. Nothing here needs TensorFlow.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.executable import Executable, sharding
from mtf_lib.runners.xla.program import ArraySpec, Program


def _as_bytes(x: Any) -> np.ndarray:
    """NumPy's files have no bfloat16."""
    return np.frombuffer(np.asarray(x).tobytes(), np.uint8)


def _from_bytes(data: np.ndarray, spec: ArraySpec) -> np.ndarray:
    return data.view(jnp.dtype(spec.dtype)).reshape(spec.shape)


@contextmanager
def recording(case: Path, is_wanted: Callable[[Program], bool] = lambda _: True) -> Iterator[None]:
    """Within this context, each call of a wanted program is written to the folder `case`."""
    call, one_at_a_time = Executable.__call__, threading.Lock()
    first_calls: dict[Program, int] = {}
    held: dict[str, Any] = {}  # What a replay has at hand.
    count = 0

    def recorded(self: Executable, inputs: Sequence, variables: dict, kept: Any = None) -> dict:
        nonlocal count
        program = self.program
        with one_at_a_time:
            if not is_wanted(program):
                return call(self, inputs, variables, kept)
            given = {spec.name: x for spec, x in zip(program.inputs, inputs, strict=True)}
            given |= {spec.name: variables[spec.name] for spec in program.variables}
            # They are copied now, since the call may take their buffers.
            arrays = {f"given/{k}": _as_bytes(x) for k, x in given.items() if held.get(k) is not x}
            outputs = call(self, inputs, variables, kept)
            arrays |= {f"outputs/{name}": _as_bytes(x) for name, x in outputs.items()}
            held.update({name: x for name, x in given.items() if isinstance(x, jax.Array)})
            for name in (name for name, x in given.items() if not isinstance(x, jax.Array)):
                held.pop(name, None)  # Its owner may fill the same array anew.
            updated = variables if kept is None else kept
            held.update({spec.name: updated[spec.name] for spec in program.updates})

            case.mkdir(parents=True, exist_ok=True)
            if first_calls.setdefault(program, count) == count:
                (case / f"{count:04d}.json").write_text(program.to_json())
            np.savez_compressed(case / f"{count:04d}", program=first_calls[program], **arrays)
            count += 1
            return outputs

    Executable.__call__ = recorded
    try:
        yield
    finally:
        Executable.__call__ = call


def repeated(case: Path) -> Iterator[tuple[Executable, Mapping[str, tuple[Any, Any]]]]:
    """Repeats each call on the first device. Gives each output as it is here, and as recorded."""
    executables: dict[int, Executable] = {}
    held: dict[str, jax.Array] = {}
    for path in sorted(case.glob("*.npz")):
        kept = np.load(path)
        number = int(kept["program"])
        if number not in executables:
            program = Program.from_json(path.with_suffix(".json").read_text())
            executables[number] = Executable(program, devices.arrange(program.mesh))
        executable = executables[number]
        program = executable.program
        mesh = devices.arrange(program.mesh)
        for spec in program.inputs + program.variables:
            is_given = f"given/{spec.name}" in kept
            x = _from_bytes(kept[f"given/{spec.name}"], spec) if is_given else held[spec.name]
            held[spec.name] = jax.device_put(x, sharding(spec, mesh))
        outputs = jax.device_get(executable([held[x.name] for x in program.inputs], held))
        expected = {x.name: _from_bytes(kept[f"outputs/{x.name}"], x) for x in program.outputs}
        yield executable, {name: (outputs[name], x) for name, x in expected.items()}
