"""Choosing each trial's values with Optuna, and stopping the poor ones early."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mtf_lib.jobs.metrics_log import read_metrics
from mtf_lib.system.errors import JobError, UserError, suggest
from mtf_lib.system.extras import import_extra
from mtf_lib.system.progress import log
from mtf_lib.tools.sweep.space import as_bindings, read_space
from mtf_lib.tools.sweep.trials import COMPLETE, FAILED, RUNNING, STOPPED, SweepFolder, Trial

MAX_TRIALS = 10_000
_RANDOM_TRIALS = 5
_TRIALS_BEFORE_STOPPING = 3
_MAX_FAILURES_IN_A_ROW = 5

# Trains or resumes the run in a folder, with more gin bindings. It gives the function each line
# of metrics, and stops when that returns True.
Train = Callable[[str, Sequence[str], Callable[[Mapping[str, Any]], bool]], None]


@dataclass(frozen=True)
class Goal:
    """The figure of evaluation that a sweep minimizes or maximizes."""

    metric: str
    maximize: bool

    def of(self, trial: Trial) -> float:
        """The best of a trial's evaluations."""
        return (max if self.maximize else min)(value for _, value in trial.curve)

    def ranked(self, trials: Sequence[Trial]) -> list[Trial]:
        """The complete trials, the best first."""
        complete = [trial for trial in trials if trial.state == COMPLETE]
        return sorted(complete, key=self.of, reverse=self.maximize)


class _MissingMetric(UserError):
    """No choice of values will mend this."""


class _Watcher:
    """Collects a trial's curve from its lines of metrics, and says when it should stop."""

    def __init__(self, trial: Any, metric: str) -> None:
        self._trial = trial
        self._metric = metric
        self.curve: dict[int, float] = {}
        self.is_poor = False

    def __call__(self, line: Mapping[str, Any]) -> bool:
        step = line["step"]
        figures = {k.removeprefix("eval_"): x for k, x in line.items() if k.startswith("eval_")}
        if figures and not self.is_poor and step not in self.curve:
            if self._metric not in figures:
                hint = suggest(self._metric, figures)
                raise _MissingMetric(f"Evaluation gives no '{self._metric}'.{hint}")
            value = figures[self._metric]
            if not (isinstance(value, int | float) and math.isfinite(value)):
                raise JobError(f"At step {step}, the evaluation's {self._metric} is {value}.")
            self.curve[step] = value
            self._trial.report(value, step)
            self.is_poor = self._trial.should_prune()
        return self.is_poor


class Search:
    """Runs trials in turn. Each depends only on the seed and on the records of the earlier ones.

    So a sweep that is killed and resumed tries what it would have tried anyway.
    """

    def __init__(self, folder: SweepFolder, vary: Sequence[str], goal: Goal, seed: int) -> None:
        self._optuna = import_extra("optuna", "sweep", "mtf sweep")
        self._optuna.logging.set_verbosity(self._optuna.logging.ERROR)
        self._space = read_space(self._optuna, vary)
        self._folder = folder
        self._goal = goal
        self._seed = seed

    @property
    def names(self) -> list[str]:
        """The gin names that are varied."""
        return list(self._space)

    def _as_optuna_has_it(self, trial: Trial) -> Any:
        """One that has failed counts as stopped before any result, which ranks last."""
        states = self._optuna.trial.TrialState
        is_complete = trial.state == COMPLETE
        return self._optuna.trial.create_trial(
            state=states.COMPLETE if is_complete else states.PRUNED,
            value=self._goal.of(trial) if is_complete else None,
            params=trial.values,
            distributions=self._space,
            intermediate_values=dict(trial.curve),
        )

    def _fits(self, trial: Trial) -> bool:
        """False for a failed trial from before the space was changed."""
        try:
            self._as_optuna_has_it(trial)
        except ValueError:
            return False
        return True

    def _ask(self, earlier: Sequence[Trial], values: Mapping[str, Any] | None) -> Any:
        """Optuna's next trial, which has the `values` if those are given."""
        optuna = self._optuna
        seed = (self._seed * MAX_TRIALS + len(earlier)) % 2**32
        study = optuna.create_study(
            direction="maximize" if self._goal.maximize else "minimize",
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_TRIALS_BEFORE_STOPPING),
        )
        study.add_trials(map(self._as_optuna_has_it, filter(self._fits, earlier)))
        if values is not None:
            study.enqueue_trial(dict(values))
        return study.ask(self._space)

    def _try(self, earlier: Sequence[Trial], begun: Trial | None, train: Train) -> Trial:
        """Runs the next trial to its end, or goes on with the one that has `begun`."""
        asked = self._ask(earlier, begun.values if begun else None)
        trial = begun or Trial(len(earlier), dict(asked.params))
        self._folder.save(trial)
        run = self._folder.run_of(trial.number)
        bindings = as_bindings(trial.values)
        log.info("Trial %d: %s", trial.number, ", ".join(bindings))
        watcher = _Watcher(asked, self._goal.metric)
        try:
            if not any(map(watcher, read_metrics(run))):
                train(run, bindings, watcher)
            if not watcher.curve:
                raise _MissingMetric("A sweep needs --eval_data or --holdout, and some --steps.")
        except (UserError, JobError) as error:
            log.warning("Trial %d has failed. %s", trial.number, error)
            failed = replace(trial, state=FAILED, problem=str(error))
            if isinstance(error, _MissingMetric):
                self._folder.save(failed)
                raise
            return failed
        curve = [list(point) for point in watcher.curve.items()]
        last_steps = [x.curve[-1][0] for x in earlier if x.state == COMPLETE]
        # One that is found poor at its last evaluation has not been stopped.
        is_stopped = watcher.is_poor and curve[-1][0] < max(last_steps)
        return replace(trial, state=STOPPED if is_stopped else COMPLETE, curve=curve)

    def run(self, count: int, train: Train, report: Callable[[Sequence[Trial]], None]) -> None:
        """Goes on until `count` trials have given a result. `report` gets all after each."""
        trials = self._folder.trials()
        begun = trials.pop() if trials and trials[-1].state == RUNNING else None
        report(trials)
        failures = 0
        while sum(trial.state != FAILED for trial in trials) < count:
            trial = self._try(trials, begun, train)
            begun = None
            self._folder.save(trial)
            trials.append(trial)
            report(trials)
            failures = failures + 1 if trial.state == FAILED else 0
            if failures == _MAX_FAILURES_IN_A_ROW:
                raise UserError(f"{failures} trials in a row have failed. {trial.problem}")
