"""The devices that a job may run on, and how long its work takes there."""

import functools
import math
import re
import timeit
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from mtf_lib.cluster import chips
from mtf_lib.cluster.chips import CHIPS, Chip
from mtf_lib.core.layout import MAX_DEVICES, Axes, Placement
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError

# The share of its peak rate that a large matrix product is taken to reach.
PRODUCT_EFFICIENCY = 0.7
_TOPOLOGY = re.compile(r"(?P<chip>\w+?)[-:](?P<sizes>\d{1,6}(?:x\d{1,6}){0,2})")


def format_bytes(size: float) -> str:
    """A number of bytes in the unit that suits it, such as '1.5 GiB'."""
    for unit in "B", "KiB", "MiB", "GiB":
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def machine_memory() -> int:
    """The bytes of memory that this machine has, or that its container may use."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # Without a limit, the file says 'max' or is absent.
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


@functools.cache
def _rate_of_this_host() -> float:
    """Measures the FLOPs a second that this machine's CPU reaches in a float32 product."""
    side = 1024
    matrix = np.ones((side, side), np.float32)
    seconds = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=8))
    return 2 * side**3 / seconds


def peak_flops(kind: str, devices: int, hosts: int) -> float | None:
    """The peak FLOPs a second of all a job's devices, or None for a `kind` that we do not know."""
    if kind == "cpu":
        return _rate_of_this_host() * hosts
    chip = chips.chip_in(kind)
    return chip.flops * devices if chip else None


def _no_such_slice(topology: str, chip: Chip) -> UserError:
    """The error for a number or a shape of devices that is not offered."""
    if chip.platform == "tpu":
        names = [chips.slice_name(chip, count) for count in chips.standard_counts(chip)]
        advice = f"Usual ones are {', '.join(names)}."
    else:
        advice = f"Give a number of devices, as in {chip.name}-8."
    return UserError(f"There is no slice '{topology}'. {advice}")


class Group(NamedTuple):
    """The devices of one collective: their number, and how many share a host of GPUs or a slice."""

    size: int
    nearby: int

    @property
    def is_spread(self) -> bool:
        """Whether it has to use the slower network."""
        return self.nearby < self.size


