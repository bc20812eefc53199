"""TensorFlow's initializers, drawn from our random numbers so that no layout changes them."""

import math
from typing import Any, NamedTuple

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.core.tf_copies import copy_to_current_graph, definition_of
from mtf_lib.core.variable import Variable
from mtf_lib.system.errors import UserError

# What remains of a normal's deviation, and of its mass, when it is cut at twice its deviation.
_TRUNCATED_STDDEV = 0.8796256610342398
_TRUNCATED_MASS = math.erf(math.sqrt(2))
# The families of initializers that are variance scaling with fixed settings.
_SCALING_OF_FAMILY = {
    "glorot": {"scale": 1.0, "mode": "fan_avg"},
    "he": {"scale": 2.0, "mode": "fan_in"},
    "lecun": {"scale": 1.0, "mode": "fan_in"},
}
# TensorFlow's random operations, and the kind of initializer that draws as each does.
_KIND_OF_OPERATION = {
    "RandomStandardNormal": "randomnormal",
    "TruncatedNormal": "truncatednormal",
    "RandomUniform": "randomuniform",
}


class _Description(NamedTuple):
    """An initializer, in a form that is the same for all of TensorFlow's spellings of it.

    Attributes:
        kind: Its class's name in lower case, without underscores or the word 'initializer'.
        config: Its settings, under the names that its `get_config` gives them.
    """

    kind: str
    config: dict[str, Any]


def _variance_scaling(shape: list[int], config: dict[str, Any]) -> _Description:
    """Resolves a variance-scaling `config` to a uniform or (truncated) normal, for this `shape`.

    The last two dimensions are fan-in and fan-out, and any before them are a convolution's window.
    """
    if len(shape) > 1:
        *window, fan_in, fan_out = shape
    else:
        window = []
        fan_in = fan_out = math.prod(shape)
    fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[config["mode"]]
    stddev = math.sqrt(config["scale"] / max(1, fan * math.prod(window)))
    if config["distribution"] == "uniform":
        limit = stddev * math.sqrt(3)
        return _Description("randomuniform", {"minval": -limit, "maxval": limit})
    if config["distribution"] == "untruncated_normal":
        return _Description("randomnormal", {"mean": 0, "stddev": stddev})
    return _Description("truncatednormal", {"mean": 0, "stddev": stddev / _TRUNCATED_STDDEV})


def _describe_initializer(variable: Variable) -> _Description:
    """Describes a variable's initializer. Variance scaling becomes its plain distribution."""
    initializer: Any = variable.initializer
    if initializer is None:  # TensorFlow's defaults.
        kind = "glorotuniform" if variable.dtype.is_floating else "zeros"
    else:
        kind = type(initializer).__name__.lower().replace("_", "").removesuffix("initializer")
    config = initializer.get_config() if hasattr(initializer, "get_config") else {}
    shape = variable.shape.to_integer_list
    for family, scaling in _SCALING_OF_FAMILY.items():
        if kind in (f"{family}normal", f"{family}uniform"):
            return _variance_scaling(shape, scaling | {"distribution": kind.removeprefix(family)})
    if kind == "variancescaling":
        return _variance_scaling(shape, config)
    return _Description(kind, config)


def _standard_values(kind: str, uniform: mtf.Tensor) -> mtf.Tensor:
    """Maps uniform (0, 1) samples to the distribution `kind`, by its inverse CDF.

    The result is uniform still, standard normal, or standard normal truncated at -2 and 2.
    """
    if kind == "randomuniform":
        return uniform
    mass = _TRUNCATED_MASS if kind == "truncatednormal" else 1
    return ops.elementwise(lambda u: math.sqrt(2) * tf.math.erfinv((2 * u - 1) * mass), uniform)


def _run_initializer_whole(mesh: mtf.Mesh, variable: Variable, random: RandomStream) -> mtf.Tensor:
    """Runs an arbitrary TensorFlow initializer whole on every device, then splits the result.

    Its random operations are replaced by draws from `random`, so that it follows the run's seed.
    """
    with tf.Graph().as_default() as graph:
        value = variable.initializer(variable.shape.to_integer_list, dtype=variable.dtype)
        value = tf.cast(value, variable.dtype)
    draws = {}
    for node in definition_of(value).node:
        op = graph.get_operation_by_name(node.name)
        if op.type in _KIND_OF_OPERATION:
            (x,) = op.outputs
            dims = [mtf.Dimension(f"_{axis}", size) for axis, size in enumerate(x.shape)]
            uniform = random.uniform(variable.name, dims)
            standard = _standard_values(_KIND_OF_OPERATION[op.type], uniform)
            draws[op.name] = mtf.cast(standard, x.dtype)
        elif op.op_def.is_stateful or "Random" in op.type or "Normal" in op.type:
            raise UserError(
                f"The initializer of '{variable.name}' uses {op.type}, which cannot follow the "
                "run's seed. Use the one of that name in tf.compat.v1."
            )

    def compute(_: tf.Tensor, *parts: tf.Tensor) -> tf.Tensor:
        return copy_to_current_graph(value, dict(zip(draws, parts, strict=True)))

    inputs = [mtf.constant(mesh, 0), *draws.values()]  # An operation needs at least one.
    unsplit_shape = mtf.anonymous_shape(variable.shape)
    whole = ops.on_slices(compute, inputs, unsplit_shape, variable.dtype, name="initializer")
    return mtf.reshape(whole, variable.shape)


def first_value(mesh: mtf.Mesh, variable: Variable, random: RandomStream) -> mtf.Tensor:
    """The initial value of a variable that has a TensorFlow initializer, or None for the default.

    Random values come from `random`, so that they do not depend on how the variable is split.
    """
    kind, config = _describe_initializer(variable)
    shape = variable.shape
    if kind in ("zeros", "ones", "constant"):
        default = 1 if kind == "ones" else 0
        value = np.asarray(config.get("value", default), variable.dtype.as_numpy_dtype)
        if value.size > 1:
            return mtf.import_tf_tensor(mesh, value.reshape(shape.to_integer_list), shape)
        return mtf.broadcast(mtf.constant(mesh, value.item(), dtype=variable.dtype), shape)
    if kind not in _KIND_OF_OPERATION.values():
        return _run_initializer_whole(mesh, variable, random)
    standard = _standard_values(kind, random.uniform(variable.name, shape.dims))
    if kind == "randomuniform":
        low = config["minval"]
        high = 1 if config["maxval"] is None else config["maxval"]
        return standard * (high - low) + low
    return standard * config["stddev"] + config["mean"]
