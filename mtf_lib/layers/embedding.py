"""Embeddings of tokens and positions, and the way back from features to tokens."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import Normal, weight

VOCAB_MULTIPLE = 128


def vocab_dimension(size: int) -> mtf.Dimension:
    """Rounded up with filler ids, so that any usual mesh axis divides it."""
    return mtf.Dimension("vocab", -(-size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE)


def logits_of(x: mtf.Tensor, table: mtf.Tensor) -> mtf.Tensor:
    rows, features = table.shape
    return mtf.einsum([x, table], x.shape - features + rows)


class Embedding:
    """A table of `rows` vectors. Either dimension may be split."""

    def __init__(
        self, name: str, rows: mtf.Dimension, features: mtf.Dimension, stddev: float
    ) -> None:
        self._name, self._dims, self._stddev = name, [rows, features], stddev

    def table(self, mesh: mtf.Mesh, dtype: tf.DType = tf.float32) -> mtf.Tensor:
        return weight(mesh, self._name, self._dims, Normal(self._stddev), dtype)

    def look_up(self, ids: mtf.Tensor) -> mtf.Tensor:
        """In float32, so that the gradients of a frequent id are added without loss."""
        return ops.take(self.table(ids.mesh), ids)
