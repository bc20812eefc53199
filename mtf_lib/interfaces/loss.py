"""What an objective is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import divisor
from mtf_lib.core.sorting import count_distinct
from mtf_lib.layers.context import Report
from mtf_lib.optim.base import IsOptimizer, Optimizer
from mtf_lib.system.errors import UserError


class MaskedBatch(dict[str, mtf.Tensor]):
    """A batch's tensors by name.

    Attributes:
        mask: True where there is something to predict. For text that is [batch, length]. For
            arrays it is [batch], and false where the last batch of an evaluation is filled up.
    """

    def __init__(self, tensors: Mapping[str, mtf.Tensor], mask: mtf.Tensor) -> None:
        """A batch's `tensors` by name, with a `mask` that is true at each target to score."""
        super().__init__(tensors)
        self.mask = mask


@dataclass(frozen=True)
class Mean:
    """An average, kept as two scalars so that it adds up exactly over batches and microbatches.

    The `count` may be a sum of weights. In what is minimized, one below 1 is taken as 1.
    """

    total: mtf.Tensor
    count: mtf.Tensor

    @classmethod
    def of(cls, values: mtf.Tensor, mask: mtf.Tensor) -> "Mean":
        """The average of `values` where the boolean `mask` is true.

        Any dimensions that only `values` has are averaged over first.
        """
        if mask.dtype != tf.bool or (mask.shape - values.shape).dims:
            raise UserError(
                f"Mean.of takes a boolean mask with no dimension that the values lack. The values "
                f"are {values.shape}, and the mask is {mask.dtype.name} of {mask.shape}."
            )
        each = mtf.reduce_mean(mtf.to_float(values), output_shape=mask.shape)
        return cls(mtf.reduce_sum(ops.select(mask, each, 0)), mtf.reduce_sum(mtf.to_int32(mask)))

    @property
    def value(self) -> mtf.Tensor:
        """The average, as a scalar.

        Under gradient accumulation the total is divided by the microbatches' mean count, so that
        their values average to that of the whole batch.
        """
        return self.total / divisor(self.count)


@dataclass(frozen=True)
class Loss:
    """One thing to minimize, and what to log beside it.

    Attributes:
        mean: The loss, as the logs show it.
        metrics: Other averages to log, by name.
        minimized: A scalar to minimize in the place of `mean.value`, such as that plus a penalty.
        report: What the model's layers have reported, as `Predictions.report` has it. Experts
            add their balance loss in this way.
        variables: Patterns, as for `--freeze`, of the weights that it trains. None is all.
        optimizer: The one for those weights, if it is not `Update.optimizer`.
    """

    mean: Mean
    _: KW_ONLY
    metrics: Mapping[str, "Mean | Distinct"] = field(default_factory=dict)
    minimized: mtf.Tensor | None = None
    report: Report = Report()
    variables: str | Sequence[str] | None = None
    optimizer: Optimizer | None = None

    def __post_init__(self) -> None:
        for name, mean in [("loss", self.mean), *self.metrics.items()]:
            if not isinstance(mean, Mean if name == "loss" else Mean | Distinct):
                raise UserError(
                    f"In a Loss, '{name}' must be a Mean, such as Mean.of(values, batch.mask), "
                    f"not a {type(mean).__name__}."
                )
        if self.minimized is not None and self.minimized.shape.dims:
            raise UserError(f"Loss.minimized must be a scalar, not {self.minimized.shape}.")
        if self.optimizer is not None:
            IsOptimizer().check("Loss.optimizer", self.optimizer)

    def with_auxiliary_terms(self) -> mtf.Tensor:
        """The scalar whose gradient is taken: the loss, plus those that the layers report."""
        own = self.mean.value if self.minimized is None else self.minimized
        return mtf.add_n([own, *self.report.losses.values()])


@dataclass(frozen=True)
class Gathered:
    """Among an objective's metrics, values that are not averaged, for a figure such as F1.

    Evaluation lists the `values` where `mask` is true, over all the data and in its order, and
    gives that array to the objective's `derived_metrics`. Both tensors have the same shape.
    """

    values: mtf.Tensor
    mask: mtf.Tensor


@dataclass(frozen=True)
class Distinct:
    """A figure that counts the different int32 `values` where `mask` is true, as of codes in use.

    Training logs the count of its batch, and evaluation that of all the data.
    """

    values: mtf.Tensor
    mask: mtf.Tensor

    @property
    def full_mask(self) -> mtf.Tensor:
        """The mask, as integers in the shape of the values."""
        return mtf.broadcast(mtf.to_int32(self.mask), self.values.shape)

    @property
    def value(self) -> mtf.Tensor:
        """The count of this batch, as a scalar."""
        return count_distinct(self.values, self.full_mask)
