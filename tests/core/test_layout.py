import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_lib.core.layout import DeviceMesh, Layout, Placement
from mtf_lib.system.errors import UserError


def test_separators_and_spaces_do_not_matter():
    assert DeviceMesh.parse(" batch : 2; model:4,") == DeviceMesh((("batch", 2), ("model", 4)))
    assert str(Layout.parse("batch: x + y; heads:z")) == "batch:x+y,heads:z"


def test_a_dimension_may_span_axes():
    placement = Placement.parse("x:2,y:3,z:1", "batch:y+x+z")
    assert placement.axes("batch") == ("y", "x")
    assert [placement.mesh.coordinate(n, ("y", "x")) for n in range(6)] == [0, 2, 4, 1, 3, 5]
    assert placement.round_up("batch", 7) == 12


@pytest.mark.parametrize(
    ("mesh", "layout", "message"),
    [
        ("batch=2", "", "Cannot read 'batch=2'"),
        ("batch:0", "", "size of 1 or more"),
        ("x:2,x:2", "", "two axes named 'x'"),
        ("x:1000,y:1000", "", "limit is 65536"),
        ("rows:2", "batch:row", "Did you mean 'rows'"),
        ("x:2,y:2", "batch:x,batch:y", r"write 'batch:x\+y'"),
        ("x:2", "batch:x+x", "names an axis twice"),
    ],
)
def test_bad_text_is_named(mesh, layout, message):
    with pytest.raises(UserError, match=message):
        Placement.parse(mesh, layout)


def test_every_misfit_is_listed_at_once():
    placement = Placement.parse("x:4", "heads:x,d_ff:x")
    with pytest.raises(UserError, match=r"'heads' has size 6.*size 4.*'heads' and 'd_ff' are both"):
        placement.check_shapes([[("heads", 6)], [("heads", 8), ("d_ff", 8)]])


@given(st.text("ab:,;+ 0123.-\n", max_size=20), st.text("ab:,;+ 0.", max_size=20))
def test_any_text_round_trips_or_is_refused(mesh, layout):
    try:
        placement = Placement.parse(mesh, layout)
    except UserError as error:
        assert str(error)
    else:
        assert Placement.parse(str(placement.mesh), str(placement.layout)) == placement
