"""What one step of evaluation and of scoring computes."""

from collections.abc import Mapping

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import Placement
from mtf_lib.core.rows import add_rows
from mtf_lib.core.step import Step, building
from mtf_lib.core.variable import Variable
from mtf_lib.data.settings import Data
from mtf_lib.models.any_model import AnyModel, batch_inputs
from mtf_lib.models.array_model import Model, sums, without_mask
from mtf_lib.models.form import REAL
from mtf_lib.models.text_model import TextModel
from mtf_lib.models.transformer import Transformer


def _by_example(x: mtf.Tensor, segment: mtf.Tensor) -> mtf.Tensor:
    """The sum over each example of each row."""
    rows, length = segment.shape
    examples = mtf.Dimension("_examples", length.size)
    return add_rows(x, examples, segment - 1, mtf.Shape([rows, examples]))


def evaluation_step(
    model: Transformer,
    placement: Placement,
    rows: int,
    length: int,
    target_length: int | None = None,
) -> Step:
    """Gives sums: `nats`, and counts of tokens and of sequences, in all and predicted right."""
    with building(placement) as graph:
        batch = batch_inputs(graph, model.form, rows, length, target_length)
        scores = model.token_scores(batch)
        scored, wrong = (
            mtf.greater(_by_example(mtf.cast(x, tf.int32), batch["segment"]), 0)
            for x in (scores.scored, mtf.greater(scores.rank, 0))
        )
        events = {
            "tokens": scores.scored,
            "right_tokens": mtf.logical_and(scores.scored, mtf.equal(scores.rank, 0)),
            "top_5_tokens": mtf.logical_and(scores.scored, mtf.less(scores.rank, 5)),
            "sequences": scored,
            "right_sequences": mtf.logical_and(scored, mtf.logical_not(wrong)),
        }
        counts = {name: mtf.reduce_sum(mtf.cast(x, tf.int32)) for name, x in events.items()}
        return graph.finish("evaluation", {"nats": mtf.reduce_sum(scores.nats), **counts})


def scoring_step(
    model: Transformer,
    placement: Placement,
    rows: int,
    length: int,
    target_length: int | None = None,
) -> Step:
    """Gives `nats` and `tokens` for each example of each row."""
    with building(placement) as graph:
        batch = batch_inputs(graph, model.form, rows, length, target_length)
        scores = model.token_scores(batch)
        terms = {"nats": scores.nats, "tokens": mtf.cast(scores.scored, tf.int32)}
        return graph.finish(
            "scoring", {name: _by_example(x, batch["segment"]) for name, x in terms.items()}
        )


def array_evaluation_step(model: Model, placement: Placement, rows: int) -> Step:
    """Gives the sum of each of the model's figures, and the number of `examples`."""
    with building(placement) as graph:
        batch = batch_inputs(graph, model.form, rows)
        totals, count = sums(model, model.loss(without_mask(batch), False), batch[REAL])
        return graph.finish("evaluation", totals | {"examples": count})


def evaluation_step_for(model: AnyModel, placement: Placement, data: Data) -> Step:
    """That of either kind of model, for batches of the shape that `data` gives."""
    rows = placement.round_up("batch", data.batch_size)
    if isinstance(model, Model):
        return array_evaluation_step(model, placement, rows)
    return evaluation_step(model, placement, rows, data.sequence_length, data.target_length)


def _some_length(model: Transformer) -> int:
    """A user's model may have weights for each place in a row."""
    return model.max_length if isinstance(model, TextModel) else 1


def model_variables(model: AnyModel, placement: Placement) -> Mapping[str, Variable]:
    """Those that it needs outside training."""
    rows = placement.ways("batch")
    if isinstance(model, Model):
        step = array_evaluation_step(model, placement, rows)
    else:
        step = scoring_step(model, placement.without("length"), rows, _some_length(model))
    placement.check_names(step.graph.dimension_names)
    return step.variables


def parameter_count(variables: Mapping[str, Variable]) -> int:
    return sum(x.shape.size for x in variables.values() if x.trainable)


def power_of_two(size: int) -> int:
    """The least that holds `size`. Shapes are rounded up so that few steps are compiled."""
    return 1 << (size - 1).bit_length()
