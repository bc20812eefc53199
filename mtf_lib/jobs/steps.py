"""What one step of evaluation and of scoring computes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import Placement
from mtf_lib.core.step import Step, StepGraph, building
from mtf_lib.core.variable import Role, Variable, as_weights
from mtf_lib.data.examples.text import sum_by_example
from mtf_lib.data.features import Feature
from mtf_lib.interfaces.loss import Distinct, Gathered
from mtf_lib.interfaces.model import BaseModel, TokenModel
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.layers.repetition import with_automatic_loops
from mtf_lib.system.errors import UserError
from mtf_lib.system.own_settings import is_ours


def batch_inputs(graph: StepGraph, features: Iterable[Feature], rows: int) -> dict[str, mtf.Tensor]:
    """Adds an input to a step for each of `features`, with a `batch` of `rows` in front."""
    inputs = {}
    for feature in features:
        if feature.name in graph.inputs:
            raise UserError(
                f"A model's input cannot be named '{feature.name}', which the step uses."
            )
        dims = [mtf.Dimension(*dim) for dim in (("batch", rows), *feature.dims)]
        inputs[feature.name] = graph.input(feature.name, dims, tf.as_dtype(feature.dtype))
    return inputs


def evaluation_step(
    model: BaseModel,
    placement: Placement,
    rows: int,
    length: int,
    target_length: int | None = None,
    objective: LoadedObjective = LoadedObjective(),
) -> Step:
    """A step that gives `NAME/total` and `NAME/count` for each of the objective's metrics.

    They are sums over a batch of `rows` examples of `length` tokens, which the caller adds up over
    the data and divides. `placement` is the mesh and the layout. A metric that is gathered gives
    `NAME/values` and `NAME/mask` instead, and one that counts `NAME/distinct` and that mask.
    """

    def build() -> Step:
        with building(placement, model.weight_settings) as graph:
            features = objective.examples(model).features(length, target_length)
            batch = batch_inputs(graph, features, rows)
            outputs = {}
            for name, metric in objective.metrics(model, batch).items():
                if isinstance(metric, Gathered):
                    outputs[f"{name}/values"] = metric.values
                    outputs[f"{name}/mask"] = mtf.to_int32(metric.mask)
                elif isinstance(metric, Distinct):
                    outputs[f"{name}/distinct"] = metric.values
                    outputs[f"{name}/mask"] = metric.full_mask
                else:
                    outputs[f"{name}/total"] = metric.total
                    outputs[f"{name}/count"] = metric.count
            return graph.finish("evaluation", outputs)

    step = with_automatic_loops(build, is_safe=objective.is_ours and is_ours(model))
    if objective.frozen_runs or objective.reference_is_base:
        return step
    return step.made_from(model, objective.chosen, rows, length, target_length)


def scoring_step(
    model: TokenModel,
    placement: Placement,
    rows: int,
    length: int,
    target_length: int | None = None,
    *,
    counts_mistakes: bool = False,
) -> Step:
    """A step that gives each example's negative log-likelihood, `nats`, and its count of `tokens`.

    A batch has `rows` rows, each of which may hold several packed examples. With
    `counts_mistakes` it also gives the `mistakes`: the tokens that greedy decoding would not give.
    """

    def build() -> Step:
        with building(placement, model.weight_settings) as graph:
            batch = batch_inputs(graph, model.example_format.features(length, target_length), rows)
            predictions = model.predict_targets(batch)
            nats, rank = predictions.scores()
            outputs = {
                "nats": sum_by_example(nats, batch["segment"]),
                "tokens": sum_by_example(mtf.to_int32(predictions.mask), batch["segment"]),
            }
            if counts_mistakes:
                is_mistake = mtf.to_int32(mtf.greater(rank, 0))
                outputs["mistakes"] = sum_by_example(is_mistake, batch["segment"])
            return graph.finish("scoring", outputs)

    step = with_automatic_loops(build, is_safe=is_ours(model))
    return step.made_from(model, rows, length, target_length, counts_mistakes)


def model_variables(
    model: BaseModel, placement: Placement, objective: LoadedObjective = LoadedObjective()
) -> Mapping[str, Variable]:
    """The variables that a model needs outside training, found by building a small evaluation."""
    rows = placement.ways("batch")
    length = model.shortest_row
    # Rows this short may not be divisible. A model of arrays has no such rows.
    whole_rows = placement.without("length") if length else placement
    step = evaluation_step(model, whole_rows, rows, length, objective=objective)
    placement.check_names(step.graph.dimension_names)
    variables = {name: x for name, x in step.variables.items() if x.role is not Role.FROZEN}
    if placement.ways("layers") > 1:
        return variables
    # Decoding takes the layers apart, so they are not to be restored as stacks.
    return {name: replace(x, stack=None) for name, x in variables.items()}


def parameter_count(variables: Mapping[str, Variable]) -> int:
    """The number of values in the weights among `variables`, be they trained or narrow."""
    return sum(x.shape.size for x in as_weights(variables).values() if x.trainable)


def power_of_two(size: int) -> int:
    """The least power of two that holds `size`. Shapes are rounded up so that few are compiled."""
    return 1 << (size - 1).bit_length()
