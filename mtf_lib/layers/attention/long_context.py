"""Ways to slow rotary positions down, so that a model reaches past the length it was trained at."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import numpy as np

from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Constraint, Count, Positive, Settings


class RotaryScaling(Settings, ABC):
    """The base of the values of `Rotary.scaling`."""

    @abstractmethod
    def slowdown(self, pairs: int, base: float) -> np.ndarray:
        """What to divide the frequency of each of that many pairs of features by."""

    @property
    @abstractmethod
    def amplitude(self) -> float:
        """What the turned features of queries and keys are multiplied by."""


@dataclass(frozen=True)
class YaRN(RotaryScaling):
    """Divides slow frequencies by `factor`, keeps fast ones, blends the rest (Peng et al., 2023).

    Attributes:
        factor: How many times the original length the model is to read.
        original_length: The length that the model was first trained at.
        fast_turns: A pair that turns this often within `original_length` keeps its frequency.
        slow_turns: One that turns only this often is divided by the whole `factor`.
        round_range: The blend begins and ends at whole pairs.
        magnitude: Multiplies the turned features. The default is `1 + 0.1 ln(factor)`.
    """

    factor: Positive
    original_length: Count
    _: KW_ONLY
    fast_turns: Positive = 32.0
    slow_turns: Positive = 1.0
    round_range: bool = True
    magnitude: Positive | None = None

    def slowdown(self, pairs: int, base: float) -> np.ndarray:
        """The divisor of each rotary pair's frequency: from 1 if fast to `factor` if slow."""

        def pair_that_makes(turns: float) -> float:
            return pairs * math.log(self.original_length / (2 * math.pi * turns), base)

        first = pair_that_makes(self.fast_turns)
        last = pair_that_makes(self.slow_turns)
        if self.round_range:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * pairs - 1)
        slowed_share = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
        return 1 / (1 - slowed_share + slowed_share / self.factor)

    @property
    def amplitude(self) -> float:
        """The factor on turned queries and keys, which keeps attention as sharp in longer rows."""
        return self.magnitude or yarn_magnitude(self.factor)


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    """YaRN's gain on queries and keys, for a context that is `factor` times the original."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


class _PositiveNumbers(Constraint):
    """A list of numbers above 0."""

    def check(self, setting: str, value: Any) -> None:
        """Refuses a value of `setting` that is no list, or holds anything but positive numbers."""
        if not isinstance(value, list | tuple):
            raise UserError(f"{setting} takes a list of numbers, not {value!r}.")
        for number in value:
            check_number(f"Each of {setting}", number, positive=True)


@dataclass(frozen=True)
class LongRoPE(RotaryScaling):
    """Divides each pair's frequency by a number of its own, as in Phi-3 (Ding et al., 2024).

    The original switches to `long_factors` once a batch passes `original_length`, so that one row
    changes another's result. Here a run chooses, with `use_long`.

    Attributes:
        short_factors: What each frequency is divided by, for rows of the original length.
        long_factors: The same for longer rows.
        factor: How many times `original_length` the model reaches with `long_factors`.
        original_length: The length that the model was first trained at.
        use_long: Use `long_factors`.
        magnitude: Multiplies the turned features. The default follows from `factor`.
    """

    short_factors: Annotated[Sequence[float], _PositiveNumbers()]
    long_factors: Annotated[Sequence[float], _PositiveNumbers()]
    factor: Positive
    original_length: Count
    _: KW_ONLY
    use_long: bool = False
    magnitude: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "short_factors", "long_factors":  # With a list, the layer would have no hash.
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def slowdown(self, pairs: int, base: float) -> np.ndarray:
        """The divisor of each rotary pair's frequency. Refuses a list of another length."""
        factors = self.long_factors if self.use_long else self.short_factors
        if len(factors) != pairs:
            raise UserError(f"LongRoPE has {len(factors)} factors, but {pairs} pairs are turned.")
        return np.array(factors)

    @property
    def amplitude(self) -> float:
        """The factor on turned queries and keys, which keeps attention as sharp in longer rows."""
        growth = math.log(max(self.factor, 1), max(self.original_length, 2))
        return self.magnitude or math.sqrt(1 + growth)
