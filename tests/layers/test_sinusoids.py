import numpy as np
import pytest

from mtf_lib import UserError
from mtf_lib.compat.tensorflow import mtf
from mtf_lib.layers.sinusoids import Sinusoids
from tests.meshes import POSITION, compute


def interleaved(size, max_timescale):
    angle = POSITION[..., None] / max_timescale ** (np.arange(0, size, 2) / size)
    pairs = np.stack([np.sin(angle), np.cos(angle)], -1)
    return pairs.reshape(*POSITION.shape, -1)[..., :size]


def concatenated(size, max_timescale):
    angle = POSITION[..., None] / np.geomspace(1, max_timescale, size // 2)
    return np.concatenate([np.sin(angle), np.cos(angle), np.zeros((*POSITION.shape, size % 2))], -1)


def test_both_arrangements_follow_their_formulas_when_split():
    cases = {
        f"{formula.__name__} {dim.size}": (formula, dim)
        for formula in (interleaved, concatenated)
        for dim in map(mtf.Dimension, ["d_model", "odd", "least"], [12, 7, 2])
    }

    def fn(position):
        return {
            name: Sinusoids(max_timescale=50, arrangement=formula.__name__)(position, dim)
            for name, (formula, dim) in cases.items()
        }

    inputs = {"position": ("batch length", POSITION)}
    found = compute(fn, inputs, "batch:2,width:4", "batch:batch,d_model:width")
    for name, (formula, dim) in cases.items():
        assert found[name].dtype == np.float32
        np.testing.assert_allclose(found[name], formula(dim.size, 50), atol=2e-6, err_msg=name)


@pytest.mark.parametrize(("setting", "value"), [("arrangement", "halves"), ("max_timescale", 0)])
def test_a_bad_setting_is_named(setting, value):
    with pytest.raises(UserError, match=f"Sinusoids.{setting} must be"):
        Sinusoids(**{setting: value})
