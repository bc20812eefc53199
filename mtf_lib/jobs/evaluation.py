"""The loss over a whole data set."""

import math
from collections.abc import Callable
from typing import Any

from mtf_lib.core.progress import progress_bar
from mtf_lib.data.rows import Rows
from mtf_lib.jobs.pace import Pace
from mtf_lib.jobs.steps import evaluation_step
from mtf_lib.models.language_model import LanguageModel
from mtf_lib.runners.base import Runner


class Evaluator:
    """Evaluates whatever weights the runner holds."""

    def __init__(self, runner: Runner, model: LanguageModel, rows: Rows, batch_size: int) -> None:
        self._runner, self.rows = runner, rows
        self._batch_size = runner.placement.round_up("batch", batch_size)
        self.step = evaluation_step(model, runner.placement, self._batch_size, rows.length)
        runner.placement.check_names(self.step.graph.dimension_names)
        runner.hosts.check_alike({"evaluation data": rows.fingerprint})

    def __call__(self, give_up: Callable[[], bool] = lambda: False) -> dict[str, Any]:
        """The figures, or none at all if `give_up` ends it early."""
        runner, pace = self._runner, Pace(self._runner.hosts, "evaluation")
        batches = self.rows.once(self._batch_size, runner.local_rows(self._batch_size))
        left = math.ceil(len(self.rows) / self._batch_size)
        nats, tokens = 0.0, 0
        with (
            runner.running(self.step, batches) as advance,
            progress_bar("Evaluating", total=left, unit=" batches", leave=False) as bar,
        ):
            while left:
                outputs = pace.advance(advance, left)
                nats = sum((float(output["nats"]) for output in outputs), nats)
                tokens += sum(int(output["tokens"]) for output in outputs)
                left -= len(outputs)
                bar.update(len(outputs))
                if left and give_up():
                    return {}
        loss = nats / tokens
        return {
            "loss": loss,
            "tokens": tokens,
            "perplexity": math.inf if loss > 700 else math.exp(loss),
        }
