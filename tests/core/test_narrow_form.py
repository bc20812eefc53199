"""Rounding weights to narrow formats."""

import numpy as np
import pytest

from mtf_lib.core.narrow_form import SCALES, VALUES, NarrowForm
from tests.meshes import normal

DIMS = (("experts", 2), ("heads", 3), ("d_kv", 64), ("d_model", 5))
WEIGHT = normal(2, 3, 64, 5) * np.float32([1, 10, 0.1, 0, 1e-20])


def form_of(format):
    return NarrowForm.choose(format, DIMS, ("heads", "d_kv"), is_table=False)


def test_int8_rounds_each_output_to_127_steps():
    form = form_of("int8")
    step = np.abs(WEIGHT).max((1, 2), keepdims=True) / 127
    assert np.all(np.abs(form.decode(form.encode(WEIGHT)) - WEIGHT) <= step * 0.5001)


def test_int4_has_16_levels_in_a_tile_and_loses_less_than_plain_rounding():
    form = form_of("int4")
    tiles = WEIGHT.reshape(2, 3, 2, 32, 5)[..., :3]
    ours = form.decode(form.encode(WEIGHT)).reshape(2, 3, 2, 32, 5)[..., :3]
    step = np.abs(tiles).max(3, keepdims=True) / 7
    plain = np.rint(tiles / step) * step
    assert np.square(ours - tiles).sum() < 0.8 * np.square(plain - tiles).sum()
    assert max(len(set(tile)) for tile in np.moveaxis(ours, 3, -1).reshape(-1, 32)) <= 16
    assert sum(x.nbytes for x in form.encode(WEIGHT).values()) * 8 == 4.5 * WEIGHT.size


@pytest.mark.parametrize("format", ["bfloat16", "int8", "int4"])
def test_rounding_again_changes_nothing_and_a_part_needs_only_its_block(format):
    form = form_of(format)
    arrays = form.encode(WEIGHT[..., :4])
    once = form.decode(arrays)
    np.testing.assert_allclose(form.decode(form.encode(once)), once, rtol=2e-7)
    whole = form.encode(WEIGHT)
    for part, array in whole.items():
        assert (array.shape, array.dtype.name) == (form.array_shape(part), form.array_dtype(part))
        index = tuple(slice(size // 2, size) for size in array.shape)
        block, within = form.block_around_array(index)
        np.testing.assert_array_equal(form.encode(WEIGHT[block])[part][within], array[index])


def test_tables_and_odd_sizes_are_int8_under_int4():
    assert NarrowForm.choose("int4", DIMS, ("d_kv",), is_table=True).format == "int8"
    form = NarrowForm.choose("int4", (("a", 7), ("b", 64)), ("a",), is_table=False)
    assert form.array_names("w") == {VALUES: "w/int8", SCALES: "w/int8_scales"}
