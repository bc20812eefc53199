"""Reading a checkpoint as if LoRA's adapters had been added into the weights that they adapt."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.slices import Index
from mtf_lib.core.lora import down_name, up_name


@dataclass(frozen=True)
class MergedCheckpoint(Checkpoint):
    """A checkpoint in which each weight named in `merged` is `W + scale * A B`, with no adapter.

    Attributes:
        scale: Takes the place of the one that the adapters were saved with, if it is given.
    """

    merged: frozenset[str] = frozenset()
    scale: float | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each variable by its name, without the adapters that are merged."""
        adapters = self.roles.adapters
        gone = {x for name in self.merged for x in (adapters[name]["down"], up_name(name))}
        still_shared = {adapters[name]["down"] for name in adapters.keys() - self.merged}
        return {name: x for name, x in super().shapes.items() if name not in gone - still_shared}

    def read(self, name: str, index: Index | None = None) -> np.ndarray:
        """The value of a variable, or the part `index` of it, with any merged adapter added."""
        value = super().read(name, index)
        if name not in self.merged:
            return value
        adapter = self.roles.adapters[name]
        index = index or (slice(None),) * value.ndim
        # After any copies, W is [*inputs, *outputs], A [*inputs, rank], and B [rank, *outputs].
        first_output = len(self.array_shape(adapter["down"])) - 1
        copies = first_output + len(self.array_shape(up_name(name))) - 1 - value.ndim
        down = self.read_array(adapter["down"], (*index[:first_output], slice(None)))
        up = self.read_array(up_name(name), (*index[:copies], slice(None), *index[first_output:]))
        count = math.prod(value.shape[:copies])
        rank = down.shape[-1]
        change = down.reshape(count, -1, rank) @ up.reshape(count, rank, -1)
        return value + np.float32(self.scale or adapter["scale"]) * change.reshape(value.shape)


def merged(
    checkpoint: Checkpoint, keep: Collection[str] = (), scale: float | None = None
) -> MergedCheckpoint:
    """The checkpoint with its adapters merged, by their own scale or else by `scale`.

    `keep` names the variables of a model that loads it. An adapter stays apart if that model has
    its B, and uses the same A with it.
    """
    names = set()
    for name, adapter in checkpoint.roles.adapters.items():
        gets_another_down = down_name(name) != adapter["down"] and down_name(name) in keep
        if up_name(name) not in keep or adapter["down"] not in keep or gets_another_down:
            names.add(name)
    return MergedCheckpoint(checkpoint.model_dir, checkpoint.step, frozenset(names), scale)
