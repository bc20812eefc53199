"""Plans that know hosts, slices, stages and measured rates."""

import json
from dataclasses import replace

import pytest

from mtf_lib.cluster.hardware import Group, Hardware
from mtf_lib.core.layout import Placement
from mtf_lib.data.settings import Data
from mtf_lib.jobs.training.step import Update
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.planning import decoding
from mtf_lib.planning.job import Job
from mtf_lib.planning.measured import as_measured
from mtf_lib.planning.savings import treats_rows_apart
from mtf_lib.planning.search import best_layouts
from mtf_lib.system.errors import UserError
from tests.commands import TINY, losses, mtf, train, train_arguments
from tests.meshes import tiny_model
from tests.planning.test_command import plan

GRID = Placement.parse("a:8,b:8", "batch:a,heads:b")


def test_only_one_axis_of_eight_gets_the_links_within_a_host():
    hardware = Hardware.named("h100-64")
    within, between = (hardware.group(GRID, (axis,)) for axis in "ba")
    assert (within, between, hardware.group(GRID, ("a", "b"))) == ((8, 8), (8, 1), (64, 8))
    seconds = [hardware.collective_seconds("all_gather", 8 * 10**12, x) for x in (within, between)]
    assert seconds == pytest.approx([7e12 / 450e9, 7e12 / 50e9], rel=1e-3)


def test_the_quietest_axis_crosses_the_slices():
    hardware = Hardware.named("v5e-16").in_slices(4)
    assert (hardware.devices, hardware.hosts) == (64, 16)
    assert [hardware.group(GRID, (axis,)) for axis in "ab"] == [Group(8, 2), Group(8, 8)]


def test_each_chip_has_its_own_figures():
    kinds = {"NVIDIA H200": 989, "NVIDIA B200": 2250, "NVIDIA H100 PCIe": 756, "TPU7x": 1153}
    assert {kind: Hardware.of_kind(kind, 1).chip.flops / 1e12 for kind in kinds} == kinds
    assert Hardware.of_kind("NVIDIA GH200 480GB", 1).chip.name == "gh200"
    assert Hardware.named("h200-8").chip.memory == 105 * 2**30
    assert Hardware.named("tpu7x-4x4x4").devices == Hardware.named("tpu7x-128").devices == 128


def test_measured_rates_replace_the_published_ones(tmp_path):
    rates = {"products": {"float32": 5e13, "bfloat16": 6e14}, "memory": 3e12}
    rates["all_reduce"] = {"a": 1e10, "b": 2e11}
    report = {"format_version": 1, "device_kind": "NVIDIA H100", "mesh": "a:8,b:8", "slices": 1}
    path = tmp_path / "report.json"
    path.write_text("\ufeff" + json.dumps(report | {"rates": rates}))
    hardware = as_measured(Hardware.named("h100-64"), str(path))
    for axis, bandwidth in rates["all_reduce"].items():
        seconds = hardware.collective_seconds("all_reduce", 10**12, hardware.group(GRID, (axis,)))
        assert seconds == pytest.approx(1e12 / bandwidth, rel=1e-3)
    assert hardware.compute_seconds(6e14, 0) == pytest.approx(1)
    with pytest.raises(UserError, match="is of NVIDIA H100, not of v5e-8"):
        as_measured(Hardware.named("v5e-8"), str(path))
    path.write_text(json.dumps(report))
    with pytest.raises(UserError, match="is no report of mtf check"):
        as_measured(Hardware.named("h100-8"), str(path))


def test_a_plan_gives_stages_hosts_speed_and_days(tmp_path):
    job = [*TINY, "--gin_param=num_layers=4", "--gin_param=batch_size=32", "--steps=864"]
    where = ["--topology=h100-16", "--mesh=stage:2,batch:8", "--no_compile"]
    report = plan(*job, *where, f"--html={tmp_path}/plan.html")
    assert [(x["name"], x["uses_network"]) for x in report["axes"]] == [
        ("stage", True),
        ("batch", False),
    ]
    assert report["pipelines"][0]["idle_share"] == pytest.approx(1 / 5)
    assert report["tokens_per_second"] == pytest.approx(32 * 16 / report["step_seconds"])
    assert report["days"] == pytest.approx(report["step_seconds"] / 100)
    assert report["decoding"]["fits"]
    page = (tmp_path / "plan.html").read_text()
    assert (page.count('class="host"'), page.count('class="device"')) == (2, 16)


