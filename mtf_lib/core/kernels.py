"""Lets a runner put a fast kernel in the place of an operation's plain form."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mtf_lib.core.compat import tf

# Takes the kernel's name, its arguments, the result's shape and type, and its attributes.
Marker = Callable[[str, Sequence[tf.Tensor], tf.TensorSpec, dict[str, Any]], tf.Tensor]

_marker: ContextVar[Marker | None] = ContextVar("marker", default=None)


@contextmanager
def marking_with(marker: Marker) -> Iterator[None]:
    token = _marker.set(marker)
    try:
        yield
    finally:
        _marker.reset(token)


def call_kernel(
    plain: Callable[..., tf.Tensor],
    arguments: Sequence[tf.Tensor],
    result: tf.TensorSpec,
    **attributes: Any,
) -> tf.Tensor:
    """`plain(*arguments, **attributes)`, or the runner's kernel that has its name."""
    if marker := _marker.get():
        return marker(plain.__name__, arguments, result, attributes)
    return tf.ensure_shape(plain(*arguments, **attributes), result.shape)
