"""`mtf_lib.convolution`, against NumPy from the formula and against PyTorch."""

import math
import re

import numpy as np
import pytest

from mtf_lib import UserError, convolution
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import Placement
from mtf_lib.core.work import work_of
from tests.gradients import assert_close, expected_with_slopes, with_slopes
from tests.meshes import build, compute, normal

SPATIAL = ["time", "rows", "columns"]


def each(value, count):
    return list(value) if isinstance(value, list | tuple) else [value] * count


def geometry(size, window, stride, dilation, padding, transposed):
    """The output's size, and how far the first window overhangs, as the manual gives them."""
    span = (window - 1) * dilation + 1
    if transposed:
        new_size = (size - 1) * stride + span if padding == "valid" else size * stride
        return new_size, max(span - stride, 0) // 2 if padding == "same" else 0
    if padding == "valid":
        return (size - span) // stride + 1, 0
    new_size = math.ceil(size / stride)
    zeros = max((new_size - 1) * stride + span - size, 0)
    return new_size, zeros // 2 if padding == "same" else span - 1


def geometries(sizes, window, stride=1, dilation=1, padding="same", transposed=False, **_):
    settings = [each(x, len(sizes)) for x in (window, stride, dilation, padding)]
    pairs = [geometry(*x, transposed) for x in zip(sizes, *settings, strict=True)]
    return [size for size, _ in pairs], [overhang for _, overhang in pairs]


def formula(x, kernel, kernel_bias=0, *, groups=1, **options):
    sizes, window = x.shape[1:-1], kernel.shape[:-2]
    new_sizes, overhang = geometries(sizes, window, **options)
    transposed = options.get("transposed")
    dense = np.zeros((*window, x.shape[-1], kernel.shape[-1]))
    inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
    for group in range(groups):
        columns = slice(group * outputs, (group + 1) * outputs)
        dense[..., group * inputs : (group + 1) * inputs, columns] = kernel[..., columns]
    y = np.zeros((len(x), *new_sizes, kernel.shape[-1]))
    windows = np.array(list(np.ndindex(*(sizes if transposed else new_sizes))))
    for tap in np.ndindex(window):
        reached = windows * options.get("stride", 1) - overhang
        reached += np.array(tap) * options.get("dilation", 1)
        inside = ((reached >= 0) & (reached < (new_sizes if transposed else sizes))).all(1)
        source, target = (windows, reached) if transposed else (reached, windows)
        y[(slice(None), *target[inside].T)] += x[(slice(None), *source[inside].T)] @ dense[tap]
    return y + kernel_bias


def convolved(x, outputs, window, mesh, layout, **options):
    names = SPATIAL[: x.ndim - 2]

    def fn(x):
        y = convolution(x, "kernel", names, mtf.Dimension(*outputs), window, **options)
        return with_slopes({"y": y}, x=x)

    return compute(fn, {"x": (["batch", *names, "channels"], x)}, mesh, layout)


