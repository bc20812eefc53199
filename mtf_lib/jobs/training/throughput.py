"""How fast training goes."""

import functools
from dataclasses import asdict, dataclass

from mtf_lib.cluster.hardware import peak_flops
from mtf_lib.core.step import Step
from mtf_lib.core.work import work_of
from mtf_lib.runners.base import Runner
from mtf_lib.system.progress import log


@dataclass(frozen=True)
class Speed:
    """How fast some steps were.

    Attributes:
        flop_utilization: The share of the devices' peak rate that the model's products used.
        input_wait: The share of the time for which the devices waited for data.
    """

    tokens_per_second: int
    flop_utilization: float | None
    input_wait: float

    @property
    def figures(self) -> dict[str, float]:
        """The values that are known, by their names in the logs."""
        return {name: x for name, x in asdict(self).items() if x is not None}


class Speedometer:
    """Measures the speed of a training step. `unit` is what it counts: 'tokens' or 'examples'."""

    def __init__(self, runner: Runner, step: Step, unit: str) -> None:
        """Prepares to measure a training step's throughput, FLOP utilization and wait for input.

        `unit` is what the throughput counts: 'tokens' or 'examples'.
        """
        self._wait = runner.input_wait
        self._waited = runner.input_wait.seconds
        self._unit = unit
        self._runner = runner
        self._step = step

    @functools.cached_property
    def _peak(self) -> float | None:
        """The devices' peak rate. A CPU's is measured, so that waits until compiling is over."""
        runner = self._runner
        return peak_flops(runner.device_kind, runner.placement.mesh.size, runner.hosts.count)

    @functools.cached_property
    def _flops(self) -> float:
        return work_of(self._step).model_flops

    def _utilization(self, seconds_per_step: float) -> float | None:
        """The share of the peak rate that steps this long use. None if the peak is not known."""
        if self._peak and self._flops > self._peak * seconds_per_step:
            # A CPU's peak is measured, and other work must have slowed that down.
            log.info("MFU is left out: the steps are faster than the devices' measured peak")
            self._peak = None
        return self._peak and round(self._flops / (self._peak * seconds_per_step), 4)

    def restart(self) -> None:
        """Counts the wait for input from now on."""
        self._waited = self._wait.seconds

    def reading(self, tokens: int, steps: int, seconds_per_step: float) -> Speed:
        """The speed of the `steps` since `restart`, which had `tokens` in all."""
        seconds = steps * seconds_per_step
        return Speed(
            round(tokens / seconds),
            self._utilization(seconds_per_step),
            round((self._wait.seconds - self._waited) / seconds, 4),
        )

    def in_words(self, speed: Speed) -> str:
        """A speed, as the progress bar shows it."""
        used = "" if speed.flop_utilization is None else f", {speed.flop_utilization:.0%} MFU"
        return (
            f"{speed.tokens_per_second:,} {self._unit}/s{used}, {speed.input_wait:.0%} input wait"
        )
