"""What a model predicts for the targets of a batch: tokens, or classes."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.core.subgraph import Tensors
from mtf_lib.interfaces.loss import Loss, Mean
from mtf_lib.layers.context import Report
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.layers.losses import TokenLosses, cross_entropy, entropy, rank


class Scores(NamedTuple):
    """How well each target is predicted. Both are 0 where there is no target.

    Attributes:
        nats: Its negative log-probability.
        rank: How many classes greedy decoding would prefer to it.
    """

    nats: mtf.Tensor
    rank: mtf.Tensor


@dataclass(frozen=True)
class Predictions:
    """A distribution for each of a batch's `targets`, which are [batch, length] or [batch].

    Attributes:
        mask: True where there is a target.
        report: What the model's layers have for the trainer. Pass it on in the `Loss`.
        training: Whether this was a pass of training, to which the last two settings apply.
    """

    output: LazyLogits
    targets: mtf.Tensor
    mask: mtf.Tensor
    report: Report = Report()
    _: KW_ONLY
    training: bool = False
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    @classmethod
    def of(cls, logits: mtf.Tensor, targets: mtf.Tensor, mask: mtf.Tensor) -> "Predictions":
        """The predictions of some `logits`, whose last dimension is the classes."""
        return cls(LazyLogits(logits, logits.shape[-1].size), targets, mask)

    def shifted(self, distance: int, segment: mtf.Tensor) -> "Predictions":
        """The same logits for the targets `distance` places later, or if that is negative earlier.

        A place counts if both targets do, and `segment` puts them in the same example.
        """
        length = self.targets.shape[-1]
        # 0 where there is no target, and else the number of its example.
        example = ops.select(self.mask, segment, 0)
        is_same = mtf.equal(mtf.shift(example, -distance, length, wrap=False), example)
        targets = mtf.shift(self.targets, -distance, length, wrap=False)
        return replace(self, targets=targets, mask=mtf.logical_and(self.mask, is_same))

    @property
    def logits(self) -> mtf.Tensor:
        """All the logits, with the classes as a last dimension. Past `classes` they are filler."""
        return self.output.value

    @property
    def classes(self) -> int:
        """The number of classes or token ids. Logits past that only pad the dimension."""
        return self.output.classes

    def log_probabilities(self) -> mtf.Tensor:
        """Each target's log-probability, or 0 where there is none.

        It has a gradient, and large logits are never all held at once.
        """

        def of_targets(logits: mtf.Tensor, targets: mtf.Tensor) -> Tensors:
            return [cross_entropy(logits, targets, self.classes).objective]

        (nats,) = self.output.map(of_targets, self.targets, with_gradients=self.training)
        return ops.select(self.mask, -nats, 0)

    def at_temperature(self, temperature: float) -> tuple[mtf.Tensor, mtf.Tensor]:
        """Each target's log-probability, and the entropy there, with the logits divided by that.

        Only the first has a gradient. Both are 0 where there is no target.
        """

        def of_targets(logits: mtf.Tensor, targets: mtf.Tensor) -> Tensors:
            if temperature != 1:
                logits = mtf.to_float(logits) / temperature
            nats = cross_entropy(logits, targets, self.classes).objective
            return [nats, entropy(logits, self.classes)]

        nats, entropies = self.output.map(of_targets, self.targets, with_gradients=self.training)
        entropies = mtf.stop_gradient(entropies)
        return ops.select(self.mask, -nats, 0), ops.select(self.mask, entropies, 0)

    def scores(self) -> Scores:
        """Each target's negative log-probability, and its rank, which is 0 for the likeliest class.

        Both are 0 where there is no target. They are for evaluation and scoring, and have no
        gradient.
        """

        def of_targets(logits: mtf.Tensor, targets: mtf.Tensor) -> Tensors:
            nats = cross_entropy(logits, targets, self.classes).nats
            return [nats, rank(logits, targets, self.classes)]

        nats, ranks = self.output.map(of_targets, self.targets)
        return Scores(ops.select(self.mask, nats, 0), ops.select(self.mask, ranks, 0))

    def cross_entropy(self, chunked: bool = True) -> Loss:
        """The usual loss: the targets' mean negative log-probability.

        In training, what is minimized also has the model's label smoothing and z-loss. A caller
        that reads all the `logits` anyway gains nothing by having it `chunked`. `chunked` computes
        the logits a part at a time in training, to save memory.
        """

        def score(logits: mtf.Tensor, targets: mtf.Tensor) -> TokenLosses:
            if not self.training:
                return cross_entropy(logits, targets, self.classes)
            return cross_entropy(logits, targets, self.classes, self.label_smoothing, self.z_loss)

        chunked = chunked and self.training
        total, nats = self.output.summed_loss(score, self.targets, self.mask, chunked)
        mean = Mean.of(nats, self.mask)
        return Loss(mean, minimized=Mean(total, mean.count).value, report=self.report)


@runtime_checkable
class PredictsTargets(Protocol):
    """A model that gives a distribution for each target: any model of text, or a classifier."""

    def predict_targets(self, batch: Any, random: RandomStream | None = None) -> Predictions:
        """Runs the model on a batch. With `random`, the source of dropout, it is in training.

        The result holds the logits, targets and mask, from which an objective computes its loss.
        """
