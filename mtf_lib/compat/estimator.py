"""The private parts of TPUEstimator. TensorFlow 2.15 is its last release."""

from typing import Any

from mtf_lib.compat.tensorflow import tf, tf1

# They would take over Ctrl-C, and save a checkpoint of their own when the TPU shuts down.
UNWANTED_HOOKS = {"InstallSignalHandlerHook", "GracefulShutdownHook"}


def tpu_metadata(master: str, cluster_def: Any) -> Any:
    from tensorflow.python.tpu import tpu_system_metadata

    with tf.Graph().as_default():  # Eagerly, it would list this machine's devices.
        return tpu_system_metadata._query_tpu_system_metadata(master, cluster_def)


def drop_unwanted_hooks(estimator: Any) -> None:
    build = estimator._call_model_fn

    def build_without_them(*arguments: Any) -> Any:
        spec = build(*arguments)
        hooks = [x for x in spec.training_hooks if type(x).__name__ not in UNWANTED_HOOKS]
        return spec._replace(training_hooks=hooks)

    estimator._call_model_fn = build_without_them


def iterations_variable() -> tf.Variable:
    """How many steps the TPU runs before it returns to the host."""
    (variable,) = tf1.get_collection("tpu_estimator_iterations_per_loop")
    return variable
