"""Compiles a program for a mesh of devices and runs it. Imports no TensorFlow."""

import functools
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mtf_lib.runners.xla.inlining import call_on_core
from mtf_lib.runners.xla.program import ArraySpec, Program


def _partition_spec(spec: ArraySpec) -> PartitionSpec:
    """How a tensor's dimensions are split over mesh axes, in JAX's notation."""
    return PartitionSpec(*(axes or None for axes in spec.split))


def sharding(spec: ArraySpec, mesh: Mesh) -> NamedSharding:
    """Where the slices of a tensor lie on the devices of `mesh`."""
    return NamedSharding(mesh, _partition_spec(spec))


def _zeros(spec: ArraySpec, placed: NamedSharding) -> jax.Array:
    """Zeros on the devices, made without compiling anything."""
    part = np.zeros(placed.shard_shape(spec.shape), jnp.dtype(spec.dtype))
    return jax.make_array_from_callback(spec.shape, placed, lambda _: part.copy())


def trace(program: Program, mesh: Mesh) -> Any:
    """Traces `program`, one device's HLO for a step, as a jitted function over all of `mesh`.

    The result is ready to be lowered and compiled. It takes the inputs and then the variables.
    """
    arguments = program.inputs + program.variables
    on_mesh = jax.shard_map(
        lambda *slices: call_on_core(program, *slices),
        mesh=mesh,
        in_specs=tuple(map(_partition_spec, arguments)),
        out_specs=list(map(_partition_spec, program.outputs + program.updates)),
        check_vma=False,
    )
    # An array that the step updates gives its buffer to its new value.
    updated = {spec.name for spec in program.updates}
    donated = [position for position, spec in enumerate(arguments) if spec.name in updated]
    shapes = [
        jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype), sharding=sharding(spec, mesh))
        for spec in arguments
    ]
    return jax.jit(on_mesh, donate_argnums=donated).trace(*shapes)


class Executable:
    """A program that is compiled for the devices of a mesh."""

    def __init__(self, program: Program, mesh: Mesh) -> None:
        """Compiles `program` for the devices of `mesh`, and notes how its inputs are split.

        `program` is one device's HLO for a step, with the shapes of its arguments and results.
        """
        self.program = program
        self._input_shardings = [sharding(spec, mesh) for spec in program.inputs]
        self.variable_shardings = {spec.name: sharding(spec, mesh) for spec in program.variables}
        self.compiled = trace(program, mesh).lower().compile()

    @functools.cached_property
    def sizes(self) -> Any:
        """The compiler's figures for the bytes that the step needs on each device."""
        return self.compiled.memory_analysis()

    def place(self, batch: Mapping[str, Any]) -> list[jax.Array]:
        """Sends each of this host's devices its slice of `batch`, and returns the step's inputs."""
        placed = []
        for spec, input_sharding in zip(self.program.inputs, self._input_shardings, strict=True):
            value = np.asarray(batch[spec.name], jnp.dtype(spec.dtype))
            if value.shape != spec.shape:
                raise ValueError(f"Input '{spec.name}' has shape {value.shape}, not {spec.shape}.")
            placed.append(
                jax.make_array_from_callback(spec.shape, input_sharding, value.__getitem__)
            )
        return placed

    def inputs_from(self, batch: Mapping[str, Any], kept: dict[str, jax.Array]) -> list[Any]:
        """The step's inputs from `batch`, or else from `kept`, where they start at 0."""
        inputs = []
        for spec, input_sharding in zip(self.program.inputs, self._input_shardings, strict=True):
            if spec.name in batch:
                inputs.append(np.asarray(batch[spec.name], spec.dtype))
                continue
            if spec.name not in kept:
                kept[spec.name] = _zeros(spec, input_sharding)
            inputs.append(kept[spec.name])
        return inputs

    def __call__(
        self,
        inputs: Sequence[jax.Array],
        variables: MutableMapping[str, jax.Array],
        kept: dict[str, jax.Array] | None = None,
    ) -> dict[str, jax.Array]:
        """Starts one step, and returns the outputs without waiting.

        Its updates go into `variables`, or if it is given into `kept`.
        """
        program = self.program
        values = [variables[spec.name] for spec in program.variables]
        results = iter(self.compiled(*inputs, *values))
        outputs = {spec.name: next(results) for spec in program.outputs}
        updated = variables if kept is None else kept
        updated.update((spec.name, next(results)) for spec in program.updates)
        return outputs
