import numpy as np
import pytest

from mtf_lib.compat.tensorflow import tf
from mtf_lib.optim.schedules import Schedule
from mtf_lib.system.errors import UserError

W = 10
D = 20
T = 100
t = np.array([0, 5, 10, 11, 35, 90, 100], np.float32)
late = np.maximum(0, t - W)
FORMULAS = {
    "constant": t * 0 + 1,
    "linear_warmup": np.minimum(1, t / W),
    "rsqrt_decay": np.maximum(t, W) ** -0.5,
    "rsqrt_normalized_decay": np.sqrt(W / np.maximum(t, W)),
    "linear_decay": np.clip((T - t) / D, 0, 1),
    "exp_decay": 0.5 ** (late / D),
    "cosdecay": (1 + np.cos(np.pi * late / D)) / 2,
    "single_cycle_cos_decay": (1 + np.cos(np.pi * late / (T - W))) / 2,
    "multi_cycle_cos_decay": (1 + np.cos(np.pi * late / D)) / 2,
    "rsqrt_hidden_size": t * 0 + 0.25,
}


def rates(factors, steps=t, **settings):
    """A schedule's learning rate at each of `steps`, in a run of T steps."""
    schedule = Schedule(factors, warmup_steps=W, decay_steps=D, d_model=16, **settings)
    return [float(schedule(tf.constant(step, tf.float32), tf.constant(float(T)))) for step in steps]


@pytest.mark.parametrize("name", FORMULAS)
def test_a_factor_follows_its_formula(name):
    expected = 3 * FORMULAS[name] * FORMULAS["linear_warmup"]
    np.testing.assert_allclose(rates(f"{name} * linear_warmup", scale=3), expected, atol=1e-5)


def test_a_fall_stops_at_its_floor():
    for name in "linear_decay", "single_cycle_cos_decay":
        assert rates(name, [T, 2 * T], final_fraction=0.1) == pytest.approx([0.1, 0.1])
    assert rates("linear_decay", [82, 91], decay_fraction=0.2) == pytest.approx([1, 0.5])
    assert rates("exp_decay", [29, 30], staircase=True) == [1, 0.5]


def test_a_misspelt_factor_is_named():
    with pytest.raises(UserError, match="Did you mean 'rsqrt_decay'"):
        Schedule("rsqrt_decy")


def test_decay_fraction_counts_only_where_a_factor_has_decay_steps():
    assert Schedule("single_cycle_cos_decay", decay_fraction=0.5).ignores_decay_fraction
    assert Schedule("exp_decay", decay_fraction=0.5).depends_on_total
    assert not Schedule("constant", decay_fraction=0.5).depends_on_total
