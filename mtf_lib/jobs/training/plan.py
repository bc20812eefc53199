"""The settings of a run's length and intervals."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from mtf_lib.jobs.training.profiling import step_range
from mtf_lib.system.settings import CountOrZero, KnownAs, Settings, Whole


@dataclass(frozen=True)
class Training(Settings):
    """How long to train, and what to do on the way. An interval of 0 means only at the end.

    Attributes:
        steps: The total, counting those of earlier launches.
        log_every: The steps between two lines of `metrics.jsonl`.
        eval_every: The steps between two evaluations.
        save_every: The steps between two checkpoints.
        patience: Stop after this many evaluations in a row without a new best. 0 never does.
        init_from: The model directory whose weights a new run starts from.
        reinitialize: Patterns of the variables that are not taken from there.
        eval_decode: Evaluations on pairs also decode them, and compare the texts.
        profile: The steps to trace, such as '10:12'.
        pictures: How many a generative model of images draws for TensorBoard, at `eval_every`.
            None is 16, unless drawing them value by value would be a large job.
    """

    steps: Annotated[CountOrZero, KnownAs("steps")] = 1000
    _: KW_ONLY
    log_every: Annotated[CountOrZero, KnownAs("log_every")] = 10
    eval_every: Annotated[CountOrZero, KnownAs("eval_every")] = 500
    save_every: Annotated[CountOrZero, KnownAs("save_every")] = 500
    patience: Annotated[CountOrZero, KnownAs("patience")] = 0
    init_from: str | None = None
    reinitialize: str | Sequence[str] = ()
    eval_decode: bool = False
    profile: str | None = None
    pictures: Annotated[int, Whole(least=0, most=256)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        step_range(self.profile)

    def next_due(self, every: int, after: int) -> int:
        """The first step past `after` that is a multiple of `every`, or else the last step."""
        return min((after // every + 1) * every, self.steps) if every else self.steps

    def is_due(self, every: int, step: int) -> bool:
        """Whether something that is done `every` so many steps, and at the end, is due."""
        return self.next_due(every, step - 1) == step
