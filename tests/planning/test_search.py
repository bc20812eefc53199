"""The search, against trying every mesh and every layout."""

import itertools
from contextlib import suppress
from dataclasses import replace

import pytest

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.core.layout import Placement
from mtf_lib.data.settings import Data
from mtf_lib.jobs.training.step import Update
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.optim.adamw import AdamW
from mtf_lib.planning.estimate import estimate
from mtf_lib.planning.job import Job
from mtf_lib.planning.search import best_layouts
from mtf_lib.system.errors import UserError
from tests.api.test_trainer import Regression
from tests.commands import slow
from tests.meshes import tiny_model

COMMON = ["batch", "length", "d_model", "heads", "vocab", "stored.d_model"]


def transformer(feed_forward, rows, length):
    """The job of training one wide Transformer layer on batches of [rows, length]."""
    sizes = {"d_model": 1024, "max_length": length, "vocab_size": 4096}
    model = tiny_model(SelfAttention(4, 256, rotary=Rotary()), feed_forward, layers=1, **sizes)
    return Job(model, Update(AdamW()), Data(batch_size=rows, sequence_length=length))


class Wide(Regression):
    """A regression on so many features that they are worth splitting."""

    def __init__(self):
        self.inputs = {"x": ("features:1048576", "float32"), "y": ("", "float32")}


JOBS = {
    "own": (
        Job(Wide(), Update(AdamW()), Data(batch_size=4)),
        ["batch", "features", "stored.features"],
    ),
    "few rows": (transformer(FeedForward(16384), 2, 512), [*COMMON, "d_ff"]),
    "many rows": (transformer(FeedForward(4096), 64, 256), [*COMMON, "d_ff"]),
    "long rows": (transformer(FeedForward(1024), 1, 8192), [*COMMON, "d_ff"]),
    "experts": (
        transformer(MixtureOfExperts(8, Experts(4096)), 16, 512),
        [*COMMON, "experts", "expert_hidden"],
    ),
}


def every_step(job, dimensions, devices):
    """Each way to give each dimension any of the axes of a mesh of twos."""

    def step(*splits):
        # Axes that split the same dimensions are made one.
        names = {split: f"axis{n}" for n, split in enumerate(dict.fromkeys(splits))}
        mesh = ",".join(f"{name}:{2 ** splits.count(split)}" for split, name in names.items())
        rules = {x: [name for split, name in names.items() if x in split] for x in dimensions}
        layout = ",".join(f"{x}:{'+'.join(axes)}" for x, axes in rules.items() if axes)
        with suppress(UserError):
            return job.step(Placement.parse(mesh, layout))

    subsets = (s for n in range(len(dimensions) + 1) for s in itertools.combinations(dimensions, n))
    meshes = itertools.combinations_with_replacement(
        filter(step, subsets), devices.bit_length() - 1
    )
    return filter(None, itertools.starmap(step, meshes))


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("own", 4),
        ("own", 8),
        *(slow(name, 4) for name in JOBS if name != "own"),
        slow("few rows", 8),
    ],
)
def test_it_finds_the_cost_that_exhaustive_search_finds(name, devices):
    job, dimensions = JOBS[name]
    hardware = Hardware.named(f"v5e-{devices}")
    costs = [estimate(step, hardware) for step in every_step(job, dimensions, devices)]
    fastest = min(costs, key=lambda x: x.seconds).bytes
    least = min(x.bytes for x in costs)
    for limit in {hardware.chip.memory, (fastest + least) // 2, least}:
        best, *others = best_layouts(job, hardware.with_memory(limit))
        expected = min(x.seconds for x in costs if x.bytes <= limit)
        print(name, devices, len(costs), limit, best.placement, best.seconds, expected)
        # Microbatches and recomputing, which were not among those, may allow a faster one.
        assert best.bytes <= limit and best.seconds <= expected * (1 + 1e-6)
        assert best.savings.bindings or best.seconds == pytest.approx(expected)
        assert all(x.seconds >= best.seconds or x.bytes > limit for x in others)


@pytest.mark.parametrize("devices", [1, 3, 6])
def test_any_number_of_devices_gets_a_layout(devices):
    job = replace(JOBS["own"][0], data=Data(batch_size=2**10))
    best = best_layouts(job, Hardware.named(f"h100-{devices}"))[0]
    assert best.placement.mesh.size == devices
    assert best.placement.ways("batch") * best.placement.ways("features") == 2 - devices % 2
