import pytest

from mtf_lib.core.variables import Constant, Normal
from mtf_lib.layers.linear import linear
from mtf_lib.moe.routers import noisy_top_k, vq


@pytest.fixture(autouse=True)
def no_weights_of_zero(monkeypatch):
    """These routers start at zero, which would hide a mistake in how the weights are used."""
    monkeypatch.setattr(noisy_top_k, "linear", lambda *arguments, gain: linear(*arguments))
    monkeypatch.setattr(vq, "Constant", lambda value: Constant(value) if value else Normal(0.05))
