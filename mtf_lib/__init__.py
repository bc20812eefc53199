"""A model-parallel trainer: a layout changes speed and memory, never results.

The names in `__all__` are the public API. They load on first use, since TensorFlow takes seconds.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "mtf": "core.compat",
    "UserError": "core.errors",
    "JobError": "core.errors",
    "Normal": "core.variables",
    "Constant": "core.variables",
    "weight": "core.variables",
    "Context": "layers.context",
    "Output": "layers.context",
    "Predictor": "config.predictor",
    "estimator_model_fn": "config.estimator_model_fn",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mtf_lib' has no attribute '{name}'")
    return getattr(importlib.import_module(f"mtf_lib.{_HOMES[name]}"), name)
