"""A JAX primitive whose body is a program's HLO, with a kernel in each marker's place.

Only this module and `linking.py` reach into JAX's MLIR layer.
"""

import functools
import json
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from mtf_lib.runners.xla.cpu_products import product
from mtf_lib.runners.xla.kernels import KERNELS, PLATFORM_KERNELS
from mtf_lib.runners.xla.linking import linked_module, replace_results, result_types
from mtf_lib.runners.xla.program import MARKER_PREFIX, Program
from mtf_lib.system.errors import UserError

_PRODUCTS = ("stablehlo.dot", "stablehlo.dot_general", "stablehlo.convolution")
_INTEGERS = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32")
_DTYPES = (*_INTEGERS, "bfloat16", "float16", "float32")
# Jitted kernels by their settings. JAX traces and lowers each once for all uses with like shapes.
_Kernels = dict[str, Callable[..., Any]]


def _result_shapes(*_: Any, get_program: Callable[[], Program]) -> list[Any]:
    """The shapes and types of one core's outputs and updates, for JAX's tracing.

    `get_program` gives the step's program: one core's HLO, with a description of its results.
    """
    program = get_program()
    return [
        jax.core.ShapedArray(spec.slice_shape(program.mesh), jnp.dtype(spec.dtype))
        for spec in program.outputs + program.updates
    ]


class _Replacement(NamedTuple):
    """One or two MLIR operations, and the JAX function that is to take their place.

    `kernel` maps the operands of `first` to the results of `last`, which may be the same operation.
    """

    first: Any
    last: Any
    kernel: Callable[..., Any]


def _kernel_for_marker(marker: Any, platform: str, known: _Kernels) -> Callable[..., Any]:
    """The JAX function that is to replace `marker`, with its attributes as keyword arguments.

    A marker is a custom call in the HLO that names a collective or a fast kernel.
    """
    name = marker.attributes["call_target_name"].value.removeprefix(MARKER_PREFIX)
    text = marker.attributes["backend_config"].value
    attributes = json.loads(text)
    if name not in PLATFORM_KERNELS:
        return functools.partial(KERNELS[name], **attributes)
    kernel = functools.partial(PLATFORM_KERNELS[name], **attributes, platform=platform)
    return known.setdefault(f"{name} {text}", jax.jit(kernel))


def _cpu_product_replacement(op: Any, known: _Kernels) -> _Replacement:
    """Replaces a matrix product by `cpu_products.product`.

    If only a transpose reads the result, that is replaced too: swapping the operands may save it.
    """
    batch: tuple[list[int], list[int]]
    if op.name == "stablehlo.dot_general":
        axes = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        summed = axes.lhs_contracting_dimensions, axes.rhs_contracting_dimensions
        batch = axes.lhs_batching_dimensions, axes.rhs_batching_dimensions
    else:  # A plain `dot` sums over the left operand's last axis and the right one's first.
        left_rank = ir.RankedTensorType(op.operands[0].type).rank
        summed = [left_rank - 1], [0]
        batch = [], []
    readers = [use.owner.operation for use in op.result.uses]
    if [reader.name for reader in readers] == ["stablehlo.transpose"]:
        (last,) = readers
        order = list(last.attributes["permutation"])
    else:
        last = op
        order = None

    def kernel(left: jax.Array, right: jax.Array) -> jax.Array:
        return product(left, right, summed, batch, order).astype(left.dtype)

    key = repr([*map(list, (*summed, *batch)), order])
    return _Replacement(op, last, known.setdefault(key, jax.jit(kernel)))


def _find_replacements(module: Any, platform: str) -> list[_Replacement]:
    """Lists the operations of an MLIR module that JAX functions are to replace.

    They are the markers, which are custom calls that name a collective or a fast kernel, and on a
    CPU also the matrix products of floats.
    """
    replacements = []
    known: _Kernels = {}

    def visit(op: Any) -> Any:
        """Notes a replacement for `op` if it is one of our custom calls, or a CPU's product."""
        if op.name == "stablehlo.custom_call":
            if op.attributes["call_target_name"].value.startswith(MARKER_PREFIX):
                replacements.append(_Replacement(op, op, _kernel_for_marker(op, platform, known)))
        elif platform == "cpu" and op.name in ("stablehlo.dot", "stablehlo.dot_general"):
            types = {str(x.type.element_type) for x in (*op.operands, *op.results)}
            if types in ({"f32"}, {"bf16"}):
                replacements.append(_cpu_product_replacement(op, known))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return replacements