def test_decoding_holds_the_weights_and_the_cache_of_every_layer():
    model = tiny_model(layers=5)
    job = Job(model, Update(), Data(batch_size=4, sequence_length=16))
    cost = decoding.decoding_cost(job, Placement(), Hardware.named("h100-1"))
    weights = 128 * 16 + 16 * 16 + 16 + 5 * (4 * 16 * 16 + 2 * 16 * 32 + 2 * 16)
    cache = 5 * 2 * 4 * 15 * 16  # The last token is not read back.
    assert cost.bytes == pytest.approx(4 * (weights + cache), rel=0.001)


def test_nothing_is_assumed_of_a_users_own_part():
    assert treats_rows_apart(tiny_model())
    assert not treats_rows_apart(tiny_model(norm=lambda x: x))
    shared = MixtureOfExperts(2, Experts(8), shared=lambda x, context, state=(): None)
    assert not treats_rows_apart(tiny_model(feed_forward=shared))


def deep_job(feed_forward, rows=64):
    model = tiny_model(SelfAttention(1, 64), feed_forward, layers=4, d_model=64, max_length=256)
    return Job(model, Update(), Data(batch_size=rows, sequence_length=256))


@pytest.mark.parametrize(
    ("feed_forward", "most_microbatches"),
    [
        (FeedForward(256), 64),
        pytest.param(MixtureOfExperts(2, Experts(256), group_size=4096), 4, marks=pytest.mark.slow),
        pytest.param(
            MixtureOfExperts(2, Experts(256), TopK(bias_rate=0.1)), 1, marks=pytest.mark.slow
        ),
    ],
)
def test_the_search_saves_memory_only_in_ways_that_change_no_result(
    feed_forward, most_microbatches
):
    job = deep_job(feed_forward)
    hardware = Hardware.named("h100-1")
    roomy = best_layouts(job, hardware)[0]
    tight = best_layouts(job, hardware.with_memory(roomy.bytes * 2 // 3))[0]
    assert not roomy.savings.bindings and tight.bytes <= roomy.bytes * 2 // 3
    tighter = best_layouts(job, hardware.with_memory(roomy.bytes // 20))[0]
    assert (tighter.savings.microbatches or 1) <= most_microbatches
    assert (tighter.bytes <= roomy.bytes // 20) == (most_microbatches == 64)


@pytest.mark.slow
def test_the_search_takes_stages_where_the_network_is_slow():
    model = tiny_model(
        SelfAttention(8, 128), FeedForward(8192), layers=8, d_model=2048, max_length=64
    )
    job = Job(model, Update(), Data(batch_size=32, sequence_length=64))
    hardware = Hardware.named("h100-4")
    chip = replace(hardware.chip, per_host=1, network_bandwidth=1e10)
    assert best_layouts(job, replace(hardware, chip=chip))[0].placement.ways("layers") == 4


@pytest.mark.slow
def test_training_takes_on_the_chosen_savings(tmp_path, text_file, monkeypatch):
    job = "--gin_param=batch_size=64", "--mesh=batch:1", "--steps=3"
    needed = plan(*TINY, *job)["bytes_per_device"]
    hardware = Hardware.of_kind("cpu", 1).with_memory(needed // 3)
    monkeypatch.setattr("mtf_lib.planning.machines.local_hardware", lambda *_, **__: hardware)
    result = mtf(*train_arguments(tmp_path / "auto", text_file, *job, "--layout=auto"))
    assert "--gin_param Update.microbatches=" in result.err
    assert "Update.microbatches = 1\n" not in (tmp_path / "auto/config.gin").read_text()
    expected = losses(train(tmp_path / "plain", text_file, *job))
    assert losses(tmp_path / "auto") == pytest.approx(expected, abs=1e-4)
