import math

import numpy as np
import pytest

from mtf_lib.core.layout import Placement
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.moe.routers.expert_choice import ExpertChoice
from mtf_lib.moe.routers.noisy_top_k import NoisyTopK
from mtf_lib.moe.routers.switch import NoTokenLeftBehind, Switch, SwitchByPriority
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.moe.routers.two_level import TwoLevel
from mtf_lib.moe.routers.vq import VQ
from mtf_lib.system.errors import UserError
from tests import formulas
from tests.meshes import SEGMENT, build, compute
from tests.moe import reference
from tests.moe.layers import INPUTS, X, gate_matrix, moe, observed, served_lists

REAL, TOKENS = SEGMENT.ravel() > 0, np.float64(X.reshape(32, 8))
ROUTERS = {
    "top-2 random": TopK(balance_second_choices=True),
    "top-2 all": TopK(policy="all"),
    "top-2 none": TopK(policy="none"),
    "top-2 threshold": TopK(policy="threshold", threshold=0.3),
    "top-2 in token order": TopK(policy="all", in_token_order=True),
    "top-3 sigmoid": TopK(k=3, scores="sigmoid", threshold=0.5),
    "switch jitter": Switch(),
    "switch dropout": Switch(noise="dropout"),
    "switch sample": Switch(noise="sample"),
    "switch by priority": SwitchByPriority(noise="none", allow_lookahead=True),
    "no token left behind": NoTokenLeftBehind(noise="none", tries=3),
    "expert choice": ExpertChoice(allow_lookahead=True),
    "noisy top-k": NoisyTopK(),
    "vq": VQ(),
    "vq of two": VQ(k=2, average_decay=0.9),
    "two-level in token order": TwoLevel(
        num_clusters=2, outer=TopK(policy="all", in_token_order=True)
    ),
    "two-level": TwoLevel(num_clusters=2, outer=TopK(policy="threshold")),
}


def expected_routing(router, found, group_size, capacity):
    weights, served, losses = formulas.under(found, "router/"), [[] for _ in REAL], []
    for first in range(0, len(REAL), group_size):
        real = first + np.flatnonzero(REAL[first : first + group_size])
        draws = [np.float64(y[real]) for name, y in found.items() if name.startswith("draw/")]
        in_group, loss = reference.route(router, TOKENS[real], weights, draws, capacity)
        losses.append(loss)
        for token, choices in zip(real, in_group, strict=True):
            served[token] = choices
    return served, {name: np.mean([loss[name] for loss in losses]) for name in losses[0]}


def check_against_reference(layer, group_size, capacity):
    found = compute(observed(layer), INPUTS)
    served, losses = expected_routing(layer.router, found, group_size, capacity)
    assert [sorted(e for e, _ in x) for x in served_lists(found)] == [
        sorted(e for e, _ in x) for x in served
    ]
    gates = gate_matrix(served, layer.num_experts)
    np.testing.assert_allclose(
        gate_matrix(served_lists(found), layer.num_experts), gates, atol=1e-5
    )
    assert {k: found[k] for k in found if k.endswith("_loss")} == pytest.approx(losses, rel=1e-4)

    weights = formulas.under(found, "experts/")
    every_expert = [reference.expert_output(TOKENS, weights, e) for e in range(layer.num_experts)]
    expected = np.einsum("te,etd->td", gates, every_expert)
    np.testing.assert_allclose(found["output"].reshape(32, 8), expected, atol=1e-5)

    counts = np.array([len(x) for x in served])[REAL]
    load = np.bincount([e for x in served for e, _ in x], minlength=layer.num_experts)
    assert (found["dropped"], found["experts_per_token"]) == pytest.approx(
        ((counts == 0).mean(), counts.mean())
    )
    np.testing.assert_allclose(found["load"], load / load.sum(), atol=1e-6)
    return found, load


@pytest.mark.parametrize("name", ROUTERS)
def test_a_router_matches_its_reference_with_overflow_ties_and_padding(name):
    two_level = isinstance(ROUTERS[name], TwoLevel)
    _, load = check_against_reference(moe(ROUTERS[name]), 32, 12 if two_level else 6)
    assert load.max() == 6


