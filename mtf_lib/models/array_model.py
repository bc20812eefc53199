"""A user's model of arrays, such as a classifier."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch, divisor
from mtf_lib.layers.context import Report
from mtf_lib.models.form import REAL, Feature, Form, Kind
from mtf_lib.models.loss import Loss
from mtf_lib.system.checks import check_choice
from mtf_lib.system.errors import UserError

_DTYPES = ("float32", "int32", "bool")
# The logs give these names to figures of their own.
_TAKEN = {
    *("step", "epoch", "nats", "tokens", "examples", "learning_rate", "gradient_norm"),
    *("skipped", "skipped_steps", "tokens_per_second", "input_wait", "flop_utilization"),
}


class Model(ABC):
    """Write `inputs` and `loss`, and `predict` to use it afterwards.

    Attributes:
        inputs: The shape and type of each array of one example, such as
            `{"image": ("rows:8,columns:8", "float32"), "label": ("", "int32")}`. In a batch, each
            has the dimension `batch` in front.
    """

    inputs: Mapping[str, tuple[Any, str]]

    @abstractmethod
    def loss(self, batch: Batch, training: bool) -> mtf.Tensor | Mapping[str, mtf.Tensor]:
        """Each example's loss, or a dict of that, as "loss", and of other figures to average.

        If training is to minimize something other than the loss that it logs, that is "objective".
        """

    def loss_and_report(self, batch: Batch, training: bool) -> tuple[Any, Report]:
        """For a model whose layers have something to report, as experts do."""
        return self.loss(batch, training), Report()

    def predict(self, batch: Batch) -> mtf.Tensor | Mapping[str, mtf.Tensor]:
        """Results for each example. It needs only the arrays that it takes from `batch`."""
        raise UserError(f"{type(self).__name__} has no method `predict`.")

    @property
    def form(self) -> Form:
        name, inputs = type(self).__name__, getattr(self, "inputs", None)
        example = """such as {"x": ("pixels:64", "float32")}"""
        if not (isinstance(inputs, Mapping) and inputs):
            raise UserError(f"{name} needs the attribute `inputs`, {example}.")
        features = []
        for key, description in inputs.items():
            try:
                shape, dtype = description
                dims = tuple(mtf.convert_to_shape(shape))
            except (TypeError, ValueError) as error:
                raise UserError(
                    f"Cannot read {name}.inputs['{key}']. Write it {example}."
                ) from error
            check_choice(f"The type of {name}.inputs['{key}']", dtype, _DTYPES)
            if "batch" in dict(dims):
                raise UserError(f"{name}.inputs['{key}'] is one example's, so leave `batch` out.")
            features.append(Feature(key, dims, dtype))
        return Form(Kind.ARRAYS, features=tuple(features))


def for_each_example(model: Model, method: str, result: Any, lone: str) -> dict[str, mtf.Tensor]:
    """What a method returned, by name and with `batch` first. A lone tensor is named `lone`."""
    named = dict(result) if isinstance(result, Mapping) else {lone: result}
    for name, x in named.items():
        if not isinstance(x, mtf.Tensor) or "batch" not in x.shape.dimension_names:
            raise UserError(
                f"{type(model).__name__}.{method} must give '{name}' for each example, as a tensor "
                f"with the dimension `batch`, not {getattr(x, 'shape', x)}."
            )
    return {
        name: mtf.transpose(x, sorted(x.shape, key=lambda dim: dim.name != "batch"))
        for name, x in named.items()
    }


def without_mask(batch: Batch) -> Batch:
    return {name: x for name, x in batch.items() if name != REAL}


def sums(model: Model, result: Any, real: mtf.Tensor) -> tuple[dict[str, mtf.Tensor], mtf.Tensor]:
    """Each figure that `loss` gave, summed over the real examples, and the number of those."""
    figures = for_each_example(model, "loss", result, "loss")
    if "loss" not in figures:
        raise UserError(f"{type(model).__name__}.loss gives {list(figures)}, but no 'loss'.")
    for name in sorted(figures.keys() & _TAKEN):
        raise UserError(f"{type(model).__name__}.loss gives '{name}', a name that the logs use.")

    def total(x: mtf.Tensor) -> mtf.Tensor:
        each = mtf.reduce_mean(mtf.cast(x, tf.float32), output_shape=real.shape)
        return mtf.reduce_sum(ops.select(real, each, 0))

    return {name: total(x) for name, x in figures.items()}, mtf.reduce_sum(mtf.to_int32(real))


def averaged(model: Model, result: Any, real: mtf.Tensor, report: Report) -> Loss:
    totals, count = sums(model, result, real)
    means = {name: x / divisor(count) for name, x in totals.items()}
    objective = mtf.add_n([means.pop("objective", means.pop("loss")), *report.losses.values()])
    return Loss(objective, totals["loss"], count, report | Report(metrics=means))


def training_loss(model: Model, batch: Batch) -> Loss:
    result, report = model.loss_and_report(without_mask(batch), True)
    return averaged(model, result, batch[REAL], report)
