"""Keeping the attention weights and the experts' gates of a pass, to look at them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scoped_name


@dataclass(frozen=True)
class Recorded:
    """The attention weights of one layer, or the gates of its experts.

    Attributes:
        name: The layer's variable scope.
        weights: [batch, *heads, length, memory_length], before dropout. Gates are
            [batch, length, _experts], and 0 for an expert that does not serve the token.
    """

    name: str
    layer: object
    weights: mtf.Tensor


_records: ContextVar[list[Recorded] | None] = ContextVar("records", default=None)


@contextmanager
def recording() -> Iterator[list[Recorded]]:
    """Collects the weights of each attention layer that is built inside, in the list it yields.

    Meanwhile every layer attends in its plain form, and no stack loops or recomputes.
    """
    records: list[Recorded] = []
    token = _records.set(records)
    try:
        yield records
    finally:
        _records.reset(token)


def is_recording() -> bool:
    """Whether attention weights are being collected, inside a `recording` block."""
    return _records.get() is not None


def record(layer: object, weights: mtf.Tensor) -> None:
    """Adds a layer's weights to the recording, if one is being made."""
    records = _records.get()
    if records is not None:
        records.append(Recorded(scoped_name("").rstrip("/"), layer, weights))