SAME_NAME, OTHER_NAME = ("channels", 4), ("features", 2)
CASES = {
    "causal, with a halo from two devices": (
        (2, 8, 2),
        SAME_NAME,
        3,
        {"dilation": 2, "padding": "causal", "use_bias": True},
        "a:4,b:2",
        "time:a,channels:b",
    ),
    "strided, from split channels": (
        (1, 4, 6, 2),
        OTHER_NAME,
        (3, 4),
        {"stride": (2, 1)},
        "a:2,b:2,c:2",
        "time:a,rows:b,channels:c",
    ),
    "valid and grouped, in 3-D": (
        (2, 6, 2, 3, 4),
        ("features", 4),
        (3, 1, 2),
        {"groups": 2, "padding": "valid", "dilation": (1, 1, 2)},
        "a:2,b:2,c:2",
        "batch:a,time:b,features:c",
    ),
    "depthwise": ((1, 6, 3, 4), SAME_NAME, 2, {"groups": 4, "stride": 2}, "a:2", "channels:a"),
    "groups that the layout cuts": ((1, 3, 2), ("out", 4), 2, {"groups": 2}, "a:4", "out:a"),
    "transposed, by halos and by gathering": (
        (1, 4, 2, 2),
        OTHER_NAME,
        (5, 4),
        {"transposed": True, "stride": 2, "padding": ("same", "valid")},
        "a:2,b:2,c:2",
        "time:a,rows:b,features:c",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_follow_the_formula(case):
    shape, outputs, window, options, mesh, layout = CASES[case]
    x = normal(*shape)
    found = convolved(x, outputs, window, mesh, layout, **options)
    weights = {name: found[name] for name in found if name.startswith("kernel")}
    expected = expected_with_slopes(lambda **k: {"y": formula(**k, **options)}, x=x, **weights)
    assert_close(found, expected)


def test_other_dimensions_stay_in_place_and_a_gradient_has_a_gradient():
    """As a gradient penalty needs."""

    def fn(x):
        y = convolution(x, "kernel", x.shape[0], mtf.Dimension("out", 2), 3, stride=2)
        assert y.shape.dimension_names == ["time", "batch", "out"]
        (slope,) = mtf.gradients([mtf.reduce_sum(y * y)], [x])
        return with_slopes({"slope": slope}, x=x)

    def slope(x, kernel):
        y = formula(x.swapaxes(0, 1), kernel, stride=2)
        dx = formula(2 * y, kernel.swapaxes(1, 2), stride=2, transposed=True)
        return {"slope": dx.swapaxes(0, 1)}

    x = normal(4, 2, 3)
    found = compute(fn, {"x": ("time batch channels", x)}, "a:2", "time:a")
    assert_close(found, expected_with_slopes(slope, x=x, kernel=found["kernel"]))


def built(layout="", **changes):
    def fn(x):
        usual = {"name": "k", "spatial_dims": "time", "channels": mtf.Dimension("out", 6)}
        return convolution(**usual | {"x": x, "window": 3} | changes)

    inputs = {"x": ("batch time channels", normal(2, 8, 4))}
    return build(fn, inputs, Placement.parse("a:2", layout))


@pytest.mark.parametrize(
    ("options", "windows", "collectives"),
    [
        ({"stride": 2}, 4, {"permute"}),
        ({"groups": 2, "padding": "valid"}, 6, {"permute"}),
        ({"dilation": 4}, 16, {"all_gather"}),
        ({"transposed": True, "padding": "valid"}, 16, {"all_gather"}),
    ],
)
def test_the_planner_sees_the_products_and_the_halos(options, windows, collectives):
    """A gathered dimension is computed whole on both devices."""
    tasks = work_of(built("time:a", **options)).instructions
    one_window = 2 * 3 * 4 * 6 // options.get("groups", 1)
    assert 2 * sum(x.flops for x in tasks) == 2 * windows * one_window
    product = next(place for place, x in enumerate(tasks) if x.flops)
    assert {x.kind for x in tasks[:product] if x.axes} == collectives


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.zeros(3)}, "must be an mtf tensor of floats"),
        ({"name": ["time"]}, "its kernel's name"),
        ({"spatial_dims": []}, "1 to 3 dimensions"),
        ({"spatial_dims": ["rows"]}, "has no dimension 'rows'"),
        ({"spatial_dims": ["time", "time"]}, "name a dimension twice"),
        ({"spatial_dims": "channels"}, "cannot be spatial"),
        ({"channels": 6}, "must be such as mtf.Dimension"),
        ({"channels": mtf.Dimension("time", 6)}, "cannot be named 'time'"),
        ({"window": (3, 3)}, "one for each spatial dimension"),
        ({"stride": 0}, "The stride of convolution 'k' must be a whole number"),
        ({"padding": "SAME"}, "must be one of 'same', 'valid', 'causal'"),
        ({"groups": 4}, "must divide both its 4 input channels and its 6 output"),
        ({"window": 9, "padding": "valid"}, "leaves no result"),
        ({"layout": "time:a", "window": 2, "padding": "valid"}, "takes its size from 8 to 7"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        built(**changes)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"groups": 4}, {"transposed": True, "stride": 2}])
