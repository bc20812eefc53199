"""The variables on the devices, stacked or apart as the step at hand wants them."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mtf_lib.checkpoint.slices import Index, Slice
from mtf_lib.core import stacking
from mtf_lib.runners.xla.program import ArraySpec

_ALIGNMENT = 64


@functools.cache
def _stack_function(stack: NamedSharding) -> Any:
    """A compiled function that makes a stack of this sharding from a list of arrays."""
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


@functools.lru_cache(256)
def _devices_by_shard(sharding: NamedSharding, shape: tuple[int, ...]) -> list[list[Any]]:
    """For each distinct part of an array, the devices that hold a copy of it."""
    copies: dict[str, list[Any]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        copies.setdefault(repr(index), []).append(device)
    return list(copies.values())


def _member_names(names: Iterable[str]) -> set[str]:
    """The names of the single variables that these variables or stacks stand for.

    A stack is one array that holds the same weight of several layers.
    """
    return {member for name in names for member in stacking.members(name)}


def _read_part(read: Callable[[str, Index], np.ndarray], name: str, index: Index) -> np.ndarray:
    """The part `index` of a variable or a stack, from a function that reads single variables."""
    if not stacking.is_stack(name):
        return read(name, index)
    members = stacking.members(name)[index[0]]
    first = read(members[0], index[1:])
    stack = _aligned_array((len(members), *first.shape), first.dtype)
    stack[0] = first
    for layer, member in enumerate(members[1:], 1):
        stack[layer] = read(member, index[1:])
    return stack


def _aligned_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array at an address where JAX and TensorFlow can use it without making a copy."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def _aligned_copy(x: np.ndarray) -> np.ndarray:
    copy = _aligned_array(x.shape, x.dtype)
    copy[...] = x
    return copy


class HeldVariables:
    """The variables' values on the devices.

    A step that loops over layers wants a weight of all layers as one stack, and other steps want
    them apart. Each variable is in `arrays` once: by itself, or within one stack.
    """

    def __init__(self) -> None:
        """Starts empty. `arrays` will hold the variables' values on the devices, by name."""
        self.arrays: dict[str, jax.Array] = {}
        self._borrowed: set[str] = set()

    def put(
        self, spec: ArraySpec, placed: NamedSharding, read: Callable[[str, Index], np.ndarray]
    ) -> None:
        """Sets a variable or a stack from `read`, which gives a part of a single variable."""
        parts: dict[str, np.ndarray] = {}

        def read_part(index: Index) -> np.ndarray:
            """JAX asks for each device, also for those that hold the same part."""
            if repr(index) not in parts:
                parts[repr(index)] = _read_part(read, spec.name, index)
            return parts[repr(index)]

        self.arrays[spec.name] = jax.make_array_from_callback(spec.shape, placed, read_part)
        if placed.mesh.devices.flat[0].platform == "cpu":
            self._borrowed.add(spec.name)

    def own(self, names: Iterable[str]) -> None:
        """Readies these arrays to be updated in place, by copying them one at a time.

        A CPU borrows the memory that they were read into. A step would copy them all at once.
        """
        for name in self._borrowed.intersection(names, self.arrays):
            self._borrowed.remove(name)
            x = self.arrays[name]
            parts = [jax.device_put(shard.data, may_alias=False) for shard in x.addressable_shards]
            copy = jax.make_array_from_single_device_arrays(x.shape, x.sharding, parts)
            self.arrays[name] = copy.block_until_ready()

    def _unstack_any_holding(self, members: set[str]) -> None:
        """Takes apart every stack that holds one of these variables.

        A stack is one array that holds the same weight of several layers.
        """
        for name in list(filter(stacking.is_stack, self.arrays)):
            if not members.isdisjoint(stacking.members(name)):
                stack = self.arrays.pop(name)
                parts = _unstack_function(stack.sharding)(stack)
                self.arrays.update(zip(stacking.members(name), parts, strict=True))

    def arrange(self, wanted: Mapping[str, NamedSharding]) -> None:
        """Stacks and unstacks until each name in `wanted` is a key of `arrays`, a stack at a time.

        A stack is one array that holds the same weight of several layers. A step that loops over
        layers needs stacks, and other steps need the layers apart.
        """
        missing = [name for name in wanted if name not in self.arrays]
        self._unstack_any_holding(_member_names(missing))
        for name in filter(stacking.is_stack, missing):
            parts = [self.arrays.pop(member) for member in stacking.members(name)]
            self.arrays[name] = _stack_function(wanted[name])(parts).block_until_ready()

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

    def _own_shards(self, names: Iterable[str]) -> list[tuple[str, jax.Shard]]:
        """The shards of these arrays that this host saves. All hosts come to the same division.

        Of the hosts that have copies of a shard, it goes to the one with the least so far.
        """
        load: Counter[int] = Counter()
        own = []
        for name in sorted(names, key=lambda name: (-self.arrays[name].nbytes, name)):
            array = self.arrays[name]
            size = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
            local = {shard.device: shard for shard in array.addressable_shards}
            for copies in _devices_by_shard(array.sharding, array.shape):
                device = min(copies, key=lambda device: load[device.process_index])
                load[device.process_index] += size
                if device in local:
                    own.append((name, local[device]))
        return own

    def slices(self, names: Collection[str] | None = None) -> Iterator[Slice]:
        """Copies of the parts of variables that this host writes to a checkpoint.

        A stack, which holds one weight of several layers, gives a slice for each layer. With
        `names`, only those variables are copied.
        """
        wanted = _member_names(self.arrays) if names is None else set(names)
        holding = [name for name in self.arrays if not wanted.isdisjoint(stacking.members(name))]
        shards = [(name, shard.index, shard.data) for name, shard in self._own_shards(holding)]
        for *_, data in shards:  # So that all the devices copy at once.
            data.copy_to_host_async()
        for name, index, data in shards:
            shape = self.arrays[name].shape
            start = tuple(extent.start or 0 for extent in index)
            # On a CPU, the plain conversion would share the buffer that the next step overwrites.
            value = np.asarray(data)
            if data.device.platform == "cpu":
                value = _aligned_copy(value)
            if not stacking.is_stack(name):
                yield Slice(name, shape, start, value)
                continue
            for layer, member in enumerate(stacking.members(name)[index[0]]):
                if member in wanted:
                    yield Slice(member, shape[1:], start[1:], value[layer, ...])
