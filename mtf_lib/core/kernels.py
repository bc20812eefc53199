"""Lets a runner put a fast kernel in the place of an operation's plain form."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mtf_lib.compat.tensorflow import tf

# Takes the kernel's name, its arguments, the results' shapes and types, and its attributes.
Marker = Callable[
    [str, Sequence[tf.Tensor], Sequence[tf.TensorSpec], dict[str, Any]], Sequence[tf.Tensor]
]

_marker: ContextVar[Marker | None] = ContextVar("marker", default=None)


@contextmanager
def marking_with(marker: Marker) -> Iterator[None]:
    """In this context, `call_kernel` calls `marker` instead of its TensorFlow fallback.

    `marker(name, arguments, result specs, attributes)` emits a placeholder, which the runner (the
    backend that executes steps) later replaces with its fast kernel.
    """
    token = _marker.set(marker)
    try:
        yield
    finally:
        _marker.reset(token)


def call_kernel(
    plain: Callable[..., Any], arguments: Sequence[tf.Tensor], result: Any, **attributes: Any
) -> Any:
    """Calls the backend's fast kernel named as `plain` is, or else the TensorFlow function `plain`.

    The fallback is `plain(*arguments, **attributes)`. It is used outside `marking_with`.

    Args:
        result: The `tf.TensorSpec` of what it gives, or a tuple of them.
    """
    specs = tf.nest.flatten(result)
    marker = _marker.get()
    if marker:
        values = marker(plain.__name__, arguments, specs, attributes)
    else:
        values = tf.nest.flatten(plain(*arguments, **attributes))
        values = [tf.ensure_shape(x, spec.shape) for x, spec in zip(values, specs, strict=True)]
    return tf.nest.pack_sequence_as(result, values)
