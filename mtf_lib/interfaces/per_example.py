"""Checking that a user's model gives a result for each example."""

from collections.abc import Mapping
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.system.errors import UserError


def for_each_example(
    model: object, method: str, result: Any, lone_name: str
) -> dict[str, mtf.Tensor]:
    """The `result` of a model's method, by name and with `batch` first.

    A tensor that is in no dict gets the name `lone_name`. It raises unless each is a tensor with a
    `batch` dimension. `model` and `method`, the method's name, are for that message.
    """
    named = dict(result) if isinstance(result, Mapping) else {lone_name: result}
    for name, x in named.items():
        if not isinstance(x, mtf.Tensor) or "batch" not in x.shape.dimension_names:
            raise UserError(
                f"{type(model).__name__}.{method} must give '{name}' for each example, as a tensor "
                f"with the dimension `batch`, not {getattr(x, 'shape', x)}."
            )
    return {
        name: mtf.transpose(x, sorted(x.shape, key=lambda dim: dim.name != "batch"))
        for name, x in named.items()
    }
