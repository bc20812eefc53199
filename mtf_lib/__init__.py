"""A model-parallel trainer: a layout changes speed and memory, never results.

The names in `__all__` are the public API. They load on first use, since TensorFlow takes seconds.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "mtf": "compat.tensorflow",
    "UserError": "system.errors",
    "JobError": "system.errors",
    "Normal": "core.variables",
    "Constant": "core.variables",
    "weight": "core.variables",
    "scan": "core.scan",
    "custom_gradient": "core.custom_gradient",
    "convolution": "layers.convolution_nd",
    "Context": "layers.context",
    "Output": "layers.context",
    "Model": "models.bases.array_model",
    "TextModel": "models.bases.text_model",
    "linear": "layers.linear",
    "scope": "core.variables",
    "indices": "core.ops",
    "join": "layers.joining",
    "take_along": "core.rows",
    "attention_weights": "layers.attention.areas",
    "LSTM": "layers.lstm",
    "ConvUnit": "layers.conv_unit",
    "PairModel": "models.bases.pair_model",
    "Encoded": "models.bases.pair_model",
    "AlignedModel": "models.bases.aligned_model",
    "TextClassifier": "models.bases.text_classifier",
    "Pass": "models.bases.forward_pass",
    "conv2d": "layers.images",
    "max_pool": "layers.images",
    "batch_norm": "layers.images",
    "grid_dims": "layers.images",
    "reversible": "core.reversible",
    "sort": "core.sorting",
    "ramp": "core.ramp",
    "FlowStep": "layers.flows",
    "Bottleneck": "layers.bottlenecks.base",
    "Code": "layers.bottlenecks.base",
    "RandomStream": "core.random",
    "Distinct": "interfaces.loss",
    "ImageClassifier": "models.bases.image_classifier",
    "ImageGenerator": "models.bases.image_generator",
    "OnePassModel": "models.bases.one_pass_model",
    "SpeechModel": "models.bases.speech_model",
    "VideoModel": "models.bases.video_model",
    "Moment": "models.bases.video_model",
    "Forecast": "models.bases.video_model",
    "QuestionModel": "models.bases.question_model",
    "filtered_copies": "layers.moving_pixels",
    "Settings": "system.settings",
    "Count": "system.settings",
    "Rate": "system.settings",
    "NonNegative": "system.settings",
    "Whole": "system.settings",
    "OneOf": "system.settings",
    "InstanceOf": "system.settings",
    "Objective": "interfaces.objective",
    "Loss": "interfaces.loss",
    "Mean": "interfaces.loss",
    "Predictions": "interfaces.predictions",
    "Decoder": "interfaces.decoder",
    "Prompts": "interfaces.decoder",
    "Optimizer": "optim.base",
    "Slots": "optim.base",
    "Clock": "optim.base",
    "LoadedRun": "jobs.loaded_run",
    "Trainer": "api.trainer",
    "run": "api.runtime",
    "Runtime": "api.runtime",
    "check_splits": "api.testing",
    "Predictor": "api.predictor",
    "Tracker": "jobs.training.tracking",
    "harness_model": "api.harness",
    "estimator_model_fn": "api.estimator_model_fn",
}
__all__ = [*_HOMES, "parts"]


def __getattr__(name: str) -> Any:
    """Imports a public name when it is first used, so that `import mtf_lib` stays quick."""
    if name == "parts":
        return importlib.import_module("mtf_lib.parts")
    if name not in _HOMES:
        raise AttributeError(f"module 'mtf_lib' has no attribute '{name}'")
    return getattr(importlib.import_module(f"mtf_lib.{_HOMES[name]}"), name)
