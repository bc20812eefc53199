"""A model of text or of arrays, and the inputs that a step gives it."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.step import StepGraph
from mtf_lib.models.array_model import Model
from mtf_lib.models.form import Feature, Form
from mtf_lib.models.transformer import Transformer
from mtf_lib.system.errors import UserError

AnyModel = Transformer | Model


def text_model(model: AnyModel, purpose: str) -> Transformer:
    if isinstance(model, Model):
        raise UserError(
            f"{type(model).__name__} reads images or other arrays, so it cannot {purpose}."
        )
    return model


def feature_input(graph: StepGraph, feature: Feature, rows: int) -> mtf.Tensor:
    if feature.name in graph.inputs:
        raise UserError(f"A model's input cannot be named '{feature.name}', which the step uses.")
    dims = [mtf.Dimension(*dim) for dim in (("batch", rows), *feature.dims)]
    return graph.input(feature.name, dims, tf.as_dtype(feature.dtype))


def batch_inputs(
    graph: StepGraph, form: Form, rows: int, length: int = 1, target_length: int | None = None
) -> dict[str, mtf.Tensor]:
    return {x.name: feature_input(graph, x, rows) for x in form.of_a_row(length, target_length)}
