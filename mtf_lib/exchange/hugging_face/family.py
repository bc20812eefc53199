"""A family of Hugging Face models: how its `config.json` and tensors correspond to ours."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from mtf_lib.exchange.hugging_face.differences import in_gin
from mtf_lib.exchange.links import Links
from mtf_lib.exchange.settings import ForeignSettings, Recipe
from mtf_lib.layers.stack import Stack
from mtf_lib.models.transformer import Transformer
from mtf_lib.system.errors import UserError

EXPORT_ADVICE = "Export it with --format saved_model."
# The output matrix, in every family.
OUTPUT = "lm_head.weight"
# Their name for each activation, and ours. Where several of theirs fit, an export takes the first.
ACTIVATIONS = {
    "relu": "relu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
    "gelu": "gelu_exact",
    "silu": "swish",
    "swish": "swish",
}


def their_activation(ours: str) -> str:
    """Hugging Face's name for one of our activations.

    One that they lack gives "relu". The export's comparison then reports the difference.
    """
    return next((theirs for theirs, name in ACTIVATIONS.items() if name == ours), "relu")


def first_of(stack: Stack, layer_class: type) -> Any:
    """The stack's first sublayer of a class. An export checks later that the rest are alike."""
    sublayers = [pair for block in stack.layers for pair in block.sublayers]
    for _, sublayer in sublayers:
        if isinstance(sublayer, layer_class):
            return sublayer
    descriptions = [f"'{name}', {in_gin(sublayer)}" for name, sublayer in sublayers]
    raise UserError(
        f"Hugging Face's nearest family needs a {layer_class.__name__} as a sublayer. The model "
        f"has only {'; '.join(dict.fromkeys(descriptions))}. {EXPORT_ADVICE}"
    )


class Family(ABC):
    """The translation, in both directions, between one Hugging Face architecture and ours."""

    # The values of `model_type` in `config.json` that it covers.
    model_types: tuple[str, ...]
    has_encoder = False
    # Patterns of tensors that checkpoints may hold, but that `transformers` does not read either.
    idle_tensors: tuple[str, ...] = ()
    # The token embedding, and the tensors that may be tied to it, in the order of `transformers`.
    embedding: str
    tied_tensors: tuple[str, ...] = (OUTPUT,)
    # Settings that have no effect on what the model computes, in training or after.
    idle_settings: tuple[str, ...] = ()
    # What their tensors' names start with, though some checkpoints leave it out.
    prefix = ""

    @abstractmethod
    def recipe(self, config: ForeignSettings, tensors: Collection[str]) -> Recipe:
        """Our gin settings for a model with this `config.json` and tensors of these names."""

    @abstractmethod
    def links(self, model: Any) -> Links:
        """Their tensor for each variable of `model`. It may also list variables that it lacks."""

    @abstractmethod
    def config(self, model: Any) -> dict[str, Any]:
        """The values of the `config.json` that comes nearest to `model`."""

    @abstractmethod
    def resembles(self, model: Transformer) -> bool:
        """Whether this is a family to try for exporting `model`."""

    def ties_tensors(self, config: ForeignSettings) -> bool:
        """Whether a tensor of `tied_tensors` that a checkpoint lacks is the token embedding."""
        return config.get("tie_word_embeddings")

    def warn(self, config: ForeignSettings) -> None:  # noqa: B027  Most families have nothing to say.
        """Logs where the imported model is known to compute otherwise than the original."""

    def embedding_copies(self, model: Any) -> list[str]:
        """Tensors that an export must fill with the token embedding, beside those of `links`."""
        return []
