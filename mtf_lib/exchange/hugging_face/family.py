"""A family of Hugging Face models: how its `config.json` and tensors correspond to ours."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.exchange.hugging_face.differences import in_gin
from mtf_lib.exchange.links import Links
from mtf_lib.exchange.settings import ForeignSettings, Gin, Recipe
from mtf_lib.layers.stack import Stack
from mtf_lib.models.transformers.transformer import Transformer
from mtf_lib.system.errors import UserError

EXPORT_ADVICE = "Export it with --format saved_model."
# The output matrix, in most families.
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


def same_or_own(rate: float, usual_rate: float) -> Any:
    """A layer's dropout `rate` as a gin value: the macro `dropout_rate` if it is the usual one."""
    return Gin("%dropout_rate") if rate == usual_rate else rate


def first_of(stack: Stack, layer_class: type) -> Any:
    """The first sublayer of `layer_class` in a stack of transformer blocks. Raises if it has none.

    An export reads the settings for `config.json` from it, and checks later that the rest are
    alike.
    """
    for sublayer in stack.sublayers:
        if isinstance(sublayer, layer_class):
            return sublayer
    pairs = [pair for block in stack.layers for pair in block.sublayers]
    descriptions = [f"'{name}', {in_gin(sublayer)}" for name, sublayer in pairs]
    raise UserError(
        f"Hugging Face's nearest family needs a {layer_class.__name__} as a sublayer. The model "
        f"has only {'; '.join(dict.fromkeys(descriptions))}. {EXPORT_ADVICE}"
    )


class Family(ABC):
    """The translation, in both directions, between one Hugging Face architecture and ours."""

    # The values of `model_type` in `config.json` that it covers.
    model_types: tuple[str, ...]
    has_encoder = False
    # False if no text is an input, so that what its tokenizer puts around one does not matter.
    encodes_text = True
    # Patterns of tensors that checkpoints may hold, but that `transformers` does not read either.
    idle_tensors: tuple[str, ...] = ()
    # The token embedding, and the tensors that may be tied to it, in the order of `transformers`.
    embedding: str
    tied_tensors: tuple[str, ...] = (OUTPUT,)
    # Settings that have no effect on what the model computes, in training or after.
    idle_settings: tuple[str, ...] = ()
    # What their tensors' names start with, though some checkpoints leave it out.
    prefix = ""
    # The output matrix, and what the names of the tensors outside `prefix` start with.
    output = OUTPUT
    heads: tuple[str, ...] = (OUTPUT,)

    @abstractmethod
    def recipe(self, config: ForeignSettings, tensors: Collection[str]) -> Recipe:
        """Translates a Hugging Face `config.json` into the gin file and bindings of the same model.

        `tensors` are the names in its checkpoint, which show such things as tied embeddings.
        """

    @abstractmethod
    def links(self, model: Any) -> Links:
        """Maps the name of each variable of `model` to the Hugging Face tensor that holds it.

        Imports and exports both use the map. It may also list variables that `model` lacks.
        """

    @abstractmethod
    def config(self, model: Any) -> dict[str, Any]:
        """The values of the Hugging Face `config.json` nearest to `model`, for an export."""

    @abstractmethod
    def resembles(self, model: Transformer) -> bool:
        """Whether an export should try to write `model` as this Hugging Face architecture."""

    def current_name(self, stored_name: str) -> str:
        """The name that `links` has for a tensor which a checkpoint may keep under another."""
        return stored_name

    def idle_patterns(self, config: ForeignSettings) -> tuple[str, ...]:
        """Patterns of the tensors that the model of this `config.json` does not compute with."""
        return self.idle_tensors

    def vocabulary_bindings(
        self, config: ForeignSettings, vocabulary: Vocabulary
    ) -> dict[str, Any]:
        """The gin bindings that depend on the model's vocabulary. Most families have none."""
        return {}

    def ties_tensors(self, config: ForeignSettings) -> bool:
        """Whether the model of this `config.json` shares its token embedding with `tied_tensors`.

        If so, its checkpoint may leave out those tensors, such as the output matrix.
        """
        return config.get("tie_word_embeddings")

    def warn(self, config: ForeignSettings) -> None:  # noqa: B027  Most families have nothing to say.
        """Logs where the imported model is known to compute otherwise than the original."""

    def check_folder(self, folder: Path, config: ForeignSettings) -> None:  # noqa: B027
        """Refuses settings in a model's other files that cannot be honoured."""

    def more_files(self, model: Any, vocabulary: Vocabulary) -> dict[str, str]:
        """The texts of the files that an export needs beside its config and its tokenizer's."""
        return {}

    def embedding_copies(self, model: Any) -> list[str]:
        """The names of further Hugging Face tensors that an export fills with the token embedding.

        They are needed where `config.json` cannot say that they are tied. Most models have none.
        """
        return []
