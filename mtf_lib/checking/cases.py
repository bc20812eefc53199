"""The pairs of programs that `mtf check` compares. Each draws its own inputs."""

import math
from collections.abc import Callable, Iterator

from mtf_lib.api.runtime import function_step
from mtf_lib.api.testing import with_gradients
from mtf_lib.checking.comparison import Comparison
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import eight_bit, narrow_ops, ops, products
from mtf_lib.core.fused_attention import AttentionRule, FusedAttention
from mtf_lib.core.grouped import product_by_runs
from mtf_lib.core.kernels import call_kernel
from mtf_lib.core.layout import DeviceMesh, Layout, Placement
from mtf_lib.core.variables import Constant, weight
from mtf_lib.layers.attention.full import SelfAttention
from mtf_lib.layers.context import Context, Sublayer
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.models.bases.cached_decoder import inherited
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.runners.xla.lowering import lower
from mtf_lib.runners.xla.program import Program

Outputs = dict[str, mtf.Tensor]
Function = Callable[[mtf.Mesh], Outputs]

_TOLERANCES = {tf.float32: 1e-4, tf.bfloat16: 3e-2}
# TF32 is off by 5e-4, and bfloat16 by 4e-3.
_FLOAT32_TOLERANCE = 1e-6
# Long enough for a GPU to take its kernel that holds no mask.
_LONG_ROW = 4224
# Every further stage adds a layer to compile.
_MOST_STAGES = 16


def _dims(**sizes: int) -> list[mtf.Dimension]:
    return [mtf.Dimension(*dim) for dim in sizes.items()]


def _values(mesh: mtf.Mesh, name: str, dtype: tf.DType = tf.float32, **sizes: int) -> mtf.Tensor:
    """A weight of these sizes, which is given seeded values when the program runs."""
    return weight(mesh, name, _dims(**sizes), Constant(0), dtype)


def _program(fn: Function, mesh: DeviceMesh, layout: str = "", kernels: bool = True) -> Program:
    """The program of `fn`'s outputs and of their gradients."""
    step, _ = function_step(with_gradients(fn), {}, Placement(mesh, Layout.parse(layout)))
    return lower(step, kernels)


