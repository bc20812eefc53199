import pytest

from mtf_lib.runners.xla.hlo_traffic import traffic_in


@pytest.mark.parametrize(
    "groups",
    [
        "{{0,1,2,3},{4,5,6,7}}",
        "[2,4]<=[8]",
        "mesh['a'=2,'b'=4] {'b'}",
        "mesh['a'=2,'b'=4] {'a','b':(1)2}",
    ],
)
def test_a_scatter_counts_all_its_groups_bytes_however_they_are_written(groups):
    line = f"  ROOT %y = f32[16]{{0}} reduce-scatter(%x), replica_groups={groups}, dimensions={{0}}"
    hlo = f"ENTRY %main (x: f32[64]) -> f32[16] {{\n{line}\n}}"
    assert traffic_in(hlo) == {"reduce_scatter": 64 * 4}


@pytest.mark.parametrize(("dtype", "size"), {"pred": 6, "s4": 3, "f8e4m3fn": 6, "bf16": 12}.items())
def test_a_type_counts_its_own_bits(dtype, size):
    hlo = f"ENTRY %main (x: f32[]) -> f32[] {{\n  %y = {dtype}[2,3]{{1,0}} all-reduce(%x)\n}}"
    assert traffic_in(hlo) == {"all_reduce": size}