@dataclass(frozen=True)
class Hardware:
    """A number of devices of one kind, with a model of their speed.

    Attributes:
        grid: The shape of a TPU slice, in chips. Empty for other devices.
        slices: How many such slices share the `devices`.
    """

    name: str
    chip: Chip
    devices: int
    grid: tuple[int, ...] = ()
    slices: int = 1

    @classmethod
    def named(cls, topology: str) -> "Hardware":
        """Reads a `--topology`: 'v5e-256', 'v5p-1024' (in cores), 'v5p-4x4x8' or 'h100-16'."""
        match = _TOPOLOGY.fullmatch(topology.strip().lower())
        chip = chips.chip_named(match["chip"]) if match else None
        if not match or not chip:
            raise UserError(
                f"Cannot read --topology '{topology}'. Write it like v5e-256 or v5p-4x4x8, with "
                f"one of: {', '.join(CHIPS)}."
            )
        if "x" in match["sizes"]:
            grid = tuple(map(int, match["sizes"].split("x")))
            devices = math.prod(grid) * chip.per_chip
        else:
            devices, spare_cores = divmod(int(match["sizes"]), chip.cores)
            if spare_cores or devices % chip.per_chip:
                raise _no_such_slice(topology, chip)
            grid = chips.standard_grid(chip, devices // chip.per_chip)
        grid_dims = chip.torus_dims if chip.platform == "tpu" else 0
        if len(grid) != grid_dims or not 1 <= devices <= chips.most_devices(chip):
            raise _no_such_slice(topology, chip)
        return cls(topology, chip, devices, grid)

    @classmethod
    def of_kind(cls, kind: str, devices: int, memory: int | None = None) -> "Hardware":
        """Describes devices that a runner calls `kind`. An unknown GPU is timed as an A100.

        `memory` is the bytes of each, where the runner knows them.
        """
        if kind == "cpu":
            chip = Chip(
                "cpu",
                flops=1e11,
                # Virtual devices share one machine's memory.
                memory=machine_memory() // devices,
                memory_bandwidth=1e10,
                link_bandwidth=2e9,
                network_bandwidth=1e9,
                per_host=devices,
                float32_slowdown=1,
                eight_bit_slowdown=1,
                latency=5e-5,
            )
        else:
            chip = chips.chip_in(kind) or CHIPS["a100"]
            chip = replace(chip, memory=memory or chip.memory)
        return cls(f"{devices} x {kind}", chip, devices)

    def in_slices(self, count: int) -> "Hardware":
        """That many TPU slices like this one, joined by the data centre's network."""
        check_count("--slices", count, most=MAX_DEVICES // self.devices)
        if not self.chip.torus_dims:
            raise UserError(f"--slices is for a TPU, and {self.name} is none.")
        name = f"{count} slices of {self.name}"
        return replace(self, name=name, devices=self.devices * count, slices=count)

    @property
    def hosts(self) -> int:
        return math.ceil(self.devices / self.chip.per_host)

    def smallest_slice_with(self, size: int) -> str | None:
        """The name of the smallest standard TPU slice that has `size` bytes of memory in all.

        It is of this chip if possible, and otherwise of v5p, which has the most memory. None if
        no slice is large enough, or this hardware is no TPU slice.
        """
        if not self.grid:
            return None
        for chip in self.chip, CHIPS["v5p"]:
            for count in chips.standard_counts(chip):
                if count * chip.memory >= size:
                    return chips.slice_name(chip, count)
        return None

    def with_memory(self, memory: int) -> "Hardware":
        """The same hardware, with that many bytes on each device."""
        return replace(self, chip=replace(self.chip, memory=memory))

    def compute_seconds(self, flops: float, moved_bytes: float, slowdown: float = 1) -> float:
        """Estimates one operation's time on a device: that of its arithmetic or its memory traffic.

        The longer of the two counts. `moved_bytes` is what it reads and writes, and `slowdown` is
        how many times longer its arithmetic takes than in bfloat16.
        """
        rate = self.chip.flops * PRODUCT_EFFICIENCY
        return max(flops * slowdown / rate, moved_bytes / self.chip.memory_bandwidth)

    def group(self, placement: Placement, axes: Axes) -> Group:
        """The devices that differ only along `axes`, when busier axes have closer devices."""
        is_torus = bool(self.chip.torus_dims)
        room = self.devices // self.slices if is_torus else min(self.chip.per_host, self.devices)
        nearby = 1
        for axis in reversed(placement.axes_by_traffic):
            inside = math.gcd(placement.mesh.ways([axis]), room)
            room //= inside
            nearby *= inside if axis in axes else 1
        return Group(placement.mesh.ways(axes), nearby)

    def _fast_links(self, group_size: int) -> tuple[float, float]:
        """How that many devices of one host of GPUs, or of one slice, are connected.

        Returns the bytes a second that each can send, and the mean number of links between two.
        """
        chip = self.chip
        if not chip.torus_dims:
            return chip.link_bandwidth, 1
        # A group that is a large part of the slice lies along several of its dimensions.
        share = math.log(group_size) / math.log(self.devices // self.slices)
        dims = max(1, round(chip.torus_dims * share))
        # Along each it forms a ring: two links for a device, and a quarter of the way round to go.
        ring_size = group_size ** (1 / dims)
        bandwidth = 2 * dims * chip.link_bandwidth
        hops = max(1, dims * ring_size / 4)
        return bandwidth, hops

    def collective_seconds(self, kind: str, size: int, group: Group) -> float:
        """The time of one collective, such as 'all_reduce', in a `group` of devices.

        `size` is the larger of the bytes that one device gives and gets.
        """
        chip = self.chip
        if kind == "permute":
            bandwidth = chip.network_bandwidth if group.is_spread else chip.link_bandwidth
            return chip.latency + size / bandwidth
        # An all-reduce is a reduce-scatter and then an all-gather.
        size *= 2 if kind == "all_reduce" else 1
        seconds = chip.latency * math.log2(group.size)
        if group.nearby > 1:
            bandwidth, hops = self._fast_links(group.nearby)
            links_crossed = hops if kind == "all_to_all" else 1
            seconds += links_crossed * size * (1 - 1 / group.nearby) / bandwidth
        # Neighbours each send a share of a sum or a gather, but all of their own all-to-all.
        leaving = size * (1 - group.nearby / group.size)
        sharing = 1 if kind == "all_to_all" else group.nearby
        return seconds + leaving / (sharing * chip.network_bandwidth)
