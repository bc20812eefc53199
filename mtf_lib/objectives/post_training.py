"""What the objectives that tune a language model have in common."""

from dataclasses import replace
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.interfaces.predictions import Predictions
from mtf_lib.system.errors import UserError


def check_language_model(objective: object, model: Any) -> None:
    """Refuses a model unless its output goes on from its prompt, as one text."""
    if not getattr(model.example_format, "continues_prompt", False):
        raise UserError(
            f"{type(objective).__name__} is for a language model, which this "
            f"{type(model).__name__} is not."
        )


def predictions_without_noise(model: Any, batch: Batch, training: bool) -> Predictions:
    """The model's predictions as it gives them in use, with no dropout. `training` needs gradients.

    With noise, a model would differ from its own copy, and from the one that drew the samples.
    """
    return replace(model.predict_targets(batch), training=training)


def softplus(x: mtf.Tensor) -> mtf.Tensor:
    """`log(1 + exp(x))`, which is `-log(sigmoid(-x))`, without overflow."""
    value = ops.elementwise(tf.nn.softplus, mtf.stop_gradient(x))
    return ops.with_gradient(value, x, lambda dy: dy * mtf.sigmoid(x))
