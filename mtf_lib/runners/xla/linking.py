"""Joins a program's HLO and that of its routines into one MLIR module."""

import json
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from mtf_lib.compat.jax import hlo_to_stablehlo
from mtf_lib.runners.xla.program import MARKER_PREFIX, ROUTINE, Program


def _operations_named(module: Any, name: str) -> list[Any]:
    """All the operations of one kind, such as 'func.call', at any depth."""
    found = []

    def visit(op: Any) -> Any:
        if op.name == name:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _parsed(hlo: bytes, name: str) -> Any:
    """HLO as a module whose entry has that `name`, and whose other functions are numbered after it.

    TensorFlow's names hold a process-wide counter, which would defeat the compilation cache.
    """
    module = ir.Module.parse(hlo_to_stablehlo(hlo))
    new_names = {}
    for position, function in enumerate(module.body.operations):
        old_name = ir.StringAttr(function.attributes["sym_name"]).value
        new_names[old_name] = name if old_name == "main" else f"{name}_part{position}"
        ir.SymbolTable.set_symbol_name(function, new_names[old_name])
    for call in _operations_named(module, "func.call"):
        callee = new_names[call.attributes["callee"].value]
        call.attributes["callee"] = ir.FlatSymbolRefAttr.get(callee)
    return module


def result_types(marker: Any) -> list[Any]:
    """The types of a marker's arrays. One with several returns them as a tuple."""
    first = marker.results[0].type
    if isinstance(first, ir.TupleType):
        return [first.get_type(index) for index in range(first.num_types)]
    return [result.type for result in marker.results]


def replace_results(marker: Any, values: Any) -> None:
    """Gives these arrays to whatever uses the marker's. Call it at an insertion point."""
    if isinstance(marker.results[0].type, ir.TupleType):
        values = stablehlo.TupleOp(list(values)).results
    for result, value in zip(marker.results, values, strict=True):
        result.replace_all_uses_with(value)


def _replace_by_call(marker: Any) -> None:
    """Puts a call of its routine in a marker's place."""
    number = json.loads(marker.attributes["backend_config"].value)["number"]
    with ir.InsertionPoint(marker):
        callee = ir.FlatSymbolRefAttr.get(f"{ROUTINE}{number}")
        call = func.CallOp(result_types(marker), callee, list(marker.operands))
        replace_results(marker, call.results)
    marker.erase()


def linked_module(program: Program) -> Any:
    """The module whose `main` is the program."""
    module = _parsed(program.hlo, "main")
    for marker in _operations_named(module, "stablehlo.custom_call"):
        if marker.attributes["call_target_name"].value == MARKER_PREFIX + ROUTINE:
            _replace_by_call(marker)
    for number, hlo in enumerate(program.routines):
        routine = _parsed(hlo, f"{ROUTINE}{number}")
        for function in list(routine.body.operations):
            module.body.append(function)
    return module
