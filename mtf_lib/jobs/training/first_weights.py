"""The values that a launch of training begins with: a checkpoint's, another run's, or new ones."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from mtf_lib.checkpoint.reading import Checkpoint, all_checkpoints, checkpoints
from mtf_lib.checkpoint.writing import set_aside
from mtf_lib.core.narrow_form import FLOAT32
from mtf_lib.core.patterns import matching
from mtf_lib.core.variable import Role, Variable, as_weights, narrow_forms
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.jobs.restoring import (
    StoredVariables,
    agreed_candidates,
    check_none_is_narrow,
    everything,
    restore_first,
)
from mtf_lib.jobs.training import lora_base
from mtf_lib.jobs.training.plan import Training
from mtf_lib.jobs.training.warm_start import warm_start
from mtf_lib.runners.base import Runner
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


@dataclass(frozen=True)
class FirstWeights:
    """Puts a run's variables on the devices, before its first step.

    Attributes:
        adapters_start_afresh: Those of `--init_from` are merged into the base, so that the base is
            the model that the run begins as.
    """

    model: BaseModel
    vocabulary: Vocabulary
    plan: Training
    seed: int
    adapters_start_afresh: bool = False

    def resume(
        self, runner: Runner, variables: Mapping[str, Variable], model_dir: str
    ) -> Checkpoint | None:
        """Restores the last intact checkpoint, if there is any, and moves damaged ones aside."""
        if not runner.hosts.exchange("restore", bool(checkpoints(model_dir)))[0]:
            return None
        choices = agreed_candidates(runner, model_dir)

        def in_the_same_form(
            checkpoint: Checkpoint, weights: Mapping[str, Variable]
        ) -> StoredVariables:
            """All of a checkpoint's variables, unless the next save would round or widen any."""
            self._check_same_forms(checkpoint, variables)
            return everything(checkpoint, weights)

        resumed, stored = restore_first(
            runner, choices, variables, self.vocabulary, in_the_same_form
        )
        if stored.fresh:
            runner.initialize([variables[name] for name in stored.fresh], self.seed)
        if runner.hosts.is_leader:
            for damaged in choices[: choices.index(resumed)]:
                set_aside(damaged)
            for unmarked in (x for x in all_checkpoints(model_dir) if x.has_lost_marker):
                set_aside(unmarked)
        return resumed

    def _check_same_forms(self, checkpoint: Checkpoint, variables: Mapping[str, Variable]) -> None:
        """Refuses to resume with other weights narrow, or other weights trained under LoRA.

        The run's next checkpoints would replace those that hold the only other copy.
        """
        saved = {name: form.format for name, form in checkpoint.narrow.items()}
        wanted = {name: form.format for name, form in narrow_forms(variables).items()}
        advice = "Give this run as --init_from of a new --model_dir."
        for name in sorted(saved.keys() | wanted.keys()):
            if saved.get(name) != wanted.get(name):
                raise UserError(
                    f"{checkpoint.folder} holds '{name}' in {saved.get(name, FLOAT32)}, and this "
                    f"launch would hold it in {wanted.get(name, FLOAT32)}. {advice}"
                )
        in_base = self.model.weight_settings.base_names(variables)
        if checkpoint.progress.base and in_base != set(checkpoint.roles.in_base):
            raise UserError(
                f"{checkpoint.folder} is of a LoRA run that trains other weights. {advice}"
            )

    def start(self, runner: Runner, variables: Mapping[str, Variable]) -> lora_base.Origin | None:
        """Gives a new run's variables their first values, or those of `--init_from`.

        Returns what was taken from that run, if there is one.
        """
        loaded: set[str] = set()
        origin = None
        if self.plan.init_from:
            weights = {name: x for name, x in variables.items() if x.role is not Role.OPTIMIZER}
            choices = agreed_candidates(runner, files.absolute(self.plan.init_from))
            renewed = matching(
                "Training.reinitialize", self.plan.reinitialize, list(as_weights(weights))
            )
            if self.adapters_start_afresh:
                renewed = {*renewed, *(name for name, x in variables.items() if x.adapter)}
            view = functools.partial(warm_start, reinitialized=renewed)
            checkpoint, stored = restore_first(runner, choices, weights, self.vocabulary, view)
            loaded = weights.keys() - stored.fresh
            origin = lora_base.Origin(checkpoint, stored.unchanged)
            origin.check_no_adapter_is_rounded_away(variables)
        elif self.model.weight_settings.lora:
            log.warning("Without --init_from, LoRA adapts a base of random weights.")
        fresh = [x for name, x in variables.items() if name not in loaded]
        check_none_is_narrow(fresh)
        if fresh:
            runner.initialize(fresh, self.seed)
        return origin