@pytest.mark.parametrize(("group_size", "size"), [(20, 16), (5, 4)])
def test_groups_are_whole_rows_or_equal_parts_of_one(group_size, size, monkeypatch):
    segment = np.where(np.arange(8) == 7, 0, 1) * np.ones((4, 1), int)
    monkeypatch.setitem(INPUTS, "segment", ("batch length", segment))
    monkeypatch.setitem(globals(), "REAL", segment.ravel() > 0)
    check_against_reference(moe(TopK(), group_size=group_size), size, max(size * 3 // 16, 2))


@pytest.mark.parametrize("name", ["top-3 sigmoid", "vq of two", "two-level"])
def test_dropless_equals_every_expert_on_every_token(name):
    found, _ = check_against_reference(moe(ROUTERS[name], capacity_factor=None), 32, math.inf)
    assert found["dropped"] == 0


@pytest.mark.parametrize("mesh", ["batch:1", "batch:4"])
def test_dropless_when_all_tokens_choose_one_expert(mesh):
    inputs = INPUTS | {
        "x": ("batch length d_model", X[0, 0] * np.arange(1, 33).reshape(4, 8, 1) / 9)
    }
    found = compute(observed(moe(Switch(noise="none"), capacity_factor=None)), inputs, mesh)
    (expert,) = set(found["expert"].ravel())
    tokens = inputs["x"][1].reshape(32, 8)
    expected = found["gate"] * reference.expert_output(
        tokens, formulas.under(found, "experts/"), expert
    )
    np.testing.assert_allclose(found["output"].reshape(32, 8), expected * REAL[:, None], atol=1e-5)


def test_z_loss_entropy_bias_and_shared_experts():
    router = TopK(policy="all", balance_loss=0, z_loss=0.1, bias_rate=0.5)
    found = compute(observed(moe(router, capacity_factor=None, shared=FeedForward(4))), INPUTS)
    logits = TOKENS[REAL] @ found["router/scores"]
    p = formulas.softmax(logits)
    assert found["z_loss"] == pytest.approx(0.1 * (np.logaddexp.reduce(logits, 1) ** 2).mean())
    assert found["entropy"] == pytest.approx(-(p * np.log(p)).sum(1).mean())
    assert "balance_loss" not in found
    np.testing.assert_array_equal(found["new/router/bias"], 0.5 * np.sign(0.25 - found["load"]))

    weights, gates = formulas.under(found, "experts/"), gate_matrix(served_lists(found), 4)
    routed = sum(gates[:, [e]] * reference.expert_output(TOKENS, weights, e) for e in range(4))
    shared = formulas.feed_forward(TOKENS, formulas.under(found, "shared/"), FeedForward(4))
    np.testing.assert_allclose(found["output"].reshape(32, 8), routed + shared, atol=1e-5)


def test_vq_centroids_follow_their_tokens_and_can_be_added():
    def run(**settings):
        return compute(
            observed(moe(VQ(average_decay=0.9, **settings), capacity_factor=None)), INPUTS
        )

    plain, found = run(), run(add_centroid=True)
    chosen, centroids = found["expert"][:, 0], found["router/centroids"]
    added = (found["output"] - plain["output"]).reshape(32, 8)
    np.testing.assert_allclose(added, centroids[chosen] * REAL[:, None], atol=1e-6)
    for expert, centroid in enumerate(centroids):
        own = TOKENS[REAL & (chosen == expert)]
        expected = (0.9 * centroid + 0.1 * own.sum(0)) / (0.9 + 0.1 * len(own))
        np.testing.assert_allclose(found["new/router/centroids"][expert], expected, atol=1e-6)


@pytest.mark.parametrize("name", ROUTERS)
def test_evaluation_draws_nothing_and_has_the_same_weights(name):
    training, evaluation = (
        build(observed(moe(ROUTERS[name]), x), INPUTS, Placement()) for x in (True, False)
    )
    assert not [op for op in evaluation.graph.operations if "random" in op.name]
    assert evaluation.variables.keys() == training.variables.keys()


@pytest.mark.parametrize("router", [ExpertChoice(), SwitchByPriority()])
def test_a_router_that_looks_ahead_is_refused(router):
    with pytest.raises(UserError, match=f"{type(router).__name__}.allow_lookahead = True"):
        build(observed(moe(router)), INPUTS, Placement())
