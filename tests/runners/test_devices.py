"""How a mesh is laid over devices. The TPUs here are only descriptions."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest

from mtf_lib.core.layout import Placement
from mtf_lib.runners.xla import devices
from mtf_lib.system.errors import UserError
from tests.commands import mtf, train_arguments


@dataclass(frozen=True)
class Chip:
    """What JAX reads of a TPU device to arrange a mesh."""

    id: int
    coords: tuple
    slice_index: int
    process_index: int
    core_on_chip = 0
    platform = "tpu"
    device_kind = "TPU v4"


def grid_of(mesh, slices, monkeypatch):
    """Arranges a mesh over that many slices of 16 chips, as an array of [batch, model]."""
    places = itertools.product(range(slices), itertools.product(range(2), range(2), range(4)))
    chips = [Chip(n, coords, part, n // 4) for n, (part, coords) in enumerate(places)]
    placement = Placement.parse(mesh)
    monkeypatch.setattr(
        devices, "Mesh", lambda grid, names: np.moveaxis(grid, names.index("model"), 1)
    )
    return devices.arrange(placement.mesh, placement.axes_by_traffic, chips)


def test_axes_are_ranked_by_what_they_split():
    placement = Placement.parse("m:2,b:2,e:2", "batch:b+e,experts:e,heads:m")
    assert placement.axes_by_traffic == ("b", "e", "m")


@pytest.mark.parametrize("mesh", ["batch:8,model:4", "model:4,batch:8"])
def test_the_busiest_axis_stays_among_neighbours_and_the_other_spans_slices(mesh, monkeypatch):
    grid = grid_of(mesh, 2, monkeypatch)
    assert len(set(grid.flat)) == 32
    assert {chip.slice_index for chip in grid[:, 0]} == {0, 1}
    for group in grid:
        assert len({chip.slice_index for chip in group}) == 1
        assert np.prod(np.ptp([chip.coords for chip in group], axis=0) + 1) == 4


def test_a_mesh_that_is_not_the_pod_is_refused(monkeypatch):
    with pytest.raises(UserError, match=r"needs 8 devices, but this job has 16 \(TPU v4\)"):
        grid_of("batch:2,model:4", 1, monkeypatch)


def test_the_estimator_without_its_extra_prints_the_install_command(tmp_path, text_file):
    result = mtf(*train_arguments(tmp_path, text_file, "--runner=estimator"))
    assert result.status == 2
    assert "pip install '.[estimator]'" in result.err
