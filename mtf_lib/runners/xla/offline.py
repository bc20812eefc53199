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

_SWITCHES = {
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
    return any(map(find_spec, _PLUGINS[platform]))


def _tpus(chip: str, grid: Sequence[int]) -> Sequence[Any]:
    cube = len(grid) == 3 and min(grid) >= 4
    return topologies.get_topology_desc(
        platform="tpu",
        topology_name=f"{chip}:{'x'.join(map(str, grid))}",
        chip_config_name="megacore" if len(grid) == 3 else "default",
        chips_per_host_bounds=(min(2, grid[0]), min(2, grid[1]), 1),
        num_slices=1,
        wrap=tuple(cube or (len(grid) == 2 and side == 16) for side in [*grid, 1][:3]),
    ).devices


def _gpus(chip: str, count: int) -> Sequence[Any]:
    major, cores, shared = _GPUS[chip]
    # Its memory is given as ample, so that the compiler reports a need and does not refuse it.
    description = f"""
        platform_name: "CUDA" dnn_version_info {{ major: 9 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} }} core_count: {cores} fpus_per_core: 128
            threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
            shared_memory_per_block: 49152 shared_memory_per_core: {shared * 1024}
            shared_memory_per_block_optin: {(shared - 1) * 1024}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            memory_bandwidth: {2 * 10**12} l2_cache_size: {40 * 2**20} clock_rate_ghz: 1.5
            device_memory_size: {2**44}
        }}"""
    in_a_host = 8 if count % 8 == 0 else count
    return topologies.get_topology_desc(
        chip, "cuda", target_config=description, topology=f"1x{count // in_a_host}x{in_a_host}"
    ).devices


def inspect(
    program: Program, by_traffic: Axes, platform: str, chip: str, grid: Sequence[int]
) -> inspection.Compiled:
    done = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps([by_traffic, platform, chip, grid])],
        input=program.to_json(),
        env=os.environ | _SWITCHES,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        lines = [x for x in done.stderr.splitlines() if "Error" in x] or [
            f"status {done.returncode}"
        ]
        raise JobError(f"Compiling failed ({lines[-1][:500]}). --no_compile gives an estimate.")
    return inspection.Compiled(**json.loads(done.stdout.splitlines()[-1]))


def _main() -> None:
    by_traffic, platform, chip, grid = json.loads(sys.argv[1])
    program = Program.from_json(sys.stdin.read())
    chips = _tpus(chip, grid) if platform == "tpu" else _gpus(chip, program.mesh.size)
    print(json.dumps(asdict(inspection.inspect(program, tuple(by_traffic), chips))))


if __name__ == "__main__":
    _main()
