"""The kinds of accelerator that we know: their published figures, and the slices they come in."""

import itertools
import math
import re
from dataclasses import KW_ONLY, dataclass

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
        torus_dims: How many dimensions its network has. 0 is a switch between the 8 of a host.
        cores: What one device counts for in a slice's name: with 2, 'v5p-8' has 4 devices.
        platform: 'tpu' or 'cuda', if XLA can compile for this chip without having one.
        compiler_name: What that compiler calls the chip.
        float32_slowdown: How many times longer a product takes in float32 than in bfloat16.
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
    float32_slowdown: float = 1.0
    latency: float = 2e-6


# A TPU rounds the operands of a float32 product to bfloat16. v2 and v3 are counted in cores.
# Of a GPU's 80 GB, JAX takes three quarters.
_ALL_CHIPS = (
    Chip(
        "v2", flops=23e12, memory=8 * GIB, memory_bandwidth=358e9, link_bandwidth=30e9, torus_dims=2
    ),
    Chip(
        "v3",
        flops=70e12,
        memory=16 * GIB,
        memory_bandwidth=412e9,
        link_bandwidth=40e9,
        torus_dims=2,
    ),
    Chip(
        "v4",
        flops=275e12,
        memory=32 * GIB,
        memory_bandwidth=1230e9,
        link_bandwidth=50e9,
        torus_dims=3,
        cores=2,
        platform="tpu",
        compiler_name="v4",
    ),
    Chip(
        "v5e",
        flops=197e12,
        memory=16 * GIB,
        memory_bandwidth=819e9,
        link_bandwidth=50e9,
        torus_dims=2,
        platform="tpu",
        compiler_name="v5e",
    ),
    Chip(
        "v5p",
        flops=459e12,
        memory=95 * GIB,
        memory_bandwidth=2460e9,
        link_bandwidth=100e9,
        torus_dims=3,
        cores=2,
        platform="tpu",
        compiler_name="v5",
    ),
    Chip(
        "v6e",
        flops=918e12,
        memory=32 * GIB,
        memory_bandwidth=1640e9,
        link_bandwidth=100e9,
        torus_dims=2,
        platform="tpu",
        compiler_name="v6e",
    ),
    Chip(
        "a100",
        flops=312e12,
        memory=60 * GIB,
        memory_bandwidth=2000e9,
        link_bandwidth=300e9,
        platform="cuda",
        compiler_name="a100",
        float32_slowdown=2,
        latency=5e-6,
    ),
    Chip(
        "h100",
        flops=989e12,
        memory=60 * GIB,
        memory_bandwidth=3350e9,
        link_bandwidth=450e9,
        platform="cuda",
        compiler_name="h100",
        float32_slowdown=2,
        latency=5e-6,
    ),
)
CHIPS = {chip.name: chip for chip in _ALL_CHIPS}
_ALIASES = {"v5litepod": "v5e", "v5 lite": "v5e", "v6 lite": "v6e", "v5": "v5p", "h200": "h100"}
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
