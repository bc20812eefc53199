"""Compiling for a TPU slice or for GPUs that are not there.

It is done in a process of its own, since the switches that keep it offline would break a real pod.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

from jax.experimental import topologies

from mtf_lib.core.layout import Axes
from mtf_lib.runners.xla import inspection
from mtf_lib.runners.xla.program import Program
from mtf_lib.system.errors import JobError

_OFFLINE_ENVIRONMENT = {
    # Without these, libtpu asks the cloud's metadata address which slice this machine belongs to.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-16",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "JAX_PLATFORMS": "cpu",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    # Choosing among a GPU's kernels needs the GPU.
    "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false",
}
_PLUGINS = {"tpu": ["libtpu"], "cuda": ["jax_cuda12_plugin", "jax_cuda13_plugin"]}
# Compute capability, multiprocessors, and the shared memory of each in KiB.
_GPUS = {"a100": (8, 108, 164), "h100": (9, 132, 228)}


def has_compiler(platform: str) -> bool:
    """Whether the package that compiles for 'tpu' or 'cuda' is installed."""
    return any(map(find_spec, _PLUGINS[platform]))


def _describe_tpus(chip: str, grid: Sequence[int]) -> Sequence[Any]:
    """Stand-ins for the devices of a TPU slice whose shape, in chips, is `grid`."""
    is_3d = len(grid) == 3
    # Whether links join the two ends of each of three dimensions, to make it a ring.
    wraps = [min(grid) >= 4] * 3 if is_3d else [grid[0] == 16, grid[1] == 16, False]
    return topologies.get_topology_desc(
        platform="tpu",
        topology_name=f"{chip}:{'x'.join(map(str, grid))}",
        chip_config_name="megacore" if is_3d else "default",
        chips_per_host_bounds=(min(2, grid[0]), min(2, grid[1]), 1),
        num_slices=1,
        wrap=tuple(wraps),
    ).devices


def _describe_gpus(chip: str, count: int) -> Sequence[Any]:
    """Stand-ins for `count` GPUs of the kind 'a100' or 'h100'."""
    capability, cores, shared_kib = _GPUS[chip]
    # Its memory is given as ample, so that the compiler reports a need and does not refuse it.
    # From JAX 0.11, Pallas knows a GPU by its name.
    description = f"""
        platform_name: "CUDA" dnn_version_info {{ major: 9 }}
        device_description_str: "NVIDIA {chip.upper()}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {capability} }}
            core_count: {cores} fpus_per_core: 128
            threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
            shared_memory_per_block: 49152 shared_memory_per_core: {shared_kib * 1024}
            shared_memory_per_block_optin: {(shared_kib - 1) * 1024}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            memory_bandwidth: {2 * 10**12} l2_cache_size: {40 * 2**20} clock_rate_ghz: 1.5
            device_memory_size: {2**44}
        }}"""
    gpus_per_host = 8 if count % 8 == 0 else count
    return topologies.get_topology_desc(
        chip,
        "cuda",
        target_config=description,
        topology=f"1x{count // gpus_per_host}x{gpus_per_host}",
    ).devices


def inspect(
    program: Program, by_traffic: Axes, platform: str, chip: str, grid: Sequence[int]
) -> inspection.CompilerReport:
    """Compiles a step's `program` for chips that are not here, and reports memory and traffic.

    It does so in a child process, which runs `_main`. `platform` is 'tpu' or 'cuda', `chip` the
    compiler's name for the kind, and `grid` the shape of a TPU slice. `by_traffic` lists the mesh's
    axes by how much they communicate, the busiest last.
    """
    child = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps([by_traffic, platform, chip, grid])],
        input=program.to_json(),
        env=os.environ | _OFFLINE_ENVIRONMENT,
        capture_output=True,
        text=True,
        check=False,
    )
    if child.returncode:
        errors = [line for line in child.stderr.splitlines() if "Error" in line]
        cause = errors[-1][:500] if errors else f"status {child.returncode}"
        raise JobError(f"Compiling failed ({cause}). --no_compile gives an estimate.")
    last_line = child.stdout.splitlines()[-1]
    return inspection.CompilerReport(**json.loads(last_line))


def _main() -> None:
    """Compiles the program on standard input, and prints the compiler's report as JSON."""
    by_traffic, platform, chip, grid = json.loads(sys.argv[1])
    program = Program.from_json(sys.stdin.read())
    chips = (
        _describe_tpus(chip, grid) if platform == "tpu" else _describe_gpus(chip, program.mesh.size)
    )
    print(json.dumps(asdict(inspection.inspect(program, tuple(by_traffic), chips))))


if __name__ == "__main__":
    _main()
