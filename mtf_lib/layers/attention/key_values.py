"""The keys and values of an attention layer, and the order of their dimensions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.layers.context import State
from mtf_lib.layers.tokens import as_memory

HEADS = "heads"
# Only queries have it, where several of their heads share one head of keys and values.
HEADS_PER_GROUP = "heads_per_group"


def head_dims(x: mtf.Tensor) -> list[mtf.Dimension]:
    """The dimensions that count heads. The keys of multi-query attention have none."""
    return [dim for dim in x.shape if dim.name in (HEADS, HEADS_PER_GROUP)]


def without_repeats(dims: Iterable[mtf.Dimension]) -> list[mtf.Dimension]:
    """Each dimension once, at the place where it first comes."""
    return list(dict.fromkeys(dims))


def _heads_first(x: mtf.Tensor) -> mtf.Tensor:
    """Moves the heads to just after the batch, so that each head's product is one matrix."""
    batch, *rest = x.shape - head_dims(x)
    return mtf.transpose(x, [batch, *head_dims(x), *rest])


@dataclass(frozen=True)
class KeyValues:
    """Keys and their values, which differ at most in the last dimension.

    Under `shared_kv` they are the same tensor, which is then moved and cached only once.
    """

    key: mtf.Tensor
    value: mtf.Tensor

    @classmethod
    def from_tensors(cls, tensors: Iterable[mtf.Tensor]) -> "KeyValues":
        """Builds the pair from (keys, values), or from one tensor that serves as both."""
        key, *separate_value = tensors
        (value,) = separate_value or [key]
        return cls(key, value)

    @property
    def tensors(self) -> State:
        """The keys and then the values, or just one tensor if they are shared."""
        return (self.key,) if self.value is self.key else (self.key, self.value)

    @property
    def is_memory(self) -> bool:
        """Whether the keys' sequence dimension is `memory_length`, as in a cache, not `length`."""
        return "memory_length" in self.key.shape.dimension_names

    @property
    def memory_length(self) -> mtf.Dimension:
        return self.key.shape.get_dim_by_name("memory_length")

    def mapped(self, fn: Callable[[mtf.Tensor], mtf.Tensor]) -> "KeyValues":
        """Applies `fn` to both the keys and the values."""
        return KeyValues.from_tensors(map(fn, self.tensors))

    def as_memory(self) -> "KeyValues":
        """Rearranges [batch, length, heads, size] as [batch, heads, memory_length, size]."""
        return self.mapped(lambda x: as_memory(_heads_first(x)))

    def pad_to(self, slots: int) -> "KeyValues":
        """Pads the keys and values with zeros to a `memory_length` of `slots`, to make a cache."""
        missing = slots - self.memory_length.size
        return self.mapped(lambda x: mtf.pad(x, [0, missing], "memory_length"))

    def write(self, new: "KeyValues", slot: mtf.Tensor) -> "KeyValues":
        """This cache, with one token's key and value put in at `slot` of `memory_length`."""
        pairs = zip(self.tensors, new.tensors, strict=True)
        return KeyValues.from_tensors(ops.write(cache, entry, slot) for cache, entry in pairs)
