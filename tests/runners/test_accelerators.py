"""Nothing here runs on an accelerator. Programs are lowered for a GPU, and compiled for a TPU."""

import importlib.util
import os
import subprocess
import sys

import pytest

from mtf_lib.core.layout import Placement
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.executable import trace
from mtf_lib.runners.xla.grouped_kernels import gpu_kernels
from mtf_lib.runners.xla.lowering import lower
from tests.commands import ROOT
from tests.meshes import tiny_model


def expert_program(mesh, capacity_factor):
    """The lowered training step of a one-layer model with experts, in bfloat16."""
    experts = MixtureOfExperts(8, Experts(512), capacity_factor=capacity_factor, group_size=256)
    sizes = {"d_model": 256, "max_length": 256, "activation_dtype": "bfloat16"}
    model = tiny_model(SelfAttention(4, 64), experts, layers=1, **sizes)
    return lower(training_step(model, Update(), Placement.parse(mesh), 8, 256))


def test_dropless_experts_lower_to_a_gpu_kernel(monkeypatch):
    if importlib.util.find_spec("jax._src.gpu_info"):  # From 0.12, Triton asks which GPU it is.
        monkeypatch.setattr("jax._src.gpu_info.get_device_kind", lambda: "NVIDIA H100")
    program = expert_program("batch:2,model:2", None)
    text = (
        trace(program, devices.arrange(program.mesh)).lower(lowering_platforms=("cuda",)).as_text()
    )
    assert ("_outer_product_kernel" in text) == (gpu_kernels() is not None)


COMPILE_FOR_A_TPU = """
import sys
from jax.experimental import topologies
from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.executable import Executable
from mtf_lib.runners.xla.program import Program
chips = topologies.get_topology_desc(
    platform="tpu", topology_name="v5e:4x4", chip_config_name="default",
    chips_per_host_bounds=(2, 2, 1), num_slices=1,
).devices
program = Program.from_json(sys.stdin.read())
print(Executable(program, devices.arrange(program.mesh, None, chips)).compiled.as_text())
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the extra [tpu]")
@pytest.mark.parametrize(("capacity_factor", "expected"), [(1.25, "all-to-all"), (None, "ragged")])
def test_experts_compile_for_a_tpu(capacity_factor, expected):
    offline = {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "localhost"}
    offline |= {"TPU_ACCELERATOR_TYPE": "v5litepod-16", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    text = subprocess.check_output(
        [sys.executable, "-c", COMPILE_FOR_A_TPU],
        input=expert_program("batch:4,model:4", capacity_factor).to_json(),
        env=os.environ | offline,
        text=True,
        cwd=ROOT,
    )
    assert expected in text and "splash" in text
