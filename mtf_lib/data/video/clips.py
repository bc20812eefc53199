"""Clips that can be read in any order, wherever they come from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

FRAMES = "frames"
# The action that is taken at each frame, and the class of the reward that it earns.
ACTIONS = "actions"
REWARDS = "rewards"


@dataclass(frozen=True)
class Clips:
    """Some clips of one source.

    Attributes:
        name: What messages call the source.
        identity: A text that tells these clips from others.
        lengths: Each one's number of frames.
        read: Gives the arrays of the clip with a number, for a span of its frames.
    """

    name: str
    identity: str
    lengths: np.ndarray
    read: Callable[[int, slice], Mapping[str, np.ndarray]]
