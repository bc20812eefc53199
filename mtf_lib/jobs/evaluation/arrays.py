"""Evaluating a user's model of arrays."""

from collections.abc import Callable
from typing import Any

from mtf_lib.data.rows import Rows
from mtf_lib.jobs.passes import sums_for
from mtf_lib.jobs.steps import array_evaluation_step
from mtf_lib.models.array_model import Model
from mtf_lib.runners.base import Runner


class ArrayEvaluator:
    """As `Evaluator`: the means of the model's figures, under the weights that the runner holds."""

    def __init__(self, runner: Runner, model: Model, batch_size: int, rows: Rows) -> None:
        self._runner, self.rows = runner, rows
        batch_size = runner.placement.round_up("batch", batch_size)
        self.step = array_evaluation_step(model, runner.placement, batch_size)
        runner.placement.check_names(self.step.graph.dimension_names)
        runner.hosts.check_alike({"evaluation data": rows.fingerprint})

    def __call__(self, give_up: Callable[[], bool] = lambda: False) -> dict[str, Any]:
        totals = sums_for(self._runner, self.step, self.rows, give_up)
        if totals is None:
            return {}
        count = int(totals.pop("examples"))
        return {name: x / max(count, 1) for name, x in totals.items()} | {"examples": count}
