"""The training loop: when to log, evaluate, save and stop."""

import math
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.writing import Retention
from mtf_lib.cluster.signals import StopRequest
from mtf_lib.jobs.loaded_run import AnyEvaluator, LoadedRun
from mtf_lib.jobs.strides import Strides
from mtf_lib.jobs.training.batches import TrainingBatches
from mtf_lib.jobs.training.pictures import Pictures
from mtf_lib.jobs.training.plan import Training
from mtf_lib.jobs.training.profiling import Profiler, step_range
from mtf_lib.jobs.training.run_folder import RunFolder
from mtf_lib.jobs.training.saving import BackgroundSaver
from mtf_lib.jobs.training.throughput import Speed, Speedometer
from mtf_lib.runners.base import Advance, Arrays
from mtf_lib.system.errors import Interrupted, SharedError
from mtf_lib.system.progress import Bar, log, progress_bar

MAX_SKIPS_IN_A_ROW = 100

# Is given each line of metrics, and the run with the weights of that step. True ends training.
Callback = Callable[[dict[str, Any], LoadedRun], object]


@dataclass(kw_only=True)
class TrainingLoop:
    """Trains a run whose variables are on the devices, from `progress` to the end of `plan`."""

    run: LoadedRun
    batches: TrainingBatches
    plan: Training
    retention: Retention
    evaluator: AnyEvaluator | None
    folder: RunFolder
    saver: BackgroundSaver
    progress: Progress
    stop: StopRequest
    callbacks: Sequence[Callback] = ()
    pictures: Pictures | None = None

    def __post_init__(self) -> None:
        """Sets up the pacing, timing and profiling of steps, and what the loop keeps track of."""
        self._runner = self.run.runner
        self.run.step = self.progress.step
        self._strides = Strides(self._runner, "training", self._runner.min_steps_at_once)
        unit = self.run.examples.count_names[0]
        self._speedometer = Speedometer(self._runner, self.batches.step, unit)
        traced = step_range(self.plan.profile)
        self._profiler = Profiler(self._runner, self.folder.path, traced)
        if traced and not (self.progress.step < traced[-1] and traced[0] <= self.plan.steps):
            log.warning("This launch runs none of the steps of --profile %s.", self.plan.profile)
        self._skips_in_a_row = 0
        self._stop_signal = 0
        self._callback_has_stopped = False
        self._has_paused = False
        self._line_for_callbacks: dict[str, Any] | None = None

    def train(self) -> Progress:
        """Runs to the end, or until something stops it. The last step is saved either way."""
        if self.evaluator and self.progress.step < self.plan.steps:
            self.evaluator.prepare()
        try:
            with progress_bar("Training", total=self.plan.steps, initial=self.progress.step) as bar:
                if self._owes_evaluation():
                    self._evaluate()
                while not (self._has_ended() or self._is_stopping()):
                    self._train_and_evaluate(bar)
            self._save()
            if self._callback_has_stopped:  # Its step may have been saved before that was known.
                self.saver.amend(self._progress_to_save())
        finally:
            self.saver.wait()
            self._profiler.close()
        if self._stop_signal and not self._progress_to_save().final:
            raise Interrupted(
                f"Stopped by {signal.Signals(self._stop_signal).name}, and saved step "
                f"{self.progress.step}. Run the same command to go on.",
                self._stop_signal,
            )
        if self._out_of_patience():
            log.info(
                "Stopped early: the best evaluation is still that of step %s",
                self.progress.best_step,
            )
        return self.progress

    def _train_and_evaluate(self, bar: Bar) -> None:
        """Trains up to the next evaluation, runs it, and saves any checkpoint that is due there."""
        every = self.plan.eval_every if self.evaluator or self.pictures else 0
        end = self.plan.next_due(every, self.progress.step)
        while self.progress.step < end and not self._is_stopping():
            self._train_towards(end, bar)
        # If an evaluation or a drawing is to end the process, it is most likely the first.
        if end == self._next_save(end - 1) or not self._has_paused:
            self._save()
        self._has_paused = True
        if self.pictures and not self._is_stopping():
            with self._saving_on_failure():
                self.pictures.draw(end)
        self._evaluate()
        if self.progress.best_step == end and self.retention.keep_best:
            self._save()

    def _next_save(self, after: int) -> int:
        """The first step past `after` at which a checkpoint is due."""
        intervals = self.plan.save_every, self.retention.keep_every
        return min(self.plan.next_due(every, after) for every in intervals)

    def _train_towards(self, end: int, bar: Bar) -> None:
        """Runs steps up to `end`, or up to where a callback or the objective needs the devices."""
        pause = end
        if self.callbacks:
            pause = min(end, self.plan.next_due(self.plan.log_every, self.progress.step))
        with self._saving_on_failure(is_drawing=True):
            batches, pause = self.batches.upto(self.progress, pause)
        with self._runner.running(self.batches.step, batches) as advance:
            while self.progress.step < pause:
                if self._stop_signal:  # The weights are those of the last step that was started.
                    pause = self.progress.step + self._strides.in_flight
                    if not self._strides.in_flight:
                        break
                next_save = self._next_save(self.progress.step)
                self._run_a_stride(advance, min(pause, next_save), bar)
                if self.progress.step == next_save < end:
                    self._save()
        self._call_callbacks()

    def _run_a_stride(self, advance: Advance, goal: int, bar: Bar) -> None:
        """Runs a burst of steps, at most up to step `goal`, and then logs and checks their results.

        `advance(n)` runs the next n training steps, and returns the outputs of each.
        """
        goal = self._profiler.reach(self.progress.step, goal)
        self._speedometer.restart()
        outputs = self._strides.advance(
            advance, goal - self.progress.step, lambda: self.stop.number
        )
        tokens = sum(int(output["tokens"]) for output in outputs)
        speed = self._speedometer.reading(tokens, len(outputs), self._strides.seconds_per_step)
        losses = [self._record(output, speed) for output in outputs]
        words = self._speedometer.in_words(speed)
        bar.set_postfix_str(f"loss {np.mean(losses):.4f}, {words}", refresh=False)
        bar.update(len(outputs))
        self.folder.flush_if_due()
        self.saver.check()
        self._stop_signal = self._strides.signal

    def _check_not_diverged(self, step: int, loss: float, norm: float, skipped: bool) -> None:
        """Ends the run if a step was taken with a non-finite value, or too many were skipped.

        `norm` is the gradient's norm. `skipped` says that the step's update was discarded as bad.
        """
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise self.saver.diverged(
                f"The {MAX_SKIPS_IN_A_ROW} steps up to step {step} were skipped"
            )
        if skipped:
            log.warning("Skipped step %d: gradient norm %.4g.", step, norm)
            return
        for name, value in ("loss", loss), ("gradient", norm):
            if not math.isfinite(value):
                raise self.saver.diverged(f"The {name} is non-finite ({value}) at step {step}")

    def _record(self, output: Arrays, speed: Speed) -> float:
        """Counts one step, logs its outputs if that is due, and gives its loss."""
        figures = {name: value.tolist() for name, value in output.items()}
        step = self.progress.step + 1
        skipped = figures.pop("skipped", None)
        loss = figures.pop("nats") / (figures["tokens"] or 1)
        self._check_not_diverged(step, loss, figures["gradient_norm"], bool(skipped))
        self.progress = replace(
            self.progress,
            step=step,
            rows=self.progress.rows + self.batches.batch_size,
            skipped_steps=self.progress.skipped_steps + bool(skipped),
        )
        self.run.step = step
        if self.plan.is_due(self.plan.log_every, step):
            self.folder.log_samples(step, self.batches.samples)
            if skipped is not None:
                figures["skipped_steps"] = self.progress.skipped_steps
            epochs = self.batches.rows.epochs(self.progress.rows)
            if epochs:
                figures["epoch"] = epochs
            self._log({"step": step, "loss": loss, **figures, **speed.figures})
        if step == self.plan.steps:
            log.info("Step %d: loss %.4f, %s", step, loss, self._speedometer.in_words(speed))
        return loss

    def _log(self, line: dict[str, Any]) -> None:
        """Adds a line to the run's metrics, and keeps it for the callbacks."""
        self.folder.log(line)
        self._line_for_callbacks = line

    def _call_callbacks(self) -> None:
        """Gives each callback the newest line of metrics, if they have not had it."""
        line = self._line_for_callbacks
        self._line_for_callbacks = None
        if line is None or not self.callbacks:
            return
        with self._saving_on_failure():
            answers = [callback(dict(line), self.run) for callback in self.callbacks]
        asks_to_stop = any(answer is True or answer is np.True_ for answer in answers)
        if any(self._runner.hosts.largest("callbacks", [asks_to_stop])):
            log.info("A callback has ended training at step %d", self.progress.step)
            self._callback_has_stopped = True

    def _check_for_signal(self) -> bool:
        """Whether any host has had a signal to stop. They all then stop, at one step."""
        (self._stop_signal,) = self._runner.hosts.largest("stop", [self.stop.number])
        return bool(self._stop_signal)

    def _is_stopping(self) -> bool:
        """Whether a signal or a callback has asked for training to stop."""
        return bool(self._stop_signal) or self._callback_has_stopped

    def _evaluate(self) -> None:
        """Evaluates the present weights, and records the result in the metrics and the progress."""
        if self.evaluator is None or self._is_stopping():
            return
        self.saver.wait()  # The checkpoint is complete, and its copy is out of memory.
        step = self.progress.step
        with self._saving_on_failure():
            result = self.evaluator(self._check_for_signal)
        if not result:
            return
        self.progress = self.progress.evaluated(self.evaluator.rows.fingerprint, result["loss"])
        self._log({"step": step} | {f"eval_{name}": x for name, x in result.items()})
        log.info("Step %d: evaluation loss %.4f", step, result["loss"])
        self._has_paused = True
        if self.saver.saved_step == step:
            self.folder.flush()
            self.saver.amend(self._progress_to_save())
        self._call_callbacks()

    @contextmanager
    def _saving_on_failure(self, is_drawing: bool = False) -> Iterator[None]:
        """Saves the present step if the work inside fails, unless other hosts may not know.

        A failure while it `is_drawing` a batch leaves an objective's state unfit to be saved.
        """
        try:
            yield
        except Exception as error:
            can_save = self._runner.hosts.count == 1 or isinstance(error, SharedError)
            if can_save and self.progress.step:
                with suppress(Exception):  # The first error is the one to report.
                    if not (is_drawing and self.batches.objective.saved_state(self.run)):
                        self._save()
                    self.saver.wait()
            raise

    def _out_of_patience(self) -> bool:
        """Whether `patience` evaluations in a row have brought no new best."""
        progress = self.progress
        if self.evaluator is None or self.evaluator.rows.fingerprint != progress.eval_data:
            return False
        return 0 < self.plan.patience <= progress.stale_evaluations

    def _has_ended(self) -> bool:
        """Whether the run has reached its last step, has stopped improving, or was told to end."""
        is_over = self.progress.step >= self.plan.steps
        return is_over or self._out_of_patience() or self._callback_has_stopped

    def _owes_evaluation(self) -> bool:
        """Whether an evaluation is due at this step, and has not been made.

        That happens when a run is stopped between saving a step and evaluating it.
        """
        step = self.progress.step
        is_due = step and self.evaluator and self.plan.is_due(self.plan.eval_every, step)
        return bool(is_due) and self.progress.evaluated_step != step

    def _progress_to_save(self) -> Progress:
        """The progress, marked as final if nothing is left to do."""
        return replace(self.progress, final=self._has_ended() and not self._owes_evaluation())

    def _save(self) -> None:
        """Starts to save the present step, unless that is saved already."""
        if self.saver.saved_step != self.progress.step:
            # A resume keeps the lines up to its checkpoint, so they must all be there first.
            self.folder.flush()
            self.saver.save(self._progress_to_save(), self.batches.objective.saved_state(self.run))
            self.folder.save_config()
