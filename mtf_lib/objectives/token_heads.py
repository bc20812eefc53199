"""What the objectives share that put heads of their own on a model's hidden states."""

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.interfaces.predictions import Predictions
from mtf_lib.system.errors import UserError


def hidden_states(objective: object, model: object, own: Predictions) -> mtf.Tensor:
    """What a model's output layer reads at each token. A model without one is refused."""
    has_rows_of_tokens = isinstance(model, TokenModel) and own.targets.shape.ndims > 1
    if not has_rows_of_tokens or own.output.table is None:
        raise UserError(
            f"{type(objective).__name__} needs a Transformer, unlike {type(model).__name__}."
        )
    return own.output.hidden
