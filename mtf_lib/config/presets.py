"""Tensor2Tensor's named configurations, which ship as `presets/NAME.gin`."""

from typing import Any

from mtf_lib.config.configuration import Configuration
from mtf_lib.config.parsing import SHIPPED
from mtf_lib.core.layout import Placement
from mtf_lib.data.vocabulary.kinds import IdVocabulary
from mtf_lib.jobs.steps import model_variables, parameter_count
from mtf_lib.layers.repetition import sketching


def preset_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("presets/*.gin"))


def describe(name: str, vocab_size: int) -> dict[str, Any]:
    """A named configuration's model class, parameter count, batch size and mesh, for listing.

    To count the weights, the model's graph is built for `vocab_size` ids, but not run.
    """
    config = Configuration([str(SHIPPED / "presets" / f"{name}.gin")])
    model = config.any_model(IdVocabulary(vocab_size))
    with sketching():
        variables = model_variables(model, Placement())
    return {
        "name": name,
        "model": type(model).__name__,
        "parameters": parameter_count(variables),
        "batch_size": config.data.batch_size,
        "mesh": str(config.mesh or "any"),
    }
