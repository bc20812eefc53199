"""Comparing two sets of results, each tensor by its own size."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# Changes each float of an array by about as much as rounding does.
Nudge = Callable[[np.ndarray], np.ndarray]
# Computes the expected results again, from nudged inputs and weights.
Rerun = Callable[[Nudge], Mapping[str, Any]]

_RERUNS = 3
# A difference may be this many times what nudging has caused.
_MARGIN = 4
# A nudge is this share of the tolerance, and at least a few units in the last place of a float32.
_NUDGE_SHARE = 0.005
_LEAST_NUDGE = 2.0**-22


def _largest(x: np.ndarray) -> float:
    """The largest finite magnitude in an array."""
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _rounding_noise(
    expected: Mapping[str, np.ndarray], rerun: Rerun, tolerance: float
) -> dict[str, float]:
    """How far each result moves when the inputs and weights move in their last digits.

    `rerun(nudge)` computes the `expected` results again, with `nudge` applied to each input and
    weight. The size of that perturbation is a small share of `tolerance`.
    """
    draws = np.random.default_rng(0)
    size = max(tolerance * _NUDGE_SHARE, _LEAST_NUDGE)

    def nudge(x: np.ndarray) -> np.ndarray:
        """Changes each float by a random share of at most `size`. Integers stay as they are."""
        if x.dtype.kind in "iub":
            return x
        return np.asarray(x * (1 + size * draws.uniform(-1, 1, x.shape)), x.dtype)

    noise = dict.fromkeys(expected, 0.0)
    for _ in range(_RERUNS):
        for name, value in rerun(nudge).items():
            if name in noise:
                with np.errstate(invalid="ignore"):
                    moved = np.asarray(value, np.float64) - expected[name]
                noise[name] = max(noise[name], _largest(moved))
    return noise


def assert_same(
    actual: Mapping[str, Any],
    expected: Mapping[str, Any],
    tolerance: float,
    note: str = "",
    rerun: Rerun | None = None,
) -> None:
    """Asserts that arrays agree, within `tolerance` of each one's own largest entry.

    An array that is 0 in theory, such as the gradient of a key's bias, holds only rounding errors.
    So with `rerun`, which computes `expected` again from slightly perturbed inputs, an array may
    also differ by a few times what that changes. `note` is added to a failure's message.
    """
    if actual.keys() != expected.keys():
        raise AssertionError(f"{sorted(actual.keys() ^ expected.keys())} exist only once{note}.")
    expected = {name: np.asarray(x, np.float64) for name, x in expected.items()}
    noise = None
    for name, expected_value in expected.items():
        actual_value = np.asarray(actual[name], np.float64)
        limit = tolerance * _largest(expected_value)
        has_same_shape = actual_value.shape == expected_value.shape
        if rerun and has_same_shape and not np.allclose(actual_value, expected_value, 0, limit):
            noise = noise or _rounding_noise(expected, rerun, tolerance)
            limit += _MARGIN * noise[name]
        np.testing.assert_allclose(
            actual_value, expected_value, 0, limit, False, f"'{name}' differs{note}"
        )
