"""Keeping the attention weights of a pass, to look at them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scoped_name


@dataclass(frozen=True)
class Recorded:
    """`weights` are [batch, *heads, length, memory_length]."""

    name: str
    layer: object
    weights: mtf.Tensor


_records: ContextVar[list[Recorded] | None] = ContextVar("records", default=None)


@contextmanager
def recording() -> Iterator[list[Recorded]]:
    """Inside, every layer attends in its plain form, and no stack loops or recomputes."""
    records: list[Recorded] = []
    token = _records.set(records)
    try:
        yield records
    finally:
        _records.reset(token)


def is_recording() -> bool:
    return _records.get() is not None


def record(layer: object, weights: mtf.Tensor) -> None:
    if (records := _records.get()) is not None:
        records.append(Recorded(scoped_name("").rstrip("/"), layer, weights))
