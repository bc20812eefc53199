"""Relative positions as vectors that join keys and values (Shaw et al., 2018)."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import Normal, weight
from mtf_lib.layers.attention.mask import Mask
from mtf_lib.layers.attention.relative import MAX_DISTANCE
from mtf_lib.system.settings import Settings, Whole


@dataclass(frozen=True)
class RelativeVectors(Settings):
    """A learned vector for each offset of a key from its query, which all heads share.

    One table is added to the keys, and another to the values. Offsets end at `max_distance`.

    Attributes:
        max_distance: All longer distances share this one's vector.
    """

    max_distance: Annotated[int, Whole(most=MAX_DISTANCE)] = 20

    def _look_up(
        self, name: str, features: mtf.Dimension, mask: Mask, dtype: tf.DType
    ) -> mtf.Tensor:
        """The vector of the table `name` for each query and key."""
        limit = self.max_distance

        def row_of(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
            return tf.clip_by_value(key - query, -limit, limit) + limit

        rows = ops.elementwise(row_of, mask.queries.index, mask.keys.index)
        dims = [mtf.Dimension("_offsets", 2 * limit + 1), features]
        table = weight(rows.mesh, name, dims, Normal(features.size**-0.5), use="position_table")
        return mtf.cast(ops.take(table, rows), dtype)

    def logits(self, query: mtf.Tensor, mask: Mask, shape: mtf.Shape) -> mtf.Tensor:
        """What the keys' vectors add to the logits, which have that `shape`."""
        vectors = self._look_up("relative_keys", query.shape[-1], mask, tf.float32)
        return mtf.einsum([mtf.to_float(query), vectors], shape)

    def attended(self, weights: mtf.Tensor, mask: Mask, shape: mtf.Shape) -> mtf.Tensor:
        """What the values' vectors add to attention's result, which has that `shape`."""
        vectors = self._look_up("relative_values", shape[-1], mask, weights.dtype)
        return mtf.einsum([weights, vectors], shape)
