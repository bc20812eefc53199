"""TensorFlow's initializers, drawn from our random numbers so that no layout changes them."""

import math
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.core.tf_copies import copied, definition_of
from mtf_lib.core.variable import Variable
from mtf_lib.system.errors import UserError

# What remains of a normal's deviation, and of its mass, when it is cut at twice its deviation.
_TRUNCATED_STDDEV, _TRUNCATED_MASS = 0.8796256610342398, math.erf(math.sqrt(2))
_SCALING = {
    "glorot": {"scale": 1.0, "mode": "fan_avg"},
    "he": {"scale": 2.0, "mode": "fan_in"},
    "lecun": {"scale": 1.0, "mode": "fan_in"},
}
_DRAWS = {
    "RandomStandardNormal": "randomnormal",
    "TruncatedNormal": "truncatednormal",
    "RandomUniform": "randomuniform",
}


def _variance_scaling(shape: list[int], config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    *window, fan_in, fan_out = shape if len(shape) > 1 else (shape or [1]) * 2
    fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[config["mode"]]
    stddev = math.sqrt(config["scale"] / max(1, fan * math.prod(window)))
    if config["distribution"] == "uniform":
        return "randomuniform", {"minval": -stddev * math.sqrt(3), "maxval": stddev * math.sqrt(3)}
    if config["distribution"] == "untruncated_normal":
        return "randomnormal", {"mean": 0, "stddev": stddev}
    return "truncatednormal", {"mean": 0, "stddev": stddev / _TRUNCATED_STDDEV}


def _described(variable: Variable) -> tuple[str, dict[str, Any]]:
    initializer: Any = variable.initializer
    config: dict[str, Any]
    if initializer is None:  # TensorFlow's defaults.
        kind, config = "glorotuniform" if variable.dtype.is_floating else "zeros", {}
    else:
        kind = type(initializer).__name__.lower().replace("_", "").removesuffix("initializer")
        config = initializer.get_config() if hasattr(initializer, "get_config") else {}
    for family, scaling in _SCALING.items():
        if kind in (f"{family}normal", f"{family}uniform"):
            kind, config = "variancescaling", scaling | {"distribution": kind.removeprefix(family)}
    if kind == "variancescaling":
        return _variance_scaling(variable.shape.to_integer_list, config)
    return kind, config


def _drawn(kind: str, uniform: mtf.Tensor) -> mtf.Tensor:
    """Standard values of a distribution."""
    if kind == "randomuniform":
        return uniform
    mass = _TRUNCATED_MASS if kind == "truncatednormal" else 1
    return ops.elementwise(lambda u: math.sqrt(2) * tf.math.erfinv((2 * u - 1) * mass), uniform)


def _computed_whole(mesh: mtf.Mesh, variable: Variable, random: RandomStream) -> mtf.Tensor:
    """Any other initializer's own arithmetic, on our random numbers in the place of its own."""
    with tf.Graph().as_default() as graph:
        value = variable.initializer(variable.shape.to_integer_list, dtype=variable.dtype)
        value = tf.cast(value, variable.dtype)
    draws = {}
    for node in definition_of(value).node:
        op = graph.get_operation_by_name(node.name)
        if op.type in _DRAWS:
            (x,) = op.outputs
            dims = [mtf.Dimension(f"_{n}", size) for n, size in enumerate(x.shape)]
            drawn = _drawn(_DRAWS[op.type], random.uniform(variable.name, dims))
            draws[op.name] = mtf.cast(drawn, x.dtype)
        elif op.op_def.is_stateful or "Random" in op.type or "Normal" in op.type:
            raise UserError(
                f"The initializer of '{variable.name}' uses {op.type}, which cannot follow the "
                "run's seed. Use the one of that name in tf.compat.v1."
            )

    def compute(_: tf.Tensor, *parts: tf.Tensor) -> tf.Tensor:
        return copied(value, dict(zip(draws, parts, strict=True)))

    inputs, whole = [mtf.constant(mesh, 0), *draws.values()], mtf.anonymous_shape(variable.shape)
    found = ops.on_slices(compute, inputs, whole, variable.dtype, name="initializer")
    return mtf.reshape(found, variable.shape)


def first_value(mesh: mtf.Mesh, variable: Variable, random: RandomStream) -> mtf.Tensor:
    (kind, config), shape = _described(variable), variable.shape
    if kind in ("zeros", "ones", "constant"):
        value = np.asarray(config.get("value", kind == "ones"), variable.dtype.as_numpy_dtype)
        if value.size > 1:
            return mtf.import_tf_tensor(mesh, value.reshape(shape.to_integer_list), shape)
        return mtf.broadcast(mtf.constant(mesh, value.item(), dtype=variable.dtype), shape)
    if kind not in _DRAWS.values():
        return _computed_whole(mesh, variable, random)
    drawn = _drawn(kind, random.uniform(variable.name, shape.dims))
    if kind == "randomuniform":
        low, high = config["minval"], 1 if config["maxval"] is None else config["maxval"]
        return drawn * (high - low) + low
    return drawn * config["stddev"] + config["mean"]
