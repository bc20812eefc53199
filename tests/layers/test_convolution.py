"""Split against unsplit, and unsplit against TensorFlow's own operations and their gradients."""

import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.layers.convolution import batch_norm, convolve, max_pool
from mtf_lib.layers.feature_maps import FeatureMap
from tests.commands import slow
from tests.meshes import assert_same, check_splits, compute, normal

IMAGES, TILES = "batch rows columns channels", "rows:rows,columns:columns"
SPLITS = [
    ("rows:2,columns:2,model:2", f"{TILES},channels:model"),
    ("batch:2,rows:4", "batch:batch,rows:rows"),
    ("columns:4,model:2", "columns:columns,in_channels:model"),
]


def real_part(found):
    """Gathered, so that its shape does not depend on the filler."""
    x = found.value
    for name, size in zip(("rows", "columns"), found.size, strict=True):
        x = mtf.slice(mtf.rename_dimension(x, name, f"_{name}"), 0, size, f"_{name}")
    return x


def check_against(theirs, ours, size, splits):
    """`theirs` takes the images and the weights."""
    x = normal(2, *size, 4)

    def fn(x):
        y = real_part(ours(FeatureMap.of(x)))
        weights = {"x": x} | {w.name: w.value for w in x.graph.trainable_variables}
        slopes = mtf.gradients([mtf.reduce_sum(mtf.sin(y))], list(weights.values()))
        return {"y": y} | {f"d/{name}": dx for name, dx in zip(weights, slopes, strict=True)}

    found = check_splits(fn, {"x": (IMAGES, x)}, *splits, gradients=False)
    given = {k[2:]: tf.constant((found | {"x": x})[k[2:]]) for k in found if k.startswith("d/")}
    with tf.GradientTape() as tape:
        tape.watch(given)
        y = theirs(**given)
        total = tf.reduce_sum(tf.sin(y))
    expected = {"y": y} | {f"d/{k}": dx for k, dx in tape.gradient(total, given).items()}
    assert_same({k: found[k] for k in expected}, expected)
    return x, found


def overhang(window):
    return [[0, 0], *[[(window - 1) // 2] * 2] * 2, [0, 0]]


def sweep(*quick):
    shapes = [(k, s) for k in (1, 2, 3, 7) for s in (1, 2, 3)]
    return [(*x, SPLITS[:1]) for x in quick] + [slow(*x, SPLITS) for x in shapes]


@pytest.mark.parametrize(("window", "stride", "splits"), sweep((3, 1), (7, 2)))
def test_convolution(window, stride, splits):
    check_against(
        lambda x, kernel: tf.nn.conv2d(x, kernel, stride, overhang(window)),
        lambda x: convolve(x, "kernel", 6, window, stride),
        (12, 4),
        splits,
    )


@pytest.mark.parametrize(("window", "stride", "splits"), sweep((3, 2)))
def test_pooling(window, stride, splits):
    def theirs(x):
        padded = tf.pad(x, overhang(window), constant_values=-np.inf)
        return tf.nn.max_pool2d(padded, window, stride, "VALID")

    check_against(theirs, lambda x: max_pool(x, window, stride), (12, 4), splits)


@pytest.mark.parametrize("splits", [SPLITS[:1], slow(SPLITS)])
def test_sizes_that_the_mesh_does_not_divide(splits):
    """Rows go from 20 to 10, 5 and 3, and columns from 12 to 6, 3 and 2."""

    def ours(x):
        x = convolve(max_pool(x, 3, 2), "first", 4, 3, 2)
        return convolve(batch_norm(x, training=True), "second", 2, 3, 2)

    def theirs(x, first, scale, bias, second):
        x = tf.nn.conv2d(tf.nn.max_pool2d(x, 3, 2, overhang(3)), first, 2, overhang(3))
        x = tf.nn.batch_normalization(x, *tf.nn.moments(x, [0, 1, 2]), bias, scale, 1e-5)
        return tf.nn.conv2d(x, second, 2, overhang(3))

    check_against(theirs, ours, (20, 12), splits)


def test_batch_norm_keeps_moving_statistics_of_the_whole_batch():
    x = normal(2, 4, 4, 4) * 3 + 1

    def normalized(training):
        return compute(
            lambda x: batch_norm(FeatureMap.of(x), training, momentum=0.75).value,
            {"x": (IMAGES, x)},
            "batch:2,rows:2,model:2",
            "batch:batch,rows:rows,channels:model",
        )

    found, flat = normalized(True), x.reshape(-1, 4)
    np.testing.assert_allclose(found["y"], (x - flat.mean(0)) / flat.std(0), atol=1e-4)
    np.testing.assert_allclose(found["moving_mean"], flat.mean(0) / 4, rtol=1e-5)
    np.testing.assert_allclose(found["moving_variance"], 0.75 + flat.var(0, ddof=1) / 4, rtol=1e-5)
    np.testing.assert_allclose(normalized(False)["y"], x, atol=1e-4)
