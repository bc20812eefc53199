"""The variables on the devices, stacked or apart as the step at hand wants them."""

import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mtf_lib.checkpoint.slices import Slice
from mtf_lib.core import stacking


@functools.cache
def _stack_function(member: NamedSharding) -> Any:
    """A compiled function that stacks arrays of this sharding. The new axis is not split."""
    stack = NamedSharding(member.mesh, PartitionSpec(None, *member.spec))
    return jax.jit(jnp.stack, out_shardings=stack)


@functools.cache
def _unstack_function(stack: NamedSharding) -> Any:
    """A compiled function that takes a stack of this sharding apart, along its first axis."""
    member = NamedSharding(stack.mesh, PartitionSpec(*stack.spec[1:]))
    return jax.jit(jnp.unstack, out_shardings=member)


@functools.cache
def _gather_function(mesh: Mesh) -> Any:
    """A compiled function that gives every device of `mesh` a whole copy of an array."""
    return jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))


def _member_names(names: Iterable[str]) -> set[str]:
    """The names of the single variables that these variables or stacks stand for.

    A stack is one array that holds the same weight of several layers.
    """
    return {member for name in names for member in stacking.members(name)}


class HeldVariables:
    """The variables' values on the devices.

    A step that loops over layers wants a weight of all layers as one stack, and other steps want
    them apart. Each variable is in `arrays` once: by itself, or within one stack.
    """

    def __init__(self) -> None:
        """Starts empty. `arrays` will hold the variables' values on the devices, by name."""
        self.arrays: dict[str, jax.Array] = {}

    def _unstack_any_holding(self, members: set[str]) -> None:
        """Takes apart every stack that holds one of these variables.

        A stack is one array that holds the same weight of several layers.
        """
        for name in list(filter(stacking.is_stack, self.arrays)):
            if not members.isdisjoint(stacking.members(name)):
                stack = self.arrays.pop(name)
                parts = _unstack_function(stack.sharding)(stack)
                self.arrays.update(zip(stacking.members(name), parts, strict=True))

    def arrange(self, names: Iterable[str]) -> None:
        """Stacks and unstacks until each of `names` is a key of `arrays`, a stack at a time.

        A stack is one array that holds the same weight of several layers. A step that loops over
        layers needs stacks, and other steps need the layers apart.
        """
        missing = [name for name in names if name not in self.arrays]
        self._unstack_any_holding(_member_names(missing))
        for name in filter(stacking.is_stack, missing):
            parts = [self.arrays.pop(member) for member in stacking.members(name)]
            self.arrays[name] = _stack_function(parts[0].sharding)(parts).block_until_ready()

    def forget(self, names: Iterable[str]) -> None:
        """Frees the variables or stacks of these names, which are about to get new values.

        A stack is one array that holds the same weight of several layers.
        """
        members = _member_names(names)
        for name in list(self.arrays):
            if members.issuperset(stacking.members(name)):
                del self.arrays[name]
        # What is left of them shares a stack with variables that stay.
        self._unstack_any_holding(members)
        for member in members:
            self.arrays.pop(member, None)

    def whole(self) -> dict[str, np.ndarray]:
        """A whole copy of each variable by name, with the parts that other hosts hold.

        A weight that is held for several layers in one array is given for each layer apart.
        """
        arrays: dict[str, np.ndarray] = {}
        for name, x in sorted(self.arrays.items()):
            if not x.is_fully_addressable:
                x = _gather_function(x.sharding.mesh)(x).addressable_data(0)
            value = np.array(x)
            members = value if stacking.is_stack(name) else [value]
            arrays.update(zip(stacking.members(name), members, strict=True))
        return arrays

    def slices(self, names: Collection[str] | None = None) -> Iterator[Slice]:
        """Copies of the parts of variables that this host writes to a checkpoint.

        A stack, which holds one weight of several layers, gives a slice for each layer. With
        `names`, only those variables are copied.
        """
        for name, array in self.arrays.items():
            members = stacking.members(name)
            wanted = {member for member in members if names is None or member in names}
            if not wanted:
                continue
            for shard in array.addressable_shards:
                if shard.replica_id != 0:  # Another device has the same slice, and saves it.
                    continue
                start = tuple(extent.start or 0 for extent in shard.index)
                value = np.array(shard.data)
                if stacking.is_stack(name):
                    for layer, member in enumerate(members):
                        if member in wanted:
                            yield Slice(member, array.shape[1:], start[1:], value[layer, ...])
                else:
                    yield Slice(name, array.shape, start, value)
