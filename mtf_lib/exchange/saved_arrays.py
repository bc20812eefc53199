"""Writing a model of images or of other arrays as a SavedModel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.compat.tensorflow import tf
from mtf_lib.core.layout import Placement
from mtf_lib.data.features import IMAGE, LABEL, SOURCE, Feature
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.exchange import saved_steps
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.interfaces.painter import NUMBER, HasLatents
from mtf_lib.jobs.sampling.arrays import Prediction
from mtf_lib.jobs.sampling.images import PIXELS, Drawing

Tensors = Mapping[str, tf.Tensor]


def _in_batches(fn: Callable[[Tensors], Tensors], given: Tensors, rows: int) -> Tensors:
    """Applies a function of just `rows` examples to any number of them."""
    count = tf.shape(next(iter(given.values())))[0]

    def cut(x: tf.Tensor) -> tf.Tensor:
        filled = tf.pad(x, [[0, -count % rows]] + [[0, 0]] * (x.shape.rank - 1))
        return tf.reshape(filled, [-1, rows, *x.shape[1:]])

    specs = {name: tf.TensorSpec([rows, *x.shape[1:]], x.dtype) for name, x in given.items()}
    of_one_batch = tf.function(fn, autograph=False).get_concrete_function(specs)
    results = tf.map_fn(
        of_one_batch,
        {name: cut(x) for name, x in given.items()},
        fn_output_signature=of_one_batch.output_dtypes,
        parallel_iterations=1,
    )
    return {name: tf.reshape(x, [-1, *x.shape[2:]])[:count] for name, x in results.items()}


def _signature(fn: Callable[..., Tensors], features: Sequence[Feature], **more: Any) -> Any:
    """`fn` as a function of a batch of any size, whose arrays are keyword arguments."""
    specs = {x.name: tf.TensorSpec([None, *x.shape], x.dtype, x.name) for x in features}
    return tf.function(fn, autograph=False).get_concrete_function(**specs, **more)


def _predicting(prediction: Prediction, weights: Mapping[str, tf.Variable], rows: int) -> Any:
    def predict(**arrays: tf.Tensor) -> Tensors:
        return _in_batches(
            lambda x: saved_steps.outputs_of(prediction.step, x, weights), arrays, rows
        )

    return _signature(predict, prediction.features)


def _sampling(drawing: Drawing, weights: Mapping[str, tf.Variable], rows: int) -> Any:
    examples = drawing.examples

    def sample(seed: tf.Tensor, **arrays: tf.Tensor) -> Tensors:
        def draw(batch: Tensors) -> Tensors:
            classes = batch.get(LABEL, tf.zeros([rows], tf.int32))
            given = batch[NUMBER], classes, batch.get(SOURCE)
            inputs = drawing.inputs(seed, *given, xp=tf.experimental.numpy)
            tensors = {name: tf.convert_to_tensor(x) for name, x in inputs.items()}
            pixels = saved_steps.outputs_of(drawing.step, tensors, weights)[PIXELS]
            return {IMAGE: tf.cast(tf.reshape(pixels, [rows, *examples.image_shape]), tf.uint8)}

        return _in_batches(draw, arrays, rows)

    features = [Feature(NUMBER, ()), *examples.arrays[1:]]
    return _signature(sample, features, seed=tf.TensorSpec([], tf.int32, "seed"))


def export_array_model(
    model: BaseModel, vocabulary: Vocabulary, checkpoint: Checkpoint, folder: str, rows: int
) -> None:
    """Writes a SavedModel that computes `rows` examples at a time.

    Its signature `predict` is the model's, and `sample` draws images. The default is the first.
    """
    examples = model.example_format
    draws = examples.medium == "images" and not model.classifies_images
    makers: dict[str, tuple[Any, Callable[..., Any]]] = {}
    if not draws or isinstance(model, HasLatents):
        makers["predict"] = Prediction(model, Placement(), rows), _predicting
    if draws:
        makers["sample"] = Drawing(model, Placement(), None, rows), _sampling
    variables = {name: x for job, _ in makers.values() for name, x in job.step.variables.items()}
    module = tf.Module()
    module.weights = weights = saved_steps.held_weights(checkpoint, variables, vocabulary)
    signatures = {name: make(job, weights, rows) for name, (job, make) in makers.items()}
    signatures["serving_default"] = next(iter(signatures.values()))
    record = {"step": checkpoint.step, "labels": examples.class_names}
    saved_steps.save(module, signatures, folder, record)
