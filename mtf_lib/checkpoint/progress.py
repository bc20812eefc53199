"""What a checkpoint records beside the variables."""

import math
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Progress:
    """How far a run has come.

    Attributes:
        vocabulary: The fingerprint of its vocabulary. `data` and `eval_data` are fingerprints too.
        step: The number of updates made.
        rows: How many rows of the endless shuffled stream `data` it has consumed.
        final: The run ended here, at its total or by stopping early.
        stale_evaluations: Evaluations on `eval_data` since the one at `best_step`.
        reading_rules: The version of the rules by which its data is read.
        frozen_runs: For each frozen model of its objective: the folder and the checkpoint as they
            were `requested`, and the whole `folder` and the `step` that those stood for.
        base: Under LoRA, where the weights that are not trained are. See `checkpoint/base.py`.
        as_imported: Its weights, or under LoRA its base, are still those that `mtf import` read.
        chat_date: The day on which the run began, if its chat template reads the date.
        objective: The name of the class of its objective, unless that is the model's own.
    """

    vocabulary: str
    step: int = 0
    total_steps: int = 0
    final: bool = False
    data: str = ""
    rows: int = 0
    skipped_steps: int = 0
    evaluated_step: int | None = None
    eval_data: str = ""
    best_step: int | None = None
    best_loss: float | None = None
    stale_evaluations: int = 0
    reading_rules: int = 2
    frozen_runs: dict = field(default_factory=dict)
    base: dict = field(default_factory=dict)
    as_imported: bool = False
    chat_date: str | None = None
    objective: str = ""

    def evaluated(self, eval_data: str, loss: float) -> "Progress":
        """The progress after an evaluation at this step, which may have set a new best loss.

        Losses on other data cannot be compared, so on new data any finite loss is the best.
        `eval_data` is the fingerprint of the data that `loss` was measured on.
        """
        progress = replace(self, evaluated_step=self.step)
        loss_to_beat = math.inf
        if eval_data == self.eval_data and self.best_loss is not None:
            loss_to_beat = self.best_loss
        if loss < loss_to_beat:
            return replace(
                progress,
                eval_data=eval_data,
                best_step=self.step,
                best_loss=loss,
                stale_evaluations=0,
            )
        return replace(progress, stale_evaluations=self.stale_evaluations + 1)
