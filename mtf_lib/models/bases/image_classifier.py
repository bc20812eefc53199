"""The base of the classifiers of images."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.data.features import IMAGE, LABEL
from mtf_lib.interfaces.loss import MaskedBatch, Mean
from mtf_lib.interfaces.predictions import Predictions
from mtf_lib.layers.context import Output, Report
from mtf_lib.layers.linear import linear
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.layers.losses import cross_entropy, rank
from mtf_lib.models.bases.image_model import ImageModel
from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Rate


def _accuracies(logits: mtf.Tensor, label: mtf.Tensor) -> Batch:
    """For each image, whether its label is the likeliest class, and whether it is among five."""
    place = rank(logits, label, logits.shape[-1].size)
    return {"accuracy": mtf.equal(place, 0), "top_5_accuracy": mtf.less(place, 5)}


@dataclass(frozen=True, kw_only=True)
class ImageClassifier(ImageModel):
    """The base of a classifier of images. Write `represent`.

    Attributes:
        pixel_mean: For all colours or for each, as a share of 255. So is `pixel_stddev`.
        pixel_stddev: Values from 0 to 1 are divided by this, after `pixel_mean` is taken off.
    """

    classifies_images = True

    label_smoothing: Rate = 0.0
    pixel_mean: float | Sequence[float] = 0.45
    pixel_stddev: float | Sequence[float] = 0.225

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in "pixel_mean", "pixel_stddev":
            setting = f"{type(self).__name__}.{field}"
            value = getattr(self, field)
            for x in value if isinstance(value, list | tuple) else [value]:
                check_number(setting, x, positive=field == "pixel_stddev")
            if isinstance(value, list | tuple) and len(value) != self.colors:
                raise UserError(f"{setting} has {len(value)} colours, not {self.colors}.")

    @abstractmethod
    def represent(self, x: mtf.Tensor, random: RandomStream | None) -> mtf.Tensor | Output:
        """From normalized images to [batch, ..., features], whose mean the output layer reads.

        `random` is None outside training. To pass a report of layers on, return an `Output`.
        """

    def _normalized(self, image: mtf.Tensor) -> mtf.Tensor:
        """From values of 0 to 255, to activations of about mean 0 and deviation 1."""
        x = ops.elementwise(
            lambda x: (x / 255 - self.pixel_mean) / self.pixel_stddev,
            mtf.to_float(image),
            gradient=lambda dy: [ops.elementwise(lambda d: d / 255 / self.pixel_stddev, dy)],
        )
        return mtf.cast(x, self.dtype)

    def regions(self, image: mtf.Tensor) -> mtf.Tensor:
        """The features of each part of an image, [batch, ..., features], for another model."""
        hidden = self.represent(self._normalized(image), None)
        return hidden.value if isinstance(hidden, Output) else hidden

    def _forward(self, image: mtf.Tensor, random: RandomStream | None) -> Output:
        """The logits, [batch, labels], and what the layers report."""
        hidden = self.represent(self._normalized(image), random)
        hidden = hidden if isinstance(hidden, Output) else Output(hidden)
        batch, *_, features = hidden.value.shape
        y = mtf.reduce_mean(mtf.to_float(hidden.value), output_shape=[batch, features])
        labels = mtf.Dimension("labels", len(self.class_names))
        with y.graph.declaring(is_head=True, gives_logits=True):
            logits = linear(y, "labels", [features], [labels], use_bias=True)
        return Output(logits, report=hidden.report)

    def logits(self, image: mtf.Tensor, training: bool) -> mtf.Tensor:
        """The forward pass, from [batch, rows, columns, colors] to [batch, labels]."""
        return self._forward(image, image.graph.random if training else None).value

    def _logits_and_report(self, image: mtf.Tensor, random: RandomStream | None) -> Output:
        """The forward pass, which is a subclass's `logits` if it has its own."""
        if type(self).logits is ImageClassifier.logits:
            return self._forward(image, random)
        return Output(self.logits(image, random is not None))

    def _figures(self, batch: Batch, training: bool) -> tuple[Batch, Report]:
        image = batch[IMAGE]
        output = self._logits_and_report(image, image.graph.random if training else None)
        logits = output.value
        smoothing = self.label_smoothing if training else 0.0
        losses = cross_entropy(logits, batch[LABEL], logits.shape[-1].size, smoothing)
        figures = {"loss": losses.nats, **_accuracies(logits, batch[LABEL])}
        if training:
            figures["objective"] = losses.objective
        return figures, output.report

    def loss(self, batch: Batch, training: bool) -> Batch:
        """Each image's cross-entropy and accuracies. Training minimizes it with smoothed labels."""
        figures, _ = self._figures(batch, training)
        return figures

    def loss_and_report(self, batch: Batch, training: bool) -> tuple[Any, Report]:
        """What `loss` gives, and unless a subclass has its own, what the layers report."""
        if type(self).loss is ImageClassifier.loss:
            return self._figures(batch, training)
        return super().loss_and_report(batch, training)

    def predict(self, batch: Batch) -> mtf.Tensor:
        """The logits of each image's classes, as outside training."""
        return self.logits(batch[IMAGE], training=False)

    def predict_targets(
        self, batch: MaskedBatch, random: RandomStream | None = None
    ) -> Predictions:
        """The distribution over each image's classes, for an objective. It reports accuracies.

        `random` is given only in training.
        """
        output = self._logits_and_report(batch[IMAGE], random)
        logits = output.value
        accuracies = _accuracies(logits, batch[LABEL])
        metrics = {name: Mean.of(x, batch.mask).value for name, x in accuracies.items()}
        return Predictions(
            LazyLogits(logits, logits.shape[-1].size),
            batch[LABEL],
            batch.mask,
            output.report | Report(metrics=metrics),
            training=random is not None,
            label_smoothing=self.label_smoothing,
        )

    def make_decoder(self) -> NoReturn:
        """Refuses, since a classifier has nothing to generate."""
        raise UserError(
            f"A {type(self).__name__} does not sample. To label images, use mtf classify."
        )
