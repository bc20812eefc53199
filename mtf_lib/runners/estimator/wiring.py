"""The `input_fn` and `model_fn` through which the runner drives one step.

Inputs and outputs pass through queues on the TPU's first host, so its graph holds neither Python
nor a custom operation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.core.step import Step
from mtf_lib.runners.base import Arrays
from mtf_lib.runners.estimator.emitting import emit

TRAIN, EVAL, PREDICT = "train", "eval", "infer"
_UNBOUNDED = 2**31 - 1


def _queue(tensors: Mapping[str, Any], leading: Sequence[int] = ()) -> tf.queue.FIFOQueue:
    return tf.queue.FIFOQueue(
        _UNBOUNDED,
        [x.dtype for x in tensors.values()],
        [[*leading, *x.shape.to_integer_list] for x in tensors.values()],
        list(tensors),
    )


class Wiring:
    """Attributes other than `step` and `mode` exist once the Estimator has built its graph."""

    def __init__(self, step: Step, batch_count: int = -1, mode: str | None = None) -> None:
        self.step, self._batch_count = step, batch_count
        self.mode = mode or self.mode_of(step)

    @staticmethod
    def mode_of(step: Step) -> str:
        return (
            TRAIN if step.updates else EVAL if step.name in ("evaluation", "scoring") else PREDICT
        )

    def input_fn(self, params: Mapping[str, Any]) -> tf.data.Dataset:
        # Prediction on a TPU wants a leading batch dimension on everything.
        inputs = _queue(self.step.inputs, [1])
        self._fed = {
            name: tf1.placeholder(x.dtype, [None, 1, *x.shape.to_integer_list])
            for name, x in self.step.inputs.items()
        }
        self._enqueue = inputs.enqueue_many(self._fed)
        self._outputs = _queue(self.step.outputs)
        self.next_output = self._outputs.dequeue()
        options = tf.data.Options()
        options.autotune.enabled = False  # It would read ahead, and wait for ever.
        turns = tf.data.Dataset.from_tensors(0).repeat(self._batch_count)
        return turns.map(lambda _: inputs.dequeue()).with_options(options)

    def model_fn(
        self, features: Mapping[str, tf.Tensor], mode: str, params: Mapping[str, Any]
    ) -> Any:
        inputs = {name: x[0] for name, x in features.items()}
        self.emitted = emit(
            self.step, inputs, params, lambda x: tf.zeros(x.shape.to_integer_list, x.dtype)
        )
        outputs, spec = self.emitted.outputs, tf1.estimator.tpu.TPUEstimatorSpec
        if mode == PREDICT:
            return spec(mode, predictions={name: x[None] for name, x in outputs.items()})
        # The trainer, not the Estimator, judges the real loss.
        return spec(
            mode,
            loss=tf.constant(0.0),
            train_op=self.emitted.update if mode == TRAIN else None,
            host_call=(lambda **found: [self._outputs.enqueue(found)], outputs),
        )

    def feed(self, session: tf1.Session, batches: Sequence[Arrays]) -> None:
        stacked = {
            x: np.stack([b[name] for b in batches])[:, None] for name, x in self._fed.items()
        }
        session.run(self._enqueue, stacked)
