"""Each collective over each axis of a mesh, against what NumPy makes of the same slices."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mtf_lib.checking.report import Finding
from mtf_lib.runners.xla.kernels import KERNELS

_COLUMNS = 8
# Maps the slices of the devices along an axis, [devices, rows, columns], to their results.
_Formula = Callable[[np.ndarray], np.ndarray]


def _collectives(count: int) -> dict[str, tuple[str, dict[str, Any], _Formula]]:
    """For each check among `count` devices: its kernel, with attributes, and its formula."""
    ring = [[source, (source + 1) % count] for source in range(count)]

    def for_all(result: np.ndarray) -> np.ndarray:
        return np.broadcast_to(result, (count, *result.shape))

    return {
        "sum": ("all_reduce", {"reduction": "SUM"}, lambda x: for_all(x.sum(0))),
        "maximum": ("all_reduce", {"reduction": "MAX"}, lambda x: for_all(x.max(0))),
        "all-gather": ("all_gather", {"join": 0}, lambda x: for_all(np.concatenate(x))),
        "reduce-scatter": ("reduce_scatter", {"split": 0}, lambda x: x.sum(0)[:, None]),
        "all-to-all": ("all_to_all", {"split": 0, "join": 0}, lambda x: x.swapaxes(0, 1)),
        "permute": ("permute", {"pairs": ring}, lambda x: np.roll(x, 1, 0)),
    }


def _slice_at(place: tuple[int, ...], rows: int) -> np.ndarray:
    """The slice of the device at `place`: whole numbers, small enough to add up exactly."""
    return np.random.default_rng(place).integers(-100, 100, (rows, _COLUMNS)).astype(np.float32)


def _over_axis(mesh: Mesh, axis: str) -> Finding:
    """Runs all the collectives over one axis, and compares the results of this host's devices."""
    count = mesh.shape[axis]
    position = mesh.axis_names.index(axis)
    collectives = _collectives(count)
    spec = PartitionSpec(*mesh.axis_names)
    leading = (1,) * len(mesh.axis_names)

    def place_of(index: Any) -> tuple[int, ...]:
        return tuple(extent.start or 0 for extent in index[: len(leading)])

    def on_one_device(part: jax.Array) -> dict[str, jax.Array]:
        x = part.reshape(count, _COLUMNS)
        return {
            name: KERNELS[kernel](x, axes=[axis], **attributes).reshape(*leading, -1, _COLUMNS)
            for name, (kernel, attributes, _) in collectives.items()
        }

    x = jax.make_array_from_callback(
        (*mesh.devices.shape, count, _COLUMNS),
        NamedSharding(mesh, spec),
        lambda index: _slice_at(place_of(index), count).reshape(*leading, count, _COLUMNS),
    )
    on_mesh = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )

    @functools.cache
    def group_of(place: tuple[int, ...]) -> np.ndarray:
        places = [(*place[:position], n, *place[position + 1 :]) for n in range(count)]
        return np.stack([_slice_at(other, count) for other in places])

    wrong: dict[str, int] = {}
    for name, result in jax.jit(on_mesh)(x).items():
        *_, formula = collectives[name]
        for shard in result.addressable_shards:
            place = place_of(shard.index)
            expected = formula(group_of(place))[place[position]]
            if not np.array_equal(np.reshape(shard.data, expected.shape), expected):
                wrong.setdefault(name, shard.device.id)
    faults = [f"{name} is wrong on device {device}" for name, device in wrong.items()]
    detail = "; ".join(faults) or f"{len(collectives)} kinds are exact"
    return Finding(f"collectives over {axis}", not wrong, detail)


def check_collectives(mesh: Mesh) -> Iterator[Finding]:
    """A finding for each axis that has several devices."""
    return (_over_axis(mesh, axis) for axis, size in mesh.shape.items() if size > 1)
