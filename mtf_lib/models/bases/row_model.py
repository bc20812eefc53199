"""What the bases share whose rows hold one example each: embeddings, and an output layer."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.embedding import Embedding, vocab_dimension
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.models.transformers.transformer import ActivationDtype
from mtf_lib.objectives.likelihood import Likelihood
from mtf_lib.system.settings import Count, Rate


@dataclass(frozen=True, kw_only=True)
class RowModel(TokenModel):
    """A model of text whose layers need not keep packed examples apart.

    Attributes:
        max_length: The most tokens of a text.
        d_model: The size of an embedding.
        dropout_rate: For its own layers to apply. A `Stack`'s blocks have their own.
    """

    max_length: Count = 256
    d_model: Count = 128
    dropout_rate: Rate = 0.0
    activation_dtype: ActivationDtype = "float32"

    @property
    def vocab(self) -> mtf.Dimension:
        """The dimension of the logits, which is `vocab_size` rounded up."""
        return vocab_dimension(self.vocab_size)

    @property
    def dtype(self) -> tf.DType:
        """The type of its activations."""
        return tf.as_dtype(self.activation_dtype)

    @property
    def reads_longer_rows(self) -> bool:
        """It has no table of positions, so any length will do."""
        return True

    def default_objective(self) -> Objective:
        """Unless the run names another objective, it minimizes the targets' cross-entropy."""
        return Likelihood()

    def embed(
        self, ids: mtf.Tensor, name: str = "embedding", as_dim: str = "d_model"
    ) -> mtf.Tensor:
        """The vector of each token from the table `name`, along a dimension called `as_dim`."""
        table = Embedding(name, self.vocab, mtf.Dimension("d_model", self.d_model))
        x = mtf.cast(table.look_up(ids), self.dtype)
        return mtf.rename_dimension(x, "d_model", as_dim)

    def _output_layer(self, hidden: mtf.Tensor) -> LazyLogits:
        """The logits of some hidden states. Those along `vocab` are logits already."""
        if hidden.shape[-1] == self.vocab:
            return LazyLogits(hidden, self.vocab_size)
        # Their last dimension may be split over the same devices as `vocab`.
        hidden = mtf.rename_dimension(hidden, hidden.shape[-1].name, "_features")
        features = hidden.shape[-1]
        output = Embedding("output", self.vocab, features, stddev=features.size**-0.5)
        return LazyLogits(hidden, self.vocab_size, output.table(hidden.mesh, hidden.dtype))
