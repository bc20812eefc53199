"""Learning to answer questions about pictures, over a frozen model of images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.data.examples.questions import ANSWERS, NO_ANSWER
from mtf_lib.data.features import IMAGE
from mtf_lib.interfaces.loss import Loss, MaskedBatch, Mean
from mtf_lib.interfaces.objective import Frozen, Objective
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Settings

_IMAGE_MODEL = "image_model"
# VQA gives full marks to an answer that this many annotators gave.
_ENOUGH = 3.0


@dataclass(frozen=True)
class Answering(Settings, Objective):
    """Minimizes the mean cross-entropy of a question's answers.

    Attributes:
        image_model: The folder of a classifier of images, whose features the model reads.
    """

    stays_with_the_model = True
    own_vocabularies = (_IMAGE_MODEL,)

    image_model: str | None = None

    @property
    def frozen_models(self) -> Mapping[str, Any]:  # type: ignore[override]
        return {_IMAGE_MODEL: self.image_model} if self.image_model else {}

    def _regions(self, image: mtf.Tensor, frozen: Frozen) -> mtf.Tensor:
        """The frozen model's features, [batch, regions, _features], each region at unit length."""
        if _IMAGE_MODEL not in frozen:
            raise UserError(
                "This model reads the features of a classifier of images. Give its folder, as in "
                "--gin_param \"image_model='runs/resnet'\"."
            )
        with frozen[_IMAGE_MODEL] as classifier:
            if not classifier.classifies_images:
                raise UserError(f"{self.image_model} is no classifier of images.")
            rows, columns, colors = shape = classifier.example_format.image_shape
            if shape != tuple(image.shape.to_integer_list[1:]):
                raise UserError(
                    f"For {self.image_model}, set image_size = ({rows}, {columns}) and colors = "
                    f"{colors}."
                )
            x = mtf.stop_gradient(mtf.to_float(classifier.regions(image)))
        batch, *grid, features = x.shape
        features = mtf.Dimension("_features", features.size)
        x = mtf.reshape(x, [batch, mtf.Dimension("regions", mtf.Shape(grid).size), features])
        return x * mtf.rsqrt(mtf.reduce_sum(mtf.square(x), reduced_dim=features) + 1e-12)

    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """Its `accuracy` is the share of three annotators, or of all if fewer, who agree."""
        output = model.answer(self._regions(batch[IMAGE], frozen), batch, random)
        rows, labels = output.value.shape
        given = batch[ANSWERS]
        votes = mtf.reduce_sum(mtf.one_hot(given, labels), output_shape=[rows, labels])
        count = mtf.reduce_sum(mtf.to_float(mtf.not_equal(given, NO_ANSWER)), output_shape=[rows])
        count = mtf.maximum(count, 1.0)
        log_probabilities = mtf.log_softmax(output.value, labels)
        nats = -mtf.reduce_sum(votes * log_probabilities, reduced_dim=labels) / count
        chosen = mtf.one_hot(ops.argmax(output.value, labels.size), labels)
        agreeing = mtf.reduce_sum(votes * chosen, reduced_dim=labels)
        accuracy = Mean.of(mtf.minimum(agreeing / mtf.minimum(count, _ENOUGH), 1.0), batch.mask)
        return Loss(Mean.of(nats, batch.mask), metrics={"accuracy": accuracy}, report=output.report)

    def predict_examples(self, model: Any, batch: Any, frozen: Frozen) -> mtf.Tensor:
        """The logits of each question's answers."""
        return model.answer(self._regions(batch[IMAGE], frozen), batch, None).value
