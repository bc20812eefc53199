"""Keeps the libraries of tracking services from reporting to their makers."""

import os

_SWITCHES = {
    "wandb": {"WANDB_ERROR_REPORTING": "false"},
    "mlflow": {"MLFLOW_DISABLE_TELEMETRY": "true"},
}


def switch_off_telemetry(service: str) -> None:
    """Sets what `wandb` or `mlflow` reads when it is imported, unless the user has set it."""
    for name, value in _SWITCHES[service].items():
        os.environ.setdefault(name, value)
