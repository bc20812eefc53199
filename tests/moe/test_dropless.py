"""Dropless experts under a routing so skewed that it takes several rounds, and their memory."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from mtf_lib.core.layout import DEFAULT_LAYOUT
from mtf_lib.moe import exchange
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.routers.top_k import TopK
from tests.commands import finish, slow, spawn
from tests.meshes import check_splits, on_rows
from tests.moe.layers import INPUTS, moe


@dataclass(frozen=True)
class OneSided(TopK):
    """Sends every choice to one of the first two experts, which the first device has."""

    def __call__(self, x, request):
        routing = super().__call__(x, request)
        return replace(routing, expert=routing.expert % 2)


@pytest.mark.parametrize(
    "placement",
    [("batch:4,model:2", DEFAULT_LAYOUT), slow(("x:2,y:2,z:2", "batch:x+y,experts:y+z+x"))],
)
def test_no_token_is_dropped_when_all_go_to_one_device(placement, monkeypatch):
    monkeypatch.setattr(exchange, "_LEAST_SLOTS", 1)  # 16 choices then take 3 rounds.
    experts = Experts(6, dropout_rate=0.2)
    layer = moe(OneSided(), num_experts=8, experts=experts, group_size=8, capacity_factor=None)
    whole = check_splits(on_rows(layer), INPUTS, placement)
    assert np.any(whole["d/experts/input"][:2]) and not np.any(whole["d/experts/input"][2:])


@pytest.mark.slow
def test_by_the_compilers_figures_a_devices_memory_does_not_grow_with_the_mesh():
    def compiled_bytes(devices):
        sizes = {"num_experts": 64, "expert_hidden_size": 8, "d_model": 256, "num_layers": 1}
        sizes |= {"batch_size": 2 * devices, "sequence_length": 256, "d_kv": 4}
        flags = [f"--gin_param={name}={size}" for name, size in sizes.items()]
        flags += ["--gin_file=models/mixtral.gin", f"--mesh=batch:{devices}"]
        return finish(spawn("plan", "--compile", "--json", *flags)).records[0]["bytes_per_device"]

    few, many = compiled_bytes(4), compiled_bytes(64)
    print(few, many)
    assert many < 1.05 * few
