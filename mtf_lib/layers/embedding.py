"""Embeddings of tokens and positions, and the way back from hidden states to tokens."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variable import Use
from mtf_lib.core.variables import Normal, weight
from mtf_lib.layers.linear import project

VOCAB_MULTIPLE = 128


def vocab_dimension(size: int) -> mtf.Dimension:
    """The dimension `vocab`, rounded up with filler ids so that any usual mesh axis divides it."""
    return mtf.Dimension("vocab", -(-size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE)


def logits_of(hidden: mtf.Tensor, table: mtf.Tensor) -> mtf.Tensor:
    """The product of hidden states, [..., d_model], with each row of a [vocab, d_model] table."""
    return project(hidden, table, [table.shape[-1]])


@dataclass(frozen=True)
class Embedding:
    """A table with a vector of `features` for each of `rows`. Either dimension may be split."""

    name: str
    rows: mtf.Dimension
    features: mtf.Dimension
    stddev: float = 1.0
    use: Use = "table"

    def table(self, mesh: mtf.Mesh, dtype: tf.DType = tf.float32) -> mtf.Tensor:
        """The embedding table, a trained variable of [rows, features]."""
        dims = [self.rows, self.features]
        return weight(mesh, self.name, dims, Normal(self.stddev), dtype, use=self.use)

    def look_up(self, ids: mtf.Tensor) -> mtf.Tensor:
        """The embedding of each of `ids`, [..., features].

        It is float32, so that a frequent id's gradients add up with little rounding error.
        """
        return ops.take(self.table(ids.mesh), ids)
