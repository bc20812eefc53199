"""The estimate, against formulas and against what the compiler made."""

from dataclasses import replace
from importlib.metadata import version

import pytest

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.core.layout import DEFAULT_LAYOUT, Placement
from mtf_lib.data.settings import Data
from mtf_lib.jobs.training.step import Update
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.optim.adamw import AdamW
from mtf_lib.planning import machines
from mtf_lib.planning.estimate import STATE, WEIGHTS
from mtf_lib.planning.job import Job
from mtf_lib.planning.plan import make_plan
from mtf_lib.system.errors import UserError
from tests.commands import slow_except
from tests.jobs.test_more_splits import UPDATE, WAYS, layout_of, model_of
from tests.meshes import tiny_model

CPUS = Hardware.of_kind("cpu", 8)


def placed(mesh="", more=""):
    """A mesh with the default layout, and `more` rules."""
    return Placement.parse(mesh, f"{DEFAULT_LAYOUT},{more}")


def job_of(layers, rows=8, length=64, update=Update(), **ways):
    """The job of training a small Transformer. `ways` are settings of its stack."""
    sizes = {"d_model": 64, "max_length": length, "vocab_size": 128}
    model = tiny_model(SelfAttention(4, 16), FeedForward(256), layers=layers, **sizes)
    model = replace(model, decoder=replace(model.decoder, **ways))
    return Job(model, update, Data(batch_size=rows, sequence_length=length))


@pytest.mark.parametrize("ways", [{}, {"loop": True}, {"loop": True, "recompute": True}])
def test_flops_and_state_follow_the_formulas(ways):
    cost = job_of(3, update=Update(AdamW()), **ways).estimate(placed("batch:2,model:2"), CPUS)
    projections = 4 * 64 * 64
    attention = 2 * 64 * 64
    half_of_ff = 64 * 256
    a_token = 3 * (3 * (projections + attention + 2 * half_of_ff) + 64 * 128)
    if ways.get("recompute"):  # No gradient needs the result of a block's last product.
        a_token += 3 * (projections + attention + half_of_ff)
    assert cost.flops == 2 * a_token * 8 * 64 // 4
    split = 3 * (projections + 2 * half_of_ff) + 64 * 128
    whole = 64 * 64 + 7 * 64
    assert cost.memory[WEIGHTS] == cost.memory[STATE] / 2 == 4 * (split / 2 + whole)


@pytest.mark.parametrize(
    "case",
    slow_except(
        [
            "dense: all",
            "experts: all",
            "mixed: all",
            "t5: all",
            "t5: stored with heads",
            "dense: chunks with heads",
            "mixed: length with heads",
            "experts: two axes with heads",
        ],
        "dense: chunks with heads",
    ),
)
@pytest.mark.xfail(
    version("jaxlib") == "0.6.2",
    reason="Its compiler gathers stored embeddings again for the loss. Later ones reuse them.",
    raises=AssertionError,
    strict=False,
)
def test_collective_bytes_are_those_of_the_compiled_program(case):
    family, way = case.split(": ")
    ways = dict(WAYS[way])
    placement = Placement.parse(ways.pop("mesh"), layout_of(ways.pop("more", "")))
    update = replace(UPDATE, microbatches=ways.pop("microbatches", 1))
    job = Job(model_of(family, **ways), update, Data(batch_size=8, sequence_length=8))
    step = job.step(placement)
    plan = make_plan(job, step, CPUS, machines.compiled(step, CPUS, here=True))
    counted, compiled = (plan[x]["collective_bytes"] for x in ("estimated", "compiled"))
    # The compiler finds a few more masks and scalars that it has sent already.
    assert counted == pytest.approx(compiled, abs=512)


@pytest.mark.parametrize("chunks", [1, 4])
def test_microbatches_add_their_gradients_up_across_devices_once(chunks):
    job = job_of(2, update=Update(microbatches=4))
    job = replace(job, model=replace(job.model, activation_dtype="bfloat16", loss_chunks=chunks))
    cost = job.estimate(placed("batch:2"), CPUS)
    assert cost.traffic["all_reduce", ("batch",)] == pytest.approx(cost.memory[WEIGHTS], 0.01)


def compiled(job, *placement):
    """The compiler's report on a job's step, for this machine's CPU."""
    return machines.compiled(job.step(placed(*placement)), CPUS, here=True)


def activations(job, *placement):
    """The bytes that the compiled step needs beside its variables and its batch."""
    cost = compiled(job, *placement)
    return cost.total - cost.arguments


@pytest.mark.slow
def test_by_the_compiler_stored_splits_leave_an_eighth_of_the_state():
    job = job_of(2, length=8, update=Update(AdamW()))
    whole, split = (compiled(job, "batch:8", more) for more in ("", "stored.d_model:batch"))
    assert split.arguments / whole.arguments == pytest.approx(1 / 8, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [False, True])
def test_by_the_compiler_recomputation_halves_the_activations(loop):
    assert activations(job_of(12, recompute=True, loop=loop)) < activations(job_of(12)) / 2


@pytest.mark.slow
def test_by_the_compiler_a_split_length_quarters_the_activations():
    job = job_of(2, rows=2, length=512)
    assert activations(job, "time:4", "length:time") < activations(job) * 0.3


def test_a_looped_graph_does_not_grow_with_depth():
    graphs = [job_of(layers, loop=True).step(Placement()).graph for layers in (6, 48)]
    assert len({len(graph.operations + graph.nested) for graph in graphs}) == 1


@pytest.mark.parametrize(
    ("name", "devices", "grid"),
    [
        ("v5e-256", 256, (16, 16)),
        ("V5litepod-32", 32, (4, 8)),
        ("v6e-8", 8, (2, 4)),
        ("v4-32", 16, (2, 2, 4)),
        ("v5p-1024", 512, (8, 8, 8)),
        ("v5p-768", 384, (4, 8, 12)),
        ("v5p-4x4x16", 256, (4, 4, 16)),
        ("v3-128", 128, ()),
        ("h100-16", 16, ()),
    ],
)
def test_topologies(name, devices, grid):
    assert (Hardware.named(name).devices, Hardware.named(name).grid) == (devices, grid)


@pytest.mark.parametrize("name", ["v5e", "v9-8", "v5e-512", "v5e-12", "v5p-9", "v4-4x4", "h100-0"])
def test_a_topology_that_does_not_exist_is_refused(name):
    with pytest.raises(UserError, match=name):
        Hardware.named(name)


def test_a_runners_devices_are_recognized():
    kinds = {"TPU v5 lite": "v5e", "TPU v5": "v5p", "TPU v6 lite": "v6e", "NVIDIA H100 NVL": "h100"}
    assert {kind: Hardware.of_kind(kind, 4).chip.name for kind in kinds} == kinds
