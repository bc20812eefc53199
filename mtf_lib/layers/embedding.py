"""Embeddings of tokens and positions, and the way back from hidden states to tokens."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.variable import Use
from mtf_lib.core.variables import Normal
from mtf_lib.layers.linear import declare_matrix
from mtf_lib.layers.matrices import Matrix

VOCAB_MULTIPLE = 128


def vocab_dimension(size: int) -> mtf.Dimension:
    """The dimension `vocab`, rounded up with filler ids so that any usual mesh axis divides it."""
    return mtf.Dimension("vocab", -(-size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE)


@dataclass(frozen=True)
class Embedding:
    """A table with a vector of `features` for each of `rows`. Either dimension may be split."""

    name: str
    rows: mtf.Dimension
    features: mtf.Dimension
    stddev: float = 1.0
    use: Use = "table"

    def table(self, mesh: mtf.Mesh, dtype: tf.DType = tf.float32) -> Matrix:
        """The table, [rows, features].

        Its product with hidden states gives a logit for each row.
        """
        shape = mtf.Shape([self.rows, self.features])
        initializer = Normal(self.stddev)
        return declare_matrix(mesh, self.name, shape, [self.features], initializer, dtype, self.use)

    def look_up(self, ids: mtf.Tensor) -> mtf.Tensor:
        """The embedding of each of `ids`, [..., features].

        It is float32, so that a frequent id's gradients add up with little rounding error.
        """
        return self.table(ids.mesh).rows(ids)