def test_bfloat16(options):
    def fn(x):
        y = convolution(mtf.cast(x, tf.bfloat16), "kernel", "time", x.shape[-1], 3, **options)
        assert y.dtype == tf.bfloat16
        return with_slopes({"y": mtf.to_float(y)}, x=x)

    x = normal(2, 4, 4)
    found = compute(fn, {"x": ("batch time channels", x)}, "a:2", "time:a")
    expected = expected_with_slopes(
        lambda **k: {"y": formula(**k, **options)}, x=x, kernel=found["kernel"]
    )
    assert_close(found, expected, tolerance=0.1)


def random_case(seed):
    """An input, the output channels, the options, and a layout that fits them."""
    random = np.random.default_rng(seed)
    count = seed % 3 + 1

    def drawn(*choices):
        return [choices[n] for n in random.integers(len(choices), size=count)]

    while True:
        sizes = drawn(*[(4, 5, 8, 12, 16), (3, 4, 6, 8), (2, 4, 6)][count - 1])
        options = {
            "window": drawn(*[(1, 2, 3, 4, 5, 7), (1, 2, 3, 4), (1, 2, 3)][count - 1]),
            "stride": drawn(1, 1, 2, 3),
            "dilation": drawn(1, 1, 2, 3),
            "padding": drawn("same", "valid", "causal"),
            "groups": int(random.choice([1, 1, 2, 4])),
            "transposed": seed % 2 == 1,
        }
        new_sizes, _ = geometries(sizes, **options)
        if min(new_sizes) > 0:
            break
    outputs = str(random.choice(["channels", "features"])), int(random.choice([4, 8]))
    room = dict(zip(SPATIAL, map(math.gcd, sizes, new_sizes), strict=False))
    room |= {"batch": 2, "channels": 4, "features": 4, "in_channels": 4}
    rules = {}
    for axis in "abc":
        names = [name for name, size in room.items() if size % 2 == 0]
        odds = np.array([4 if name in SPATIAL else 1 for name in names])
        name = str(random.choice(names, p=odds / odds.sum()))
        room[name] //= 2
        rules.setdefault(name, []).append(axis)
    layout = ",".join(f"{name}:{'+'.join(axes)}" for name, axes in rules.items())
    return normal(2, *sizes, 4, seed=seed), outputs, options, layout


def by_pytorch(torch, x, kernel, options):
    """PyTorch convolves without padding. The padding is added before, or cut off after."""
    functional, count, groups = torch.nn.functional, x.ndim - 2, options["groups"]
    new_sizes, overhangs = geometries(x.shape[1:-1], **options)
    settings = {name: options[name] for name in ("stride", "dilation", "groups")}
    x, kernel = x.movedim(-1, 1), kernel.movedim((-1, -2), (0, 1))
    if options["transposed"]:
        kernel = kernel.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        y = getattr(functional, f"conv_transpose{count}d")(x, kernel, **settings)
        y = functional.pad(y, [n for overhang in overhangs[::-1] for n in (-overhang, 3)])
    else:
        x = functional.pad(x, [n for overhang in overhangs[::-1] for n in (overhang, 20)])
        y = getattr(functional, f"conv{count}d")(x, kernel, **settings)
    return y[(..., *map(slice, new_sizes))].movedim(1, -1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(120))
def test_against_pytorch(seed):
    torch = pytest.importorskip("torch")
    x, outputs, options, layout = random_case(seed)
    found = convolved(x, outputs, mesh="a:2,b:2,c:2", layout=layout, **options)
    with torch.enable_grad():
        given = [torch.tensor(array, requires_grad=True) for array in (x, found["kernel"])]
        y = by_pytorch(torch, *given, options)
        dx, d_kernel = torch.autograd.grad(y.sin().sum(), given)
    expected = {"y": y, "d/x": dx, "d/kernel": d_kernel}
    assert_close(found, {name: x.detach().numpy() for name, x in expected.items()}, 1e-3)
