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

# The Estimator's names for its modes.
TRAIN = "train"
EVAL = "eval"
PREDICT = "infer"
_UNBOUNDED = 2**31 - 1


def _queue(tensors: Mapping[str, Any], leading: Sequence[int] = ()) -> tf.queue.FIFOQueue:
    """A queue whose elements are dictionaries like `tensors`, with `leading` dimensions added."""
    return tf.queue.FIFOQueue(
        _UNBOUNDED,
        [x.dtype for x in tensors.values()],
        [[*leading, *x.shape.to_integer_list] for x in tensors.values()],
        list(tensors),
    )


class Wiring:
    """Connects one step to an Estimator, through a queue of inputs and a queue of outputs.

    Args:
        batch_count: After how many batches the input ends. -1 is never.
        mode: The Estimator's mode, if not the one that `mode_of` chooses.

    Attributes:
        emitted: The step's operations, once the Estimator has built its graph.
        next_output: Takes one step's outputs from their queue. It too exists only then.
    """

    def __init__(self, step: Step, batch_count: int = -1, mode: str | None = None) -> None:
        """Prepares to connect the graph `step` to an Estimator, as its `input_fn` and `model_fn`.

        The input ends after `batch_count` batches, or with -1 never. `mode` is the Estimator's
        mode, by default the one that suits the step.
        """
        self.step = step
        self._batch_count = batch_count
        self.mode = mode or self.mode_of(step)

    @staticmethod
    def mode_of(step: Step) -> str:
        """The Estimator's mode in which a step runs."""
        if step.updates:
            return TRAIN
        return EVAL if step.name in ("evaluation", "scoring") else PREDICT

    def input_fn(self, params: Mapping[str, Any]) -> tf.data.Dataset:
        """Makes both queues, and returns a data set of the batches that `feed` puts in."""
        # Prediction on a TPU wants a leading batch dimension on everything.
        inputs = _queue(self.step.inputs, [1])
        self._placeholders = {
            name: tf1.placeholder(x.dtype, [None, 1, *x.shape.to_integer_list])
            for name, x in self.step.inputs.items()
        }
        self._enqueue = inputs.enqueue_many(self._placeholders)
        self._outputs = _queue(self.step.outputs)
        self.next_output = self._outputs.dequeue()
        options = tf.data.Options()
        options.autotune.enabled = False  # It would read ahead, and wait for ever.
        ticks = tf.data.Dataset.from_tensors(0).repeat(self._batch_count)
        return ticks.map(lambda _: inputs.dequeue()).with_options(options)

    def model_fn(
        self, features: Mapping[str, tf.Tensor], mode: str, params: Mapping[str, Any]
    ) -> Any:
        """The Estimator's `model_fn`: adds the step to the graph, and returns its spec.

        The variables start as zeros, and a session hook loads their real values. Except in
        prediction, the outputs go to a queue on the host.
        """
        # This drops the leading dimension that `input_fn` adds.
        inputs = {name: x[0] for name, x in features.items()}
        self.emitted = emit(
            self.step, inputs, params, lambda x: tf.zeros(x.shape.to_integer_list, x.dtype)
        )
        outputs = self.emitted.outputs
        spec = tf1.estimator.tpu.TPUEstimatorSpec
        if mode == PREDICT:
            return spec(mode, predictions={name: x[None] for name, x in outputs.items()})
        # The trainer, not the Estimator, judges the real loss.
        return spec(
            mode,
            loss=tf.constant(0.0),
            train_op=self.emitted.update if mode == TRAIN else None,
            host_call=(lambda **step_outputs: [self._outputs.enqueue(step_outputs)], outputs),
        )

    def feed(self, session: tf1.Session, batches: Sequence[Arrays]) -> None:
        """Puts batches into the queue of inputs."""
        feeds = {}
        for name, placeholder in self._placeholders.items():
            stacked = np.stack([batch[name] for batch in batches])
            feeds[placeholder] = stacked[:, None]
        session.run(self._enqueue, feeds)
