"""The linear map: the one place where a layer multiplies by a matrix of weights."""

import math
from collections.abc import Sequence

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import narrow_ops
from mtf_lib.core.lora import LoRA, down_name, up_name
from mtf_lib.core.narrow_form import NarrowForm
from mtf_lib.core.variable import Adapter, Use
from mtf_lib.core.variables import Constant, Normal, weight
from mtf_lib.layers.matrices import AdaptedMatrix, FloatMatrix, Matrix, NarrowMatrix
from mtf_lib.system.errors import UserError


def declare_matrix(
    mesh: mtf.Mesh,
    name: str,
    shape: mtf.Shape,
    inputs: Sequence[mtf.Dimension],
    initializer: Normal,
    dtype: tf.DType,
    use: Use,
    is_adapted: bool = False,
) -> Matrix:
    """Declares a matrix or a table, in float32 or in the narrow format that the run asks for.

    `inputs` are the dimensions that a product with it sums over, and `dtype` is that product's
    type. Under LoRA it gets no gradient if it `is_adapted`, nor else unless it is to be trained
    whole.
    """
    graph = mesh.graph
    settings = graph.weight_settings
    full_name = graph.name_in_model(name)
    is_head = graph.has_trait("is_head")
    is_tuned = bool(settings.lora) and not is_adapted and settings.trains_whole(full_name, is_head)
    stays_float = is_tuned or is_head or graph.has_trait("stays_precise") or use == "position_table"
    if settings.may_narrow(full_name) and not stays_float:
        dims = tuple((dim.name, dim.size) for dim in shape)
        input_names = tuple(dim.name for dim in inputs)
        form = NarrowForm.choose(settings.format, dims, input_names, is_table=use == "table")
        arrays = narrow_ops.declare_arrays(mesh, name, form, use)
        return NarrowMatrix(shape, inputs, form, arrays, dtype)
    value = weight(mesh, name, shape.dims, initializer, dtype, use=use)
    if settings.lora and not is_tuned:
        value = mtf.stop_gradient(value)
    is_special = any(map(graph.has_trait, ("is_head", "gives_logits", "stays_precise")))
    # A frozen model, such as a teacher, gives what it would by itself.
    is_rounded = use == "matrix" and not is_special and not graph.has_trait("frozen_model")
    return FloatMatrix(shape, inputs, value, graph.precision.products if is_rounded else None)


def _with_adapter(
    base: Matrix,
    mesh: mtf.Mesh,
    name: str,
    lora: LoRA,
    rank: mtf.Dimension,
    copies: Sequence[mtf.Dimension],
    dtype: tf.DType,
) -> AdaptedMatrix:
    """Declares LoRA's two matrices of that `rank` for `base`, the matrix `name`.

    The second starts at zero, so that at first nothing changes. `copies` are dimensions that count
    independent matrices, such as one for each expert.
    """

    def declare(
        name: str,
        inputs: Sequence[mtf.Dimension],
        outputs: Sequence[mtf.Dimension],
        initializer: Normal | Constant,
    ) -> FloatMatrix:
        """One of the two matrices, [*copies, *inputs, *outputs]. The second takes in the rank."""
        adapter = Adapter(is_up=rank in inputs, scale=lora.scale)
        input_names = tuple(dim.name for dim in inputs)
        with mesh.graph.declaring(adapter=adapter, inputs=input_names, prunable=False):
            value = weight(
                mesh, name, [*copies, *inputs, *outputs], initializer, dtype, use="matrix"
            )
        return FloatMatrix(value.shape, inputs, value)

    outputs = (base.shape - [*copies, *base.inputs]).dims
    # That is the deviation of PEFT's uniform values.
    stddev = (3 * mtf.Shape(base.inputs).size) ** -0.5
    down = declare(down_name(lora.owner_of_down(name)), base.inputs, [rank], Normal(stddev))
    if down.shape != mtf.Shape([*copies, *base.inputs, rank]):
        raise UserError(
            f"LoRA.shared_inputs joins '{name}' to '{lora.owner_of_down(name)}', which has other "
            "inputs or another rank."
        )
    up = declare(up_name(name), [rank], outputs, Constant(0))
    return AdaptedMatrix(base.shape, base.inputs, base, down, up, lora.scale)


def matrix(
    mesh: mtf.Mesh,
    name: str,
    inputs: Sequence[mtf.Dimension],
    outputs: Sequence[mtf.Dimension],
    dtype: tf.DType,
    gain: float = 1.0,
    copies: Sequence[mtf.Dimension] = (),
) -> Matrix:
    """Declares the weights of a linear map, a variable of [*copies, *inputs, *outputs].

    They start normal, with standard deviation `gain / sqrt(fan-in)`. `copies` are dimensions that
    count independent matrices, such as one for each expert. The run's settings may make it narrow,
    or give it an adapter.
    """
    stddev = gain / math.sqrt(math.prod(dim.size for dim in inputs))
    graph = mesh.graph
    lora = graph.weight_settings.lora
    is_usual = not (graph.has_trait("is_head") or graph.has_trait("stays_precise"))
    rank = lora.rank_for(graph.name_in_model(name), by_default=is_usual) if lora else 0
    shape = mtf.Shape([*copies, *inputs, *outputs])
    with graph.declaring(inputs=tuple(dim.name for dim in inputs)):
        base = declare_matrix(
            mesh, name, shape, inputs, Normal(stddev), dtype, "matrix", bool(rank)
        )
    if not (rank and graph.applies_adapters):
        return base
    return _with_adapter(base, mesh, name, lora, mtf.Dimension("_rank", rank), copies, dtype)


def linear(
    x: mtf.Tensor,
    name: str,
    inputs: Sequence[mtf.Dimension],
    outputs: Sequence[mtf.Dimension],
    *,
    gain: float = 1.0,
    use_bias: bool = False,
    gives_logits: bool = False,
) -> mtf.Tensor:
    """A dense layer, `x W + b`, which replaces the dimensions `inputs` of `x` by `outputs`.

    W is the variable `name`, and the bias `NAME_bias`. At initialization, the result's standard
    deviation is `gain` times that of `x`. An output layer `gives_logits`: its result is float32,
    its product is never rounded to 8 bits, and Muon leaves it to AdamW.
    """
    if gives_logits:
        with x.graph.declaring(gives_logits=True):
            return linear(x, name, inputs, outputs, gain=gain, use_bias=use_bias)
    weights = matrix(x.mesh, name, inputs, outputs, x.dtype, gain)
    y = weights.logits(x) if x.graph.has_trait("gives_logits") else weights.apply(x)
    if use_bias:
        y += weight(x.mesh, f"{name}_bias", outputs, Constant(0), y.dtype, use="vector")
    return y
