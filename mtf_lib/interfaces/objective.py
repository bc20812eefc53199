"""What is optimized."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_lib.core.random import RandomStream
from mtf_lib.interfaces.frozen import FrozenModel
from mtf_lib.interfaces.loss import Gathered, Loss, MaskedBatch, Mean
from mtf_lib.interfaces.remembering import RemembersArguments
from mtf_lib.system.errors import UserError

if TYPE_CHECKING:
    from mtf_lib.jobs.loaded_run import LoadedRun

Frozen = Mapping[str, FrozenModel]
Metrics = Mapping[str, Mean | Gathered]


def named_losses(objective: "Objective", losses: Any) -> dict[str, Loss]:
    """What an objective's `losses` has returned, by name. A lone loss has the name ''."""
    named = dict(losses) if isinstance(losses, Mapping) else {"": losses}
    if not named or not all(isinstance(loss, Loss) for loss in named.values()):
        raise UserError(
            f"{type(objective).__name__}.losses must return a Loss, or a dict of them, not "
            f"{str(losses)[:80]}."
        )
    return named


def logged_means(losses: Mapping[str, Loss]) -> dict[str, Mean]:
    """The averages of some losses by their names in the logs. The first loss is also 'loss'."""
    means = {"loss": next(iter(losses.values())).mean}
    for name, loss in losses.items():
        own = {f"{name}_loss": loss.mean} if name else {}
        for key, mean in [*own.items(), *loss.metrics.items()]:
            if key in means:
                raise UserError(f"Two of the objective's figures have the name '{key}'.")
            means[key] = mean
    return means


class Objective(RemembersArguments, ABC):
    """Turns a model and a batch into the losses to minimize. Only `losses` must be written.

    Attributes:
        frozen_models: The runs whose models it reads, by a name for each. A value is a model
            directory, or that and a checkpoint: 'latest', 'best' or a step.
        on_policy: Each batch comes from `draw_batch`, which is called between the steps.
        extra_inputs: The arrays that `draw_batch` adds to a batch, written as `Model.inputs` are.
    """

    frozen_models: Mapping[str, Any] = {}
    on_policy: bool = False
    extra_inputs: Mapping[str, tuple[Any, str]] = {}

    @property
    def evaluates_as_usual(self) -> bool:
        """Whether evaluation uses the model's default objective in the place of this one.

        By default it does if this one is on policy, that is, trains on batches that it makes with
        the current model, which held-out data cannot supply.
        """
        return self.on_policy

    @abstractmethod
    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss | Mapping[str, Loss]:
        """The loss of a batch, or several by name.

        Args:
            random: The source of dropout and other noise. It is None in evaluation.
            frozen: The `frozen_models`, each to be used in a `with` statement.
        """

    def metrics(self, model: Any, batch: MaskedBatch, frozen: Frozen) -> Metrics:
        """The averages that evaluation reports, of which 'loss' decides the best checkpoint.

        By default they are those of `losses`. `frozen` holds the other runs' models that the
        objective reads, such as a teacher.
        """
        if self.evaluates_as_usual:
            return model.default_objective().metrics(model, batch, frozen)
        return logged_means(named_losses(self, self.losses(model, batch, None, frozen)))

    def derived_metrics(self, model: Any, means: Mapping[str, Any]) -> Mapping[str, float]:
        """More figures to report, from the averages of `metrics` over all the data."""
        if self.evaluates_as_usual:
            return model.default_objective().derived_metrics(model, means)
        return {}

    def draw_batch(
        self, run: "LoadedRun", batch: Mapping[str, np.ndarray], step: int
    ) -> Mapping[str, np.ndarray]:
        """On policy, the batch to train on after `step` updates, given the data's next `batch`.

        `run` has the weights as they are then. Seed what it generates by `step`, so that a resumed
        run draws the same. An on-policy objective overrides this to make its own training data,
        such as samples from the current model.
        """
        raise UserError(f"{type(self).__name__} is on policy, so it needs a method `draw_batch`.")
