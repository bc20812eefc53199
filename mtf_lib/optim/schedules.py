"""Learning rates, as products of named factors."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import tf
from mtf_lib.system.checks import check_count, check_number
from mtf_lib.system.errors import UserError, suggest
from mtf_lib.system.settings import Count, CountOrZero, NonNegative, Settings

_WITH_DECAY_STEPS = {"linear_decay", "exp_decay", "cosdecay", "multi_cycle_cos_decay"}


@dataclass(frozen=True)
class Schedule(Settings):
    """`scale` times a product of factors, such as `linear_warmup*single_cycle_cos_decay`.

    Attributes:
        factors: Names such as 'linear_warmup', joined by `*`.
        scale: Multiplies their product.
        warmup_steps: The steps over which the rate rises.
        decay_steps: The steps over which a factor of decay acts.
        decay_fraction: If set, `decay_steps` is this share of the steps after the warm-up.
        final_fraction: Where `linear_decay` and the cosines end, instead of at 0.
        decay_rate: What `exp_decay` multiplies by every `decay_steps`; in jumps if `staircase`.
        staircase: 'exp_decay' falls only once every `decay_steps`.
        d_model: For `rsqrt_hidden_size`.
    """

    factors: str = "rsqrt_decay"
    scale: NonNegative = 1.0
    _: KW_ONLY
    warmup_steps: CountOrZero = 10_000
    decay_steps: Count = 5_000
    decay_fraction: float | None = None
    final_fraction: NonNegative = 0.0
    decay_rate: NonNegative = 0.5
    staircase: bool = False
    d_model: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self._factor_names:
            if name not in _FACTORS:
                raise UserError(
                    f"Schedule.factors has the unknown factor '{name}'.{suggest(name, _FACTORS)} "
                    f"The factors are: {', '.join(_FACTORS)}."
                )
        if self.decay_fraction:  # False turns it off, as None does.
            check_number("Schedule.decay_fraction", self.decay_fraction)
        if "rsqrt_hidden_size" in self._factor_names:
            check_count("Schedule.d_model", self.d_model)

    @property
    def _factor_names(self) -> list[str]:
        return [name.strip() for name in str(self.factors).split("*")]

    @property
    def _has_decay_steps(self) -> bool:
        """Whether any factor reads `decay_steps`, or `decay_fraction` in its place."""
        return not _WITH_DECAY_STEPS.isdisjoint(self._factor_names)

    @property
    def ignores_decay_fraction(self) -> bool:
        """Whether `decay_fraction` is set in vain: a single cosine always spans the whole run."""
        is_single_cosine = "single_cycle_cos_decay" in self._factor_names
        return bool(self.decay_fraction) and is_single_cosine and not self._has_decay_steps

    @property
    def depends_on_total(self) -> bool:
        """Whether the rate at a step changes with the run's total number of steps."""
        ends_with_run = {"linear_decay", "single_cycle_cos_decay"}.intersection(self._factor_names)
        return bool(ends_with_run or (self.decay_fraction and self._has_decay_steps))

    def __call__(self, step: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        """The rate after `step` updates of `total`. Both are float32 scalars."""
        rate = tf.constant(self.scale, tf.float32)
        for name in self._factor_names:
            rate *= _FACTORS[name](self, step, total)
        return rate


def _decay_steps(schedule: Schedule, total: tf.Tensor) -> tf.Tensor | float:
    """The decay's length in steps: `decay_fraction` of those after warm-up, else `decay_steps`."""
    if schedule.decay_fraction:
        return tf.maximum((total - schedule.warmup_steps) * schedule.decay_fraction, 1.0)
    return float(schedule.decay_steps)


def _steps_since_warmup(schedule: Schedule, step: tf.Tensor) -> tf.Tensor:
    return tf.maximum(step - schedule.warmup_steps, 0.0)


def _with_floor(schedule: Schedule, factor: tf.Tensor) -> tf.Tensor:
    """Rescales a factor that falls from 1 to 0, so that it falls to `final_fraction`."""
    return schedule.final_fraction + (1 - schedule.final_fraction) * factor


def _cosine(schedule: Schedule, phase: tf.Tensor) -> tf.Tensor:
    """A wave that is 1 at phase 0, `final_fraction` at phase 1, and 1 again at phase 2."""
    return _with_floor(schedule, (1 + tf.cos(math.pi * phase)) / 2)


def _constant(schedule: Schedule, step: tf.Tensor, total: tf.Tensor) -> float:
    """The learning-rate factor 1, which leaves the rate at `scale`."""
    return 1.0


def _linear_warmup(schedule: Schedule, step: tf.Tensor, total: tf.Tensor) -> tf.Tensor | float:
    """A learning-rate factor that rises linearly from 0 to 1 over the warm-up, and stays at 1."""
    return tf.minimum(step / schedule.warmup_steps, 1.0) if schedule.warmup_steps else 1.0


def _rsqrt_decay(schedule: Schedule, step: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """The learning-rate factor 1 / sqrt(step), held at 1 / sqrt(warmup_steps) during warm-up."""
    warmup_steps = float(max(schedule.warmup_steps, 1))
    return tf.math.rsqrt(tf.maximum(step, warmup_steps))


def _rsqrt_normalized_decay(schedule: Schedule, step: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """A learning-rate factor of 1 during the warm-up, and sqrt(warmup_steps / step) after it."""
    warmup_steps = float(max(schedule.warmup_steps, 1))
    return tf.sqrt(warmup_steps / tf.maximum(step, warmup_steps))


def _linear_decay(schedule: Schedule, step: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """A learning-rate factor: from 1 linearly to `final_fraction` in the last `decay_steps`."""
    remaining = (total - step) / _decay_steps(schedule, total)
    return _with_floor(schedule, tf.clip_by_value(remaining, 0.0, 1.0))


def _exp_decay(schedule: Schedule, step: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """A learning-rate factor that decays by `decay_rate` every `decay_steps` after warm-up."""
    periods = _steps_since_warmup(schedule, step) / _decay_steps(schedule, total)
    return schedule.decay_rate ** (tf.floor(periods) if schedule.staircase else periods)


def _single_cycle_cosine(schedule: Schedule, step: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """A learning-rate factor: a cosine from 1 after warm-up to `final_fraction` at step `total`."""
    span = tf.maximum(total - schedule.warmup_steps, 1.0)
    return _cosine(schedule, tf.minimum(_steps_since_warmup(schedule, step) / span, 1.0))


def _multi_cycle_cosine(schedule: Schedule, step: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """A cosine learning-rate factor that, after warm-up, falls and rises for `decay_steps` each."""
    return _cosine(schedule, _steps_since_warmup(schedule, step) / _decay_steps(schedule, total))


def _rsqrt_hidden_size(schedule: Schedule, step: tf.Tensor, total: tf.Tensor) -> float:
    """The constant learning-rate factor 1 / sqrt(d_model)."""
    return (schedule.d_model or 1) ** -0.5


_FACTORS: dict[str, Callable[[Schedule, tf.Tensor, tf.Tensor], tf.Tensor | float]] = {
    "constant": _constant,
    "linear_warmup": _linear_warmup,
    "rsqrt_decay": _rsqrt_decay,
    "rsqrt_normalized_decay": _rsqrt_normalized_decay,
    "linear_decay": _linear_decay,
    "exp_decay": _exp_decay,
    "cosdecay": _multi_cycle_cosine,
    "single_cycle_cos_decay": _single_cycle_cosine,
    "multi_cycle_cos_decay": _multi_cycle_cosine,
    "rsqrt_hidden_size": _rsqrt_hidden_size,
}
