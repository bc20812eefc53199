"""The runner for TPUs on TensorFlow runtimes: the real TPUEstimator, from TensorFlow 2.15."""
