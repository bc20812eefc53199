"""The kinds of accelerator that we know: their published figures, and the slices they come in."""

import itertools
import math
import re
from dataclasses import KW_ONLY, dataclass
from typing import Any

from mtf_lib.core.layout import MAX_DEVICES

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    """One device of a mesh.

    Attributes:
        flops: Its peak in bfloat16, a second.
        memory: The bytes that a job can use.
        memory_bandwidth: Bytes a second to and from that memory.
        link_bandwidth: Bytes a second to one neighbour, in one direction.
        torus_dims: How many dimensions its network has. 0 is a switch within each host.
        cores: What one device counts for in a slice's name: with 2, 'v5p-8' has 4 devices.
        platform: 'tpu' or 'cuda', if the xla runner supports it.
        compiler_name: What XLA calls the chip, if we can compile for it without having one.
        float32_slowdown: How many times longer a product takes in float32 than in bfloat16.
        fast_float32_slowdown: The same under `Update.fast_float32`.
        eight_bit_slowdown: The same for a product in 8 bits.
        has_fp8: That holds for FP8 too, and not only for int8.
        network_bandwidth: Its share of the bytes a second between hosts of GPUs, or slices of TPUs.
        per_host: The devices of one host.
        per_chip: The devices that one chip of a slice's shape holds.
        latency: The seconds that even the smallest message to another device takes.
    """

    name: str
    flops: float
    memory: int
    memory_bandwidth: float
    link_bandwidth: float
    _: KW_ONLY
    torus_dims: int = 0
    cores: int = 1
    platform: str = ""
    compiler_name: str = ""
    float32_slowdown: float = 6.0
    fast_float32_slowdown: float = 1.0
    eight_bit_slowdown: float = 0.5
    has_fp8: bool = False
    network_bandwidth: float = 6.25e9
    per_host: int = 4
    per_chip: int = 1
    latency: float = 2e-6


def _gpu(name: str, flops: float, gib: int, memory_bandwidth: float, **more: Any) -> Chip:
    """An NVIDIA GPU with that many GiB, of which JAX takes three quarters."""
    usual: dict[str, Any] = {
        "link_bandwidth": 450e9,
        "network_bandwidth": 50e9,
        "per_host": 8,
        "platform": "cuda",
        "compiler_name": "h100",
        "float32_slowdown": 15,
        "fast_float32_slowdown": 2,
        "has_fp8": True,
        "latency": 5e-6,
    }
    return Chip(name, flops, gib * 3 // 4 * GIB, memory_bandwidth, **usual | more)


def _tpu(name: str, flops: float, gib: int, *bandwidths: float, **more: Any) -> Chip:
    """A TPU that XLA can compile for, with the `bandwidths` of its memory and of one link."""
    usual: dict[str, Any] = {"platform": "tpu", "compiler_name": name}
    return Chip(name, flops, gib * GIB, *bandwidths, **usual | more)


# A TPU takes six passes for an exact float32 product. v2 and v3 are counted in cores, and TPU7x in
# chiplets, since each of those is a device.
_ALL_CHIPS = (
    Chip("v2", 23e12, 8 * GIB, 358e9, 30e9, torus_dims=2, per_host=8, eight_bit_slowdown=1),
    Chip("v3", 70e12, 16 * GIB, 412e9, 40e9, torus_dims=2, per_host=8, eight_bit_slowdown=1),
    _tpu("v4", 275e12, 32, 1230e9, 50e9, torus_dims=3, cores=2, eight_bit_slowdown=1),
    _tpu("v5e", 197e12, 16, 819e9, 50e9, torus_dims=2, network_bandwidth=3.125e9),
    _tpu("v5p", 459e12, 95, 2460e9, 100e9, torus_dims=3, cores=2, compiler_name="v5"),
    _tpu("v6e", 918e12, 32, 1640e9, 100e9, torus_dims=2, network_bandwidth=12.5e9),
    _tpu(
        "tpu7x",
        1153e12,
        95,
        3690e9,
        50e9,
        torus_dims=3,
        per_host=8,
        per_chip=2,
        has_fp8=True,
        compiler_name="",
    ),
    _gpu(
        "a100",
        312e12,
        80,
        2000e9,
        link_bandwidth=300e9,
        network_bandwidth=25e9,
        float32_slowdown=16,
        has_fp8=False,
        compiler_name="a100",
    ),
    _gpu("h100", 989e12, 80, 3350e9),
    _gpu("h100pcie", 756e12, 80, 2000e9, link_bandwidth=64e9),
    _gpu("h200", 989e12, 140, 4800e9),
    _gpu("gh200", 989e12, 96, 4000e9, per_host=4),
    _gpu("b200", 2250e12, 179, 7700e9, link_bandwidth=900e9, float32_slowdown=30, compiler_name=""),
)
CHIPS = {chip.name: chip for chip in _ALL_CHIPS}
_ALIASES = {"v5litepod": "v5e", "v5 lite": "v5e", "v6 lite": "v6e", "v5": "v5p", "v7x": "tpu7x"}
_ALIASES |= {"h100 pcie": "h100pcie", "gb200": "b200"}
_LARGEST_SLICE = {"v5e": 256, "v6e": 256}
# From 64 chips on, a slice in three dimensions is made of cubes with sides of 4.
_CUBE_SIDE = 4
_GRIDS_WITHIN_A_CUBE = {4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}


def chip_named(name: str) -> Chip | None:
    """The chip with this name or alias, if we know one."""
    return CHIPS.get(_ALIASES.get(name, name))


def chip_in(device_kind: str) -> Chip | None:
    """The known accelerator that a name such as 'NVIDIA H100 80GB HBM3' mentions, if any."""
    names = [*_ALIASES, *CHIPS]
    mentioned = [name for name in names if re.search(rf"\b{name}(?!\d)", device_kind.lower())]
    # The longest is the most exact: 'TPU v5 lite' also mentions 'v5'.
    return chip_named(max(mentioned, key=len)) if mentioned else None


def most_devices(chip: Chip) -> int:
    """The most devices of this kind that one job can have."""
    return _LARGEST_SLICE.get(chip.name, MAX_DEVICES)


def standard_counts(chip: Chip) -> list[int]:
    """The numbers of devices in which slices are commonly rented: powers of two, from 4 on."""
    powers_of_two = [2**exponent for exponent in range(2, 12)]
    return [count for count in powers_of_two if count <= most_devices(chip)]


def slice_name(chip: Chip, devices: int) -> str:
    """Cloud TPU's name for a slice of that many devices, such as 'v5e-256'."""
    return f"{chip.name}-{devices * chip.cores}"


def standard_grid(chip: Chip, devices: int) -> tuple[int, ...]:
    """The squarest shape in which Cloud TPU offers that many chips. Empty if there is none."""
    if chip.platform != "tpu" or not 0 < devices <= MAX_DEVICES:
        return ()
    is_3d = chip.torus_dims == 3
    if is_3d and devices < _CUBE_SIDE**3:
        return _GRIDS_WITHIN_A_CUBE.get(devices, ())
    sides = range(_CUBE_SIDE, 44, _CUBE_SIDE) if is_3d else (1, 2, 4, 8, 16)
    grids = []
    for short_sides in itertools.combinations_with_replacement(sides, chip.torus_dims - 1):
        long_side, left_over = divmod(devices, math.prod(short_sides))
        is_offered = long_side % _CUBE_SIDE == 0 if is_3d else long_side in sides
        if is_offered and not left_over and long_side >= max(short_sides):
            grids.append((*short_sides, long_side))
    return min(grids, key=sum, default=())
