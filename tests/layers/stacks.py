"""Running a stack on packed rows, with weights that are all different from 0 and 1."""

import zlib
from dataclasses import replace

import numpy as np

from mtf_lib.api.runtime import named_arrays, step_inputs
from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.layout import DEFAULT_LAYOUT, Placement
from mtf_lib.layers.context import EncoderOutput, Output
from tests.meshes import (
    ROWS,
    SEGMENT,
    build,
    held_variables,
    make_runner,
    normal,
    on_rows,
)

X = normal(4, 8, 8)
INPUTS = {"x": ("batch length d_model", X), **ROWS}


def examples():
    """The index in `X` of each packed example."""
    for row, segments in enumerate(SEGMENT):
        for number in range(1, segments.max() + 1):
            yield row, segments == number


def on_packed_rows(stack, training=False):
    """Its cross-attention reads the squares of its input."""

    def layer(x, context):
        encoded = EncoderOutput(mtf.square(x), context.memory.segment)
        return Output(stack(x, replace(context, encoded=encoded)).value)

    return on_rows(layer, training)


def variables(stack):
    return build(on_packed_rows(stack), INPUTS, Placement()).variables


def run(fn, mesh="", layout=DEFAULT_LAYOUT, gradients=False):
    """The results of `fn`, and its weights. A scale of 1 or a bias of 0 would hide a mistake."""
    runner = make_runner(mesh, layout)
    step = build(fn, INPUTS, runner.placement, gradients)
    weights = {
        name: np.asarray(normal(*x.shape.to_integer_list, seed=zlib.crc32(name.encode())) / 2)
        for name, x in step.variables.items()
    }
    runner.restore(list(step.variables.values()), lambda name, index: weights[name][index])
    return runner.run(step, step_inputs(named_arrays(INPUTS))), held_variables(runner)
