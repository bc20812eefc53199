import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.layout import DEFAULT_LAYOUT
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.routers.top_k import TopK
from tests.commands import slow, slow_except
from tests.meshes import check_splits, compute, normal
from tests.moe.layers import INPUTS, X, moe, observed
from tests.moe.test_routers import ROUTERS

NOISY = Experts(6, activation="gelu", gated=True, dropout_rate=0.2)
TWO_BY_TWO = ("batch:2,model:2", DEFAULT_LAYOUT)
TWO_LEVELS = ("x:2,y:2", "batch:x+y,expert_clusters:y,experts:x")
ONE_LEVEL = [name for name in ROUTERS if "two-level" not in name]
PLACEMENTS = {
    "2 ways": ("batch:2", DEFAULT_LAYOUT),
    "4 ways": ("batch:4", DEFAULT_LAYOUT),
    "2x2": TWO_BY_TWO,
    "outer of two batch axes": ("x:2,y:2,z:2", "batch:x+y,experts:x,d_model:z"),
    "an axis of their own": ("x:2,y:2", "batch:x,experts:y"),
    "two axes": ("x:2,y:2", "batch:x+y,experts:y+x"),
    "not split": ("batch:2", "batch:batch"),
}


@pytest.mark.parametrize("capacity_factor", [0.75, None], ids=["capacity", "dropless"])
@pytest.mark.parametrize("name", slow_except(PLACEMENTS, "2x2"))
def test_outputs_gradients_and_dropped_tokens_do_not_depend_on_the_layout(name, capacity_factor):
    # Two groups, which is fewer than some of these meshes have devices.
    router = TopK(z_loss=0.1, bias_rate=0.1)
    layer = moe(router, experts=NOISY, group_size=16, capacity_factor=capacity_factor)
    whole = check_splits(observed(layer), INPUTS, PLACEMENTS[name])
    assert (whole["dropped"] > 0) == bool(capacity_factor)


@pytest.mark.parametrize("name", slow_except(ONE_LEVEL, "expert choice"))
def test_each_router_split(name):
    check_splits(
        observed(moe(ROUTERS[name], group_size=8)), INPUTS, ("batch:4,model:2", DEFAULT_LAYOUT)
    )


@pytest.mark.slow
@pytest.mark.parametrize("capacity_factor", [0.75, None], ids=["capacity", "dropless"])
@pytest.mark.parametrize("name", [name for name in ROUTERS if name not in ONE_LEVEL])
def test_two_levels_split(name, capacity_factor):
    layer = moe(ROUTERS[name], experts=NOISY, group_size=8, capacity_factor=capacity_factor)
    check_splits(observed(layer), INPUTS, TWO_LEVELS)


@pytest.mark.parametrize(
    ("name", "capacity_factor"),
    [("top-2 all", 0.75), slow("noisy top-k", None), slow("two-level", 1.0)],
)
def test_the_gradient_is_the_slope(name, capacity_factor):
    layer = moe(
        ROUTERS[name], experts=Experts(6, activation="swish"), capacity_factor=capacity_factor
    )
    inputs = INPUTS | {"x": ("batch length d_model", normal(*X.shape, seed=3))}

    def fn(x, nudge, **rows):
        def total(x):
            return mtf.reduce_sum(mtf.sin(observed(layer)(x, **rows)["y"]))

        (slope,) = mtf.gradients([total(x)], [x])
        return {
            "slope": mtf.reduce_sum(slope * nudge),
            "rise": (total(x + nudge) - total(x - nudge)) / 2,
        }

    found = compute(fn, inputs | {"nudge": (inputs["x"][0], 1e-3 * normal(*X.shape, seed=4))})
    np.testing.assert_allclose(found["slope"], found["rise"], rtol=0.02, atol=1e-5)
