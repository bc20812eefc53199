"""The private parts of TPUEstimator. TensorFlow 2.15 is its last release."""

from typing import Any

from mtf_lib.compat.tensorflow import tf, tf1

# They would take over Ctrl-C, and save a checkpoint of their own when the TPU shuts down.
UNWANTED_HOOKS = {"InstallSignalHandlerHook", "GracefulShutdownHook"}


def tpu_metadata(master: str, cluster_def: Any) -> Any:
    """Asks the TPU at the address `master` about itself. The answer has `num_cores`."""
    from tensorflow.python.tpu import tpu_system_metadata

    with tf.Graph().as_default():  # Eagerly, it would list this machine's devices.
        return tpu_system_metadata._query_tpu_system_metadata(master, cluster_def)


def drop_unwanted_hooks(estimator: Any) -> None:
    """Keeps a TPUEstimator from adding `UNWANTED_HOOKS` to the graphs that it builds.

    Those hooks would take over Ctrl-C, and save a checkpoint when the TPU shuts down.
    """
    call_model_fn = estimator._call_model_fn

    def call_and_drop_hooks(*arguments: Any) -> Any:
        """Calls the `model_fn`, and drops the hooks for signals and shutdown from its spec."""
        spec = call_model_fn(*arguments)
        hooks = [hook for hook in spec.training_hooks if type(hook).__name__ not in UNWANTED_HOOKS]
        return spec._replace(training_hooks=hooks)

    estimator._call_model_fn = call_and_drop_hooks


def iterations_variable() -> tf.Variable:
    """The variable that says how many steps the TPU runs before it returns to the host."""
    (variable,) = tf1.get_collection("tpu_estimator_iterations_per_loop")
    return variable
