"""Gradients from a NumPy formula, by finite differences in float64."""

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf


def with_slopes(results, **sources):
    """Adds "d/NAME" for each source and weight: the gradient of the sum of the results' sines."""
    graph = next(iter(results.values())).graph
    sources |= {weight.name: weight.value for weight in graph.trainable_variables}
    total = mtf.add_n([mtf.reduce_sum(mtf.sin(mtf.cast(y, tf.float32))) for y in results.values()])
    slopes = mtf.gradients([total], list(sources.values()))
    return results | {f"d/{name}": dx for name, dx in zip(sources, slopes, strict=True)}


def expected_with_slopes(formula, **arrays):
    """What `with_slopes` should give, if `formula(**arrays)` gives the results."""
    arrays = {name: np.array(x, np.float64) for name, x in arrays.items()}

    def total():
        return sum(np.sin(y).sum() for y in formula(**arrays).values())

    expected = {name: np.array(y) for name, y in formula(**arrays).items()}
    for name, x in arrays.items():
        slope = expected[f"d/{name}"] = np.zeros_like(x)
        for index in np.ndindex(x.shape):
            value = x[index]
            x[index] = value + 1e-6
            above = total()
            x[index] = value - 1e-6
            slope[index] = (above - total()) / 2e-6
            x[index] = value
    return expected


def assert_close(actual, expected, tolerance=1e-4):
    for name, x in expected.items():
        assert actual[name].shape == x.shape, name
        np.testing.assert_allclose(actual[name], x, tolerance, tolerance, err_msg=name)
