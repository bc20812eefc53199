"""Two programs that must give the same outputs, and running them on the devices."""

import functools
import zlib
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mtf_lib.checking.report import Finding
from mtf_lib.core import stacking
from mtf_lib.runners.xla.executable import Executable
from mtf_lib.runners.xla.program import ArraySpec, Program


@dataclass(frozen=True)
class Comparison:
    """A program to test, and its reference. Their inputs are zeros, and their weights are seeded.

    Attributes:
        tolerance: The largest difference of an output, as a share of its largest magnitude.
        meaning: What a failure means.
    """

    name: str
    tested: Program
    reference: Program
    tolerance: float
    meaning: str


def seeded_value(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """A variable's value, which depends only on its name. A stack has those of its members."""
    if stacking.is_stack(name):
        return np.stack([seeded_value(member, shape[1:]) for member in stacking.members(name)])
    return np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.2, shape).astype(np.float32)


class Comparer:
    """Runs comparisons on a mesh of devices."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        # Comparisons that share a reference come one after the other.
        self._reference_outputs = functools.lru_cache(1)(self._outputs)

    def _outputs(self, program: Program) -> dict[str, list[np.ndarray]]:
        """Each output, as each of this host's devices has it."""
        executable = Executable(program, self._mesh)

        def placed(spec: ArraySpec) -> jax.Array:
            value = seeded_value(spec.name, spec.shape).astype(jnp.dtype(spec.dtype))
            sharding = executable.variable_shardings[spec.name]
            return jax.make_array_from_callback(spec.shape, sharding, value.__getitem__)

        inputs = executable.place({spec.name: np.zeros(spec.shape) for spec in program.inputs})
        outputs = executable(inputs, {spec.name: placed(spec) for spec in program.variables})
        return {
            name: [np.asarray(shard.data, np.float64) for shard in x.addressable_shards]
            for name, x in outputs.items()
        }

    def __call__(self, comparison: Comparison) -> Finding:
        """Finds the output that differs most. The devices' copies of an output must be equal."""
        expected = self._reference_outputs(comparison.reference)
        errors = {}
        for name, copies in self._outputs(comparison.tested).items():
            if not all(np.array_equal(copy, copies[0], equal_nan=True) for copy in copies):
                return Finding(comparison.name, False, f"the devices' copies of '{name}' differ")
            wanted = expected[name][0]
            error = np.abs(copies[0] - wanted).max() / max(np.abs(wanted).max(), 1e-30)
            errors[name] = np.nan_to_num(error, nan=np.inf, posinf=np.inf)
        worst = max(errors, key=errors.__getitem__)
        figures = f"{errors[worst]:.1e}, of {comparison.tolerance:g} allowed"
        if errors[worst] <= comparison.tolerance:
            return Finding(comparison.name, True, f"off by {figures}")
        return Finding(
            comparison.name, False, f"'{worst}' is off by {figures}. {comparison.meaning}"
        )