def _attention(dtype: tf.DType, longest: int) -> Function:
    """Packed rows with shared keys: causal, in a window, and with the length `longest`."""

    def attended(mesh: mtf.Mesh, name: str, length: int, rule: AttentionRule) -> mtf.Tensor:
        rows = {"batch": 1, "length": length}
        query = _values(mesh, f"{name}_query", dtype, **rows, heads=2, d_kv=64)
        key, value = (_values(mesh, f"{name}_{x}", dtype, **rows, _key=1, d_kv=64) for x in "kv")
        place = mtf.broadcast(ops.indices(mesh, query.shape[1]), query.shape.dims[:2])
        segment = ops.elementwise(lambda n: n // 200 + 1, place)
        return FusedAttention(query * 8, key, value, segment, rule=rule).outputs[0]

    return lambda mesh: {
        "causal": attended(mesh, "causal", 256, AttentionRule(causal=True)),
        "window": attended(mesh, "window", 256, AttentionRule(causal=True, window=50)),
        "long": attended(mesh, "long", longest, AttentionRule(causal=True)),
    }


def _grouped_products(dtype: tf.DType) -> Function:
    def outputs(mesh: mtf.Mesh) -> Outputs:
        x = _values(mesh, "rows", dtype, _rows=256, d_model=128)
        matrices = _values(mesh, "matrices", dtype, _runs=4, d_model=128, d_ff=256)
        sizes = mtf.import_tf_tensor(mesh, tf.constant([70, 0, 129, 31]), [matrices.shape[0]])
        return {"product": product_by_runs(x, matrices, sizes)}

    return outputs


def _narrow_products(mesh: mtf.Mesh) -> Outputs:
    x = _values(mesh, "x", _rows=32, d_model=128)
    weights = _values(mesh, "weights", d_model=128, d_ff=64)
    shape = mtf.Shape([x.shape[0], weights.shape[1]])
    outputs = {name: eight_bit.product(x, weights, shape, name) for name in eight_bit.FORMATS}
    values = ops.elementwise(lambda w: tf.cast(w * 100, tf.int8), weights, dtype=tf.int8)
    scales = _values(mesh, "scales", _all=1, d_ff=64)
    of_stored = narrow_ops.multiply_by_int8(x, [values, scales], [x.shape[1]], lambda _: [None] * 3)
    return outputs | {"int8 weights": of_stored}


def _indexing(mesh: mtf.Mesh) -> Outputs:
    """The gradient of an embedding, and the two ways in which decoding changes its cache."""
    table = _values(mesh, "table", vocab=16, d_model=128)
    ids = mtf.random_uniform(mesh, _dims(_tokens=1024), maxval=16, dtype=tf.int32)
    cache = mtf.stop_gradient(_values(mesh, "cache", batch=2, _beams=3, _slots=8, d_kv=128))
    new = mtf.stop_gradient(_values(mesh, "new", batch=2, _beams=3, d_kv=128))
    parent = mtf.random_uniform(mesh, cache.shape.dims[:2], maxval=3, dtype=tf.int32)

    def reordered(part: tf.Tensor, parents: tf.Tensor) -> tf.Tensor:
        spec = tf.TensorSpec.from_tensor(part)
        return call_kernel(inherited, [part, parents, tf.constant(7)], spec, first=0)

    return {
        "looked up": ops.take(table, ids),
        "written": ops.write(cache, new, mtf.constant(mesh, 5, dtype=tf.int32)),
        "inherited": ops.on_slices(
            reordered, [cache, parent], cache.shape, tf.float32, name="beams"
        ),
    }


def _kernel_comparisons(mesh: DeviceMesh, on_cpu: bool) -> Iterator[Comparison]:
    """Each fast kernel, against its plain form on the same devices."""
    cases: dict[str, tuple[Function, float]] = {
        "8-bit products": (_narrow_products, 1e-4),
        "indexing": (_indexing, 1e-4),
    }
    for dtype, tolerance in _TOLERANCES.items():
        cases[f"attention in {dtype.name}"] = (
            _attention(dtype, 512 if on_cpu else _LONG_ROW),
            tolerance,
        )
        cases[f"grouped products in {dtype.name}"] = _grouped_products(dtype), tolerance
    for name, (fn, tolerance) in cases.items():
        tested, reference = _program(fn, mesh), _program(fn, mesh, kernels=False)
        meaning = "A fast kernel disagrees with its plain form."
        yield Comparison(f"kernel for {name}", tested, reference, tolerance, meaning)


def _times_identity(multiplies: bool) -> Function:
    """Products with an identity matrix, or if not `multiplies` what they must give."""

    def outputs(mesh: mtf.Mesh) -> Outputs:
        x = mtf.stop_gradient(_values(mesh, "x", _rows=256, _inputs=256))
        rows, inputs = x.shape
        shape = mtf.Shape([rows, mtf.Dimension("_outputs", inputs.size)])
        if not multiplies:
            same = mtf.reshape(x, shape)
            return {"product": same, "convolution": same, "bfloat16 logits": same}
        identity = mtf.to_float(mtf.equal(ops.indices(mesh, inputs), ops.indices(mesh, shape[1])))

        def convolve(part: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
            window = tf.pad(kernel[None, None], [[1, 1], [1, 1], [0, 0], [0, 0]])
            images = tf.reshape(part, [1, 16, 16, -1])
            return tf.reshape(tf.nn.conv2d(images, window, 1, "SAME"), part.shape)

        # Three bfloat16 terms hold a float32, so their sum shows whether logits are rounded.
        terms = mtf.Dimension("_terms", 3)
        in_terms = ops.on_slices(
            lambda part: tf.cast(tf.stack(products.bfloat16_terms(part)), tf.bfloat16),
            [x],
            mtf.Shape([terms, rows, inputs]),
            tf.bfloat16,
            name="terms",
        )
        for_each_term = mtf.cast(mtf.broadcast(identity, [terms, *identity.shape]), tf.bfloat16)
        return {
            "product": mtf.einsum([x, identity], shape),
            "convolution": ops.on_slices(convolve, [x, identity], shape, tf.float32, name="window"),
            "bfloat16 logits": products.wide_product(in_terms, for_each_term, shape),
        }

    return outputs


def _small_model(ways: int) -> Function:
    """Attention, dense layers and dropless experts with dropout, which `ways` devices can split."""
    size = math.lcm(ways, 2)
    experts = MixtureOfExperts(size, Experts(8), capacity_factor=None, group_size=16)
    sublayers: list[tuple[str, Sublayer]] = [
        ("attention", SelfAttention(size, 4)),
        ("dense", FeedForward(size)),
        ("moe", experts),
    ]
    layers = ways if ways <= _MOST_STAGES else 1
    stack = Stack(Block(sublayers, dropout_rate=0.1), layers, loop=True)

    def outputs(mesh: mtf.Mesh) -> Outputs:
        x = _values(mesh, "x", batch=size, length=16, d_model=math.lcm(ways, 16))
        rows = x.shape.dims[:2]
        position = mtf.broadcast(ops.indices(mesh, rows[1]), rows)
        context = Context.of_rows(mtf.ones_like(position), position, mesh.graph.random)
        return {"output": stack(x, context).value}

    return outputs


def _layout_comparisons(mesh: DeviceMesh, axis: str) -> Iterator[Comparison]:
    """A small model that is split over one axis in each usual way, against the same unsplit."""
    ways = mesh.ways([axis])
    fn = _small_model(ways)
    whole = _program(fn, mesh)
    splits = [("batch", "experts", "stored.d_model"), ("heads", "d_ff")]
    for dimensions in [*splits, ("layers",)] if ways <= _MOST_STAGES else splits:
        layout = ",".join(f"{dimension}:{axis}" for dimension in dimensions)
        meaning = "This layout changes the results."
        yield Comparison(f"layout {layout}", _program(fn, mesh, layout), whole, 1e-4, meaning)


def comparisons(mesh: DeviceMesh, on_cpu: bool = False) -> Iterator[Comparison]:
    """All the comparisons for a mesh, each built when it is asked for. A CPU gets shorter rows."""
    programs = [_program(_times_identity(multiplies), mesh) for multiplies in (True, False)]
    meaning = "The devices round what should stay float32."
    yield Comparison("precision", programs[0], programs[1], _FLOAT32_TOLERANCE, meaning)
    yield from _kernel_comparisons(mesh, on_cpu)
    for axis, size in mesh.axes:
        if size > 1:
            yield from _layout_comparisons(mesh, axis)
