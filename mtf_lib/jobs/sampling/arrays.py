"""Predicting with a model of arrays."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.layout import Placement
from mtf_lib.core.step import StepGraph, building
from mtf_lib.data.features import REAL, Feature
from mtf_lib.data.rows import Rows
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.interfaces.per_example import for_each_example
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.passes import outputs_for
from mtf_lib.jobs.steps import batch_inputs
from mtf_lib.runners.base import Runner
from mtf_lib.system.errors import UserError

LONE_PREDICTION = "prediction"


class _LazyInputs(Mapping[str, mtf.Tensor]):
    """A batch that makes an array an input of the step only when the model takes it."""

    def __init__(self, graph: StepGraph, features: Sequence[Feature], rows: int) -> None:
        """A batch of `rows` examples that offers `features`, none of which is an input yet."""
        self._graph = graph
        self._rows = rows
        self._features = {feature.name: feature for feature in features}

    def __getitem__(self, name: str) -> mtf.Tensor:
        """The tensor of that name, which becomes an input of the step when first asked for."""
        if name not in self._graph.inputs:
            batch_inputs(self._graph, [self._features[name]], self._rows)
        return self._graph.inputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)


class Prediction:
    """The step that runs a model's `predict` on `rows` examples.

    Attributes:
        features: The arrays that `predict` reads.
        is_lone: It returns one tensor, and no dict. The results call that LONE_PREDICTION.
    """

    def __init__(
        self,
        model: BaseModel,
        placement: Placement,
        rows: int,
        objective: LoadedObjective = LoadedObjective(),
    ) -> None:
        features = [x for x in model.example_format.features(1) if x.name != REAL]
        with building(placement, model.weight_settings) as graph:
            batch = _LazyInputs(graph, features, rows)
            if objective.chosen:
                frozen = objective.frozen_models(model, graph)
                result = objective.chosen.predict_examples(model, batch, frozen)
            else:
                result = model.predict_examples(batch)
            self.is_lone = not isinstance(result, Mapping)
            outputs = for_each_example(model, "predict", result, LONE_PREDICTION)
            self.step = graph.finish("prediction", outputs)
        self.features = [x for x in features if x.name in graph.inputs]
        if not self.features:
            raise UserError(f"{type(model).__name__}.predict reads none of its inputs.")


class ArrayPredictor(Prediction):
    """Runs that step, with whatever weights the runner holds."""

    def __init__(
        self,
        runner: Runner,
        model: BaseModel,
        batch_size: int,
        objective: LoadedObjective = LoadedObjective(),
    ) -> None:
        self._runner = runner
        self._batch_size = runner.placement.round_up("batch", batch_size)
        super().__init__(model, runner.placement, self._batch_size, objective)

    def __call__(self, rows: Rows) -> Iterator[dict[str, np.ndarray]]:
        """The results for a batch of examples at a time, in order."""
        left = len(rows)
        for outputs in outputs_for(self._runner, self.step, rows):
            for output in outputs:
                yield {name: x[:left] for name, x in output.items()}
                left -= self._batch_size
