"""What is optimized."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mtf_lib.core.random import RandomStream
from mtf_lib.data.examples.base import Examples
from mtf_lib.interfaces.frozen import FrozenModel
from mtf_lib.interfaces.loss import Distinct, Gathered, Loss, MaskedBatch, Mean
from mtf_lib.interfaces.remembering import RemembersArguments
from mtf_lib.system.errors import UserError

if TYPE_CHECKING:
    from mtf_lib.jobs.loaded_run import LoadedRun

Frozen = Mapping[str, FrozenModel]
Metrics = Mapping[str, Mean | Gathered | Distinct]

REFERENCE = "reference"
_USUAL_WIDTH = 1024
_HIGHEST_RATE = 0.002


def named_losses(objective: "Objective", losses: Any) -> dict[str, Loss]:
    """What an objective's `losses` has returned, by name. A lone loss has the name ''."""
    named = dict(losses) if isinstance(losses, Mapping) else {"": losses}
    if not named or not all(isinstance(loss, Loss) for loss in named.values()):
        raise UserError(
            f"{type(objective).__name__}.losses must return a Loss, or a dict of them, not "
            f"{str(losses)[:80]}."
        )
    return named


def logged_means(losses: Mapping[str, Loss]) -> dict[str, Mean | Distinct]:
    """The averages of some losses by their names in the logs. The first loss is also 'loss'."""
    means: dict[str, Mean | Distinct] = {"loss": next(iter(losses.values())).mean}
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
        own_vocabularies: Those of the frozen models that need not share the run's vocabulary.
        uses_reference: `frozen["reference"]` is the model as it was when the run began: that of
            `--init_from`, or under LoRA the base. `frozen_models` may name another.
        rate_times_width: If set, it trains by default with AdamW, at this over `d_model`.
        compares_rows: Even in evaluation, its figures depend on which examples share a batch.
        stays_with_the_model: A run that starts from this one with `--init_from` keeps it.
        evaluates_on_policy: Evaluation is by `held_out_figures`, and not by `metrics`.
        on_policy: Each batch comes from `draw_batch`, which is called between the steps.
        extra_inputs: The arrays that `draw_batch` adds to a batch, written as `Model.inputs` are.
    """

    frozen_models: Mapping[str, Any] = {}
    own_vocabularies: Collection[str] = ()
    uses_reference: bool = False
    rate_times_width: ClassVar[float | None] = None
    compares_rows: ClassVar[bool] = False
    stays_with_the_model: ClassVar[bool] = False
    evaluates_on_policy: bool = False
    on_policy: bool = False
    extra_inputs: Mapping[str, tuple[Any, str]] = {}

    def examples(self, model: Any) -> Examples:
        """How its data is read, and which arrays a batch has. By default, as the model says."""
        return model.example_format

    def default_rate(self, model: Any) -> float | None:
        """Its own learning rate for this model, if it has one.

        Adam's best rate falls as a model widens, and LoRA's is about ten times the whole model's.
        """
        if self.rate_times_width is None:
            return None
        rate = self.rate_times_width / getattr(model, "d_model", _USUAL_WIDTH)
        rate *= 10 if model.weight_settings.lora else 1
        return float(f"{min(rate, _HIGHEST_RATE):.2g}")

    def prepare(self, run: "LoadedRun", batch_size: int) -> None:
        """Is called once before training, to refuse early what would fail in `draw_batch`."""

    def held_out_figures(
        self, run: "LoadedRun", batch: Mapping[str, np.ndarray]
    ) -> Mapping[str, np.ndarray]:
        """If it `evaluates_on_policy`: some figures for each row of a batch of held-out data.

        Evaluation reports their means, without any NaN. The lowest 'loss' is the best.
        """
        raise UserError(f"{type(self).__name__} needs a method `held_out_figures`.")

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

    def predict_examples(self, model: Any, batch: Any, frozen: Frozen) -> Any:
        """A result for each example of a batch of arrays. By default the model's `predict`."""
        return model.predict_examples(batch)

    def derived_metrics(self, model: Any, means: Mapping[str, Any]) -> Mapping[str, float]:
        """More figures to report, from the averages of `metrics` over all the data."""
        if self.evaluates_as_usual:
            return model.default_objective().derived_metrics(model, means)
        return {}

    def draw_batch(
        self, run: "LoadedRun", batch: Mapping[str, np.ndarray], step: int
    ) -> Mapping[str, Any]:
        """On policy, the batch to train on after `step` updates, given the data's next `batch`.

        `run` has the weights as they are then. Seed what it generates by `step`, so that a resumed
        run draws the same. An on-policy objective overrides this to make its own training data,
        such as samples from the current model. Any 'samples' that it gives beside the arrays, a
        list of dicts, go to `training_samples.jsonl`.
        """
        raise UserError(f"{type(self).__name__} is on policy, so it needs a method `draw_batch`.")

    def saved_state(self, run: "LoadedRun") -> Mapping[str, np.ndarray]:
        """Arrays of the host's that each checkpoint is to keep. They must not change afterwards."""
        return {}

    def restore_state(self, run: "LoadedRun", state: Mapping[str, np.ndarray]) -> None:
        """Is given those arrays when a run resumes, after `prepare`."""
