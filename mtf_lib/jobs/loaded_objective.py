"""An objective together with the frozen models that it reads."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import StepGraph
from mtf_lib.data.examples.base import Examples
from mtf_lib.data.features import REAL, Feature, declared_features
from mtf_lib.interfaces.frozen import FrozenModel, FrozenRun, base_model
from mtf_lib.interfaces.loss import Distinct, Gathered, Loss, MaskedBatch, Mean
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.interfaces.objective import (
    REFERENCE,
    Frozen,
    Metrics,
    Objective,
    logged_means,
    named_losses,
)
from mtf_lib.system.errors import UserError
from mtf_lib.system.own_settings import is_our_class

# The logs give these names to figures of their own.
_RESERVED_NAMES = {
    *("step", "epoch", "nats", "tokens", "examples", "learning_rate", "gradient_norm"),
    *("skipped", "skipped_steps", "tokens_per_second", "input_wait", "flop_utilization"),
}


class _FrozenModels(Mapping[str, Any]):
    """An objective's frozen models within one step. A run is opened only if its model is used."""

    def __init__(self, objective: "LoadedObjective", model: BaseModel, graph: StepGraph) -> None:
        """Offers the objective's frozen models, such as a teacher, for use in `graph`."""
        self._runs = objective.frozen_runs
        self._names = [*self._runs, *([REFERENCE] if objective.reference_is_base else [])]
        self._model = model
        self._graph = graph

    def __getitem__(self, name: str) -> Any:
        """Opens the frozen run of that name, and gives its model for use in this step's graph."""
        if name in self._names and name not in self._runs:
            return base_model(self._model, self._graph)
        return FrozenModel(self._runs[name](), self._graph)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True)
class LoadedObjective:
    """Calls an objective, and checks what it returns.

    Attributes:
        chosen: The run's objective. None stands for the model's own.
        frozen_runs: For each frozen model, a function that opens its run, once.
        reference_is_base: The objective's reference is the model itself, with its adapters off.
    """

    chosen: Objective | None = None
    frozen_runs: Mapping[str, Callable[[], FrozenRun]] = field(default_factory=dict)
    reference_is_base: bool = False

    @property
    def is_ours(self) -> bool:
        """Whether this package has the code of the objective's steps."""
        return self.chosen is None or is_our_class(self.chosen)

    def of(self, model: BaseModel) -> Objective:
        """The training objective that was chosen for the run, or else the model's default one."""
        return self.chosen or model.default_objective()

    def examples(self, model: BaseModel) -> Examples:
        """How the objective's data is read, and which arrays a batch of it has."""
        return self.of(model).examples(model)

    def frozen_models(self, model: BaseModel, graph: StepGraph) -> Frozen:
        """The objective's frozen models by name, for use in `graph`."""
        return _FrozenModels(self, model, graph)

    def _masked(self, model: BaseModel, tensors: Batch) -> MaskedBatch:
        """A step's inputs for an objective: the tensors by name, and a mask of what to predict."""
        named = {name: x for name, x in tensors.items() if name != REAL}
        return MaskedBatch(named, self.examples(model).mask(tensors))

    def open_frozen_runs(self) -> list[FrozenRun]:
        """Opens the saved runs of the models that the objective only reads, such as a teacher."""
        return [open_run() for open_run in self.frozen_runs.values()]

    def extra_features(self, model: BaseModel) -> tuple[Feature, ...]:
        """The names, shapes and types of the arrays that the objective adds to a training batch.

        Only an on-policy objective, which makes its own batches with the model, may have any.
        """
        objective = self.of(model)
        name = type(objective).__name__
        if objective.extra_inputs and not objective.on_policy:
            raise UserError(f"{name}.extra_inputs come from `draw_batch`, so set on_policy = True.")
        return declared_features(f"{name}.extra_inputs", objective.extra_inputs)

    def _check_names(self, model: BaseModel, means: Metrics) -> None:
        """Refuses a figure whose name would be mixed up with one of the logs' own."""
        source = f"{type(self.chosen).__name__}" if self.chosen else f"{type(model).__name__}.loss"
        taken = means.keys() & _RESERVED_NAMES
        if taken:
            raise UserError(f"{source} gives '{min(taken)}', a name that the logs use.")

    def losses(self, model: BaseModel, tensors: Batch, random: RandomStream) -> dict[str, Loss]:
        """The training losses of a batch, by name. A lone loss has the name ''."""
        objective = self.of(model)
        batch = self._masked(model, tensors)
        frozen = self.frozen_models(model, batch.mask.graph)
        losses = named_losses(objective, objective.losses(model, batch, random, frozen))
        self._check_names(model, logged_means(losses))
        return losses

    def metrics(self, model: BaseModel, tensors: Mapping[str, mtf.Tensor]) -> Metrics:
        """The averages that evaluation reports for a batch, by name."""
        objective = self.of(model)
        batch = self._masked(model, tensors)
        means = objective.metrics(model, batch, self.frozen_models(model, batch.mask.graph))
        is_dict = isinstance(means, Mapping) and all(
            isinstance(x, Mean | Gathered | Distinct) for x in means.values()
        )
        if not (is_dict and isinstance(means.get("loss"), Mean)):
            raise UserError(
                f"{type(objective).__name__}.metrics must return a dict with a Mean for each "
                "figure, and 'loss' among them."
            )
        self._check_names(model, means)
        return means
