"""Learning rates, as products of named factors."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import tf
from mtf_lib.system.checks import check_count, check_number, check_switches
from mtf_lib.system.errors import UserError, suggest

_WITH_DECAY_STEPS = {"linear_decay", "exp_decay", "cosdecay", "multi_cycle_cos_decay"}


@dataclass(frozen=True)
class Schedule:
    """`scale` times a product of factors, such as `linear_warmup*single_cycle_cos_decay`.

    Attributes:
        decay_fraction: If set, `decay_steps` is this share of the steps after the warm-up.
        final_fraction: Where `linear_decay` and the cosines end, instead of at 0.
        decay_rate: What `exp_decay` multiplies by every `decay_steps`; in jumps if `staircase`.
        d_model: For `rsqrt_hidden_size`.
    """

    factors: str = "rsqrt_decay"
    scale: float = 1.0
    _: KW_ONLY
    warmup_steps: int = 10_000
    decay_steps: int = 5_000
    decay_fraction: float | None = None
    final_fraction: float = 0.0
    decay_rate: float = 0.5
    staircase: bool = False
    d_model: int | None = None

    def __post_init__(self) -> None:
        check_switches(self)
        for name in self._names:
            if name not in _FACTORS:
                raise UserError(
                    f"Schedule.factors has the unknown factor '{name}'.{suggest(name, _FACTORS)} "
                    f"The factors are: {', '.join(_FACTORS)}."
                )
        for setting in "scale", "final_fraction", "decay_rate":
            check_number(f"Schedule.{setting}", getattr(self, setting))
        check_number("Schedule.decay_fraction", self.decay_fraction or 0)
        check_count("Schedule.warmup_steps", self.warmup_steps, least=0)
        check_count("Schedule.decay_steps", self.decay_steps)
        if "rsqrt_hidden_size" in self._names:
            check_count("Schedule.d_model", self.d_model)

    @property
    def _names(self) -> list[str]:
        return [name.strip() for name in str(self.factors).split("*")]

    @property
    def _has_decay_steps(self) -> bool:
        return not _WITH_DECAY_STEPS.isdisjoint(self._names)

    @property
    def passes_over_decay_fraction(self) -> bool:
        """Its cosine always spans the whole run."""
        is_single = "single_cycle_cos_decay" in self._names
        return bool(self.decay_fraction) and is_single and not self._has_decay_steps

    @property
    def depends_on_total(self) -> bool:
        ends_with_run = {"linear_decay", "single_cycle_cos_decay"}.intersection(self._names)
        return bool(ends_with_run or (self.decay_fraction and self._has_decay_steps))

    def __call__(self, step: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        """The rate after `step` updates of `total`. Both are float32."""
        rate = tf.constant(self.scale, tf.float32)
        for name in self._names:
            rate *= _FACTORS[name](self, step, total)
        return rate


def _warmup(s: Schedule) -> float:
    return float(max(s.warmup_steps, 1))


def _decay(s: Schedule, total: tf.Tensor) -> tf.Tensor | float:
    if s.decay_fraction:
        return tf.maximum((total - s.warmup_steps) * s.decay_fraction, 1.0)
    return float(s.decay_steps)


def _after_warmup(s: Schedule, step: tf.Tensor) -> tf.Tensor:
    return tf.maximum(step - s.warmup_steps, 0.0)


def _fall(s: Schedule, remaining: tf.Tensor) -> tf.Tensor:
    return s.final_fraction + (1 - s.final_fraction) * remaining


def _cosine(s: Schedule, half_turns: tf.Tensor) -> tf.Tensor:
    return _fall(s, (1 + tf.cos(math.pi * half_turns)) / 2)


def _linear_warmup(s: Schedule, step: tf.Tensor, _: tf.Tensor) -> tf.Tensor | float:
    return tf.minimum(step / s.warmup_steps, 1.0) if s.warmup_steps else 1.0


def _exp_decay(s: Schedule, step: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    periods = _after_warmup(s, step) / _decay(s, total)
    return s.decay_rate ** (tf.floor(periods) if s.staircase else periods)


def _single_cycle(s: Schedule, step: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    span = tf.maximum(total - s.warmup_steps, 1.0)
    return _cosine(s, tf.minimum(_after_warmup(s, step) / span, 1.0))


def _multi_cycle(s: Schedule, step: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    return _cosine(s, _after_warmup(s, step) / _decay(s, total))


_FACTORS: dict[str, Callable[[Schedule, tf.Tensor, tf.Tensor], tf.Tensor | float]] = {
    "constant": lambda s, step, total: 1.0,
    "linear_warmup": _linear_warmup,
    "rsqrt_decay": lambda s, step, total: tf.math.rsqrt(tf.maximum(step, _warmup(s))),
    "rsqrt_normalized_decay": lambda s, step, total: tf.sqrt(
        _warmup(s) / tf.maximum(step, _warmup(s))
    ),
    "linear_decay": lambda s, step, total: _fall(
        s, tf.clip_by_value((total - step) / _decay(s, total), 0.0, 1.0)
    ),
    "exp_decay": _exp_decay,
    "cosdecay": _multi_cycle,
    "single_cycle_cos_decay": _single_cycle,
    "multi_cycle_cos_decay": _multi_cycle,
    "rsqrt_hidden_size": lambda s, step, total: (s.d_model or 1) ** -0.5,
}
