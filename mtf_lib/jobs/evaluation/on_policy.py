"""Evaluating a model by what it does with held-out data, such as the rewards that it earns."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_lib.core.variable import Variable
from mtf_lib.data.rows import Rows
from mtf_lib.interfaces.objective import Objective
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import progress_bar

if TYPE_CHECKING:
    from mtf_lib.jobs.loaded_run import LoadedRun


class OnPolicyEvaluator:
    """Averages an objective's `held_out_figures` over `rows`. It is used as an `Evaluator` is."""

    def __init__(self, run: "LoadedRun", objective: Objective, rows: Rows) -> None:
        self._run = run
        self._objective = objective
        self.rows = rows
        run.runner.hosts.check_alike({"evaluation data": rows.fingerprint})

    @property
    def variables(self) -> Mapping[str, Variable]:
        """The variables that must be on the devices before it evaluates."""
        return self._run.variables_of_evaluation

    def _batches(self) -> Any:
        """The rows in order, a microbatch at a time. Every host gets all of them."""
        size = self._run.microbatch.batch_size
        return self.rows.once(size, range(size))

    def prepare(self) -> None:
        """Tries the first batch, to compile its steps and show any error before training."""
        self._objective.held_out_figures(self._run, next(self._batches()))

    def __call__(self, give_up: Callable[[], bool] = lambda: False) -> dict[str, Any]:
        """The figures' means by name. It is empty if `give_up` returns True between two batches."""
        parts: dict[str, list[np.ndarray]] = defaultdict(list)
        for batch in progress_bar("Evaluation", iterable=self._batches(), leave=False):
            for name, values in self._objective.held_out_figures(self._run, batch).items():
                parts[name].append(np.asarray(values, np.float64))
            if give_up():
                return {}
        known = {name: np.ma.masked_invalid(np.concatenate(x)) for name, x in parts.items()}
        means = {name: float(x.mean()) for name, x in known.items() if x.count()}
        if "loss" not in means:
            raise UserError(f"{type(self._objective).__name__} has scored no held-out example.")
        return {"loss": means["loss"], "examples": len(self.rows), **means}