def _ask_for_full_precision(module: Any) -> None:
    """Marks each float32 product and convolution, which a GPU or a TPU would otherwise round."""
    highest = ir.ArrayAttr.get([stablehlo.PrecisionAttr.get("HIGHEST")] * 2)

    def visit(op: Any) -> Any:
        if op.name in _PRODUCTS and _is_float32(op.operands[0]):
            op.attributes["precision_config"] = highest
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)


def _is_float32(value: Any) -> bool:
    return str(value.type.element_type) == "f32"


def _abstract_values(ir_types: Sequence[Any]) -> list[Any]:
    """JAX's descriptions of arrays that have these MLIR tensor types."""
    dtypes = {str(mlir.dtype_to_ir_type(jnp.dtype(name))): jnp.dtype(name) for name in _DTYPES}
    tensor_types = list(map(ir.RankedTensorType, ir_types))
    if others := {str(x.element_type) for x in tensor_types} - dtypes.keys():
        raise UserError(
            f"A tensor of {min(others)} cannot pass between devices, or into a recomputed layer. "
            "Cast it to 32 bits first."
        )
    return [jax.core.ShapedArray(tuple(x.shape), dtypes[str(x.element_type)]) for x in tensor_types]


def _apply_replacement(context: Any, replacement: _Replacement) -> None:
    """Lowers a replacement's kernel into the module, and erases the operations that it replaces.

    `replacement` has a JAX function, and the first and last MLIR operations that it stands for.
    `context` is JAX's context for lowering.
    """
    first, last, kernel = replacement
    kernel_context = context.replace(
        primitive=None,
        avals_in=_abstract_values([operand.type for operand in first.operands]),
        avals_out=_abstract_values(result_types(last)),
    )
    emit_kernel = mlir.lower_fun(
        lambda *operands: jax.tree.leaves(kernel(*operands)), multiple_results=True
    )
    with ir.InsertionPoint(first):
        replace_results(last, emit_kernel(kernel_context, *first.operands))
    last.erase()
    if last is not first:
        first.erase()


def _lower(context: Any, *arguments: Any, get_program: Callable[[], Program]) -> Any:
    """Copies a program's HLO into the module that JAX is building, and emits a call to it.

    This is the lowering rule of the JAX primitive that runs one core's part of a step. Custom calls
    that name collectives or fast kernels are replaced on the way.
    """
    module = linked_module(get_program())
    outer = context.module_context
    (platform,) = outer.platforms
    must_ask = platform != "cpu" and not get_program().fast_float32
    if must_ask:
        _ask_for_full_precision(module)
    for replacement in _find_replacements(module, platform):
        # A TPU's kernels refuse that precision for bfloat16 operands.
        is_precise = must_ask and _is_float32(replacement.first.operands[0])
        with jax.default_matmul_precision("highest") if is_precise else nullcontext():
            _apply_replacement(context, replacement)
    name = mlir.merge_mlir_modules(outer.module, "core", module, dst_symtab=outer.symbol_table)
    result_types = [
        ir.RankedTensorType.get(result.shape, mlir.dtype_to_ir_type(result.dtype))
        for result in context.avals_out
    ]
    return func.CallOp(result_types, ir.FlatSymbolRefAttr.get(name), list(arguments)).results


_core_program = Primitive("core_program")
_core_program.multiple_results = True
_core_program.def_abstract_eval(_result_shapes)
mlir.register_lowering(_core_program, _lower)


def call_on_core(program: Program, *slices: jax.Array) -> list[jax.Array]:
    """Runs `program` on this core's slices. Call it inside `jax.shard_map`.

    The caller keeps `program` until the result is lowered. `slices` are those of the step's inputs
    and then its variables. The result is those of its outputs and then the variables' new values.
    """
    names = program.mesh.names
    core = jax.lax.axis_index(names) if names else jnp.int32(0)
    # A program is megabytes, and JAX's caches keep a primitive's parameters. They take no weak
    # reference itself, so it is wrapped.
    weak = weakref.ref(program)
    return _core_program.bind(core, *slices, get_program=lambda: weak())
