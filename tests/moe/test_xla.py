import json
import re
from functools import partial

import jax
import numpy as np
import pytest

from mtf_lib.compat.tensorflow import tf
from mtf_lib.core import grouped
from mtf_lib.core.layout import DEFAULT_LAYOUT, Placement
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.runners.xla import grouped_kernels as kernels
from mtf_lib.runners.xla.lowering import lower
from tests.meshes import build, normal, on_rows
from tests.moe.layers import INPUTS, moe
from tests.moe.test_routers import ROUTERS
from tests.moe.test_splits import TWO_LEVELS


def exchanges(layer, mesh, layout):
    """The axes of each all-to-all in the layer's forward pass."""
    program = lower(build(on_rows(layer), INPUTS, Placement.parse(mesh, layout)))
    attributes = map(json.loads, re.findall(rb'\{"axes[^}]*\}', program.hlo))
    return [x["axes"] for x in attributes if "split" in x and "join" in x]


def test_there_is_one_all_to_all_each_way_and_each_crosses_one_axis():
    assert (
        exchanges(moe(TopK(), group_size=8), "batch:4,model:2", DEFAULT_LAYOUT) == [["batch"]] * 2
    )
    found = exchanges(moe(ROUTERS["two-level"], group_size=8), *TWO_LEVELS)
    assert sorted(found) == [["x"], ["x"], ["y"], ["y"]]


@pytest.mark.parametrize("capacity_factor", [1.25, None])
def test_no_tensor_grows_faster_than_the_tokens(capacity_factor):
    def largest(length):
        rows = {
            name: ("batch length", np.ones((1, length), int)) for name in ("segment", "position")
        }
        inputs = rows | {"x": ("batch length d_model", np.ones((1, length, 8)))}
        layer = moe(TopK(), group_size=length, capacity_factor=capacity_factor)
        graph = build(on_rows(layer), inputs, Placement(), gradients=True).graph
        return max(x.shape.size for op in graph.operations for x in op.outputs)

    assert largest(10_240) == 10 * largest(1024)


@pytest.mark.parametrize("sizes", [[0, 0, 0, 0], [0, 200, 0, 0], [1, 0, 130, 9], [64, 8, 64, 64]])
def test_each_form_of_the_grouped_products_agrees_with_a_loop(sizes):
    x, y, matrices, sizes = normal(200, 70), normal(200, 5), normal(4, 70, 5), np.int32(sizes)
    runs = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
    product = np.zeros((200, 5))
    for run, matrix in zip(runs, matrices, strict=True):
        product[run] = x[run] @ matrix
    forms = [
        (tf.constant, grouped.grouped_product, grouped.grouped_outer_product),
        (jax.numpy.array, kernels.tiled_product, kernels.tiled_outer_product),
        (jax.numpy.array, kernels.ragged_product, kernels.ragged_outer_product),
    ]
    if gpu := kernels.gpu_kernels():
        interpreted = (partial(f, interpret=True) for f in (gpu.product, gpu.outer_product))
        forms.append((jax.numpy.array, *interpreted))
    for array, multiply, outer in forms:
        for transposed, stack in (False, matrices), (True, matrices.transpose(0, 2, 1)):
            found = multiply(array(x), array(stack), array(sizes), transposed)
            np.testing.assert_allclose(found, product, atol=1e-4)
        expected = [x[run].T @ y[run] for run in runs]
        np.testing.assert_allclose(outer(array(x), array(y), array(sizes)), expected, atol=1e-4)
