"""T5's relative positions (Raffel et al., 2020): a learned bias for each head and distance."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import Normal, scoped_name, weight
from mtf_lib.layers.attention.key_values import without_repeats
from mtf_lib.layers.context import Context
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Settings, Whole

MAX_DISTANCE = 2**20
_TABLE = "relative_positions"


def _check_shared_table_fits(graph: mtf.Graph, dims: Sequence[mtf.Dimension]) -> None:
    """Raises if the shared table of relative-position biases exists in sizes other than `dims`."""
    table = graph.name_to_variable.get(scoped_name(_TABLE))
    sizes = [dim.size for dim in dims]
    if table is not None and table.shape.to_integer_list != sizes:
        raise UserError(
            f"The layers that share '{table.name}' differ in their buckets or heads: "
            f"{table.shape.to_integer_list}, and {sizes}. Set RelativePositions.shared = False."
        )


@dataclass(frozen=True)
class RelativePositions(Settings):
    """A bias on attention logits, learned for each head and for each bucket of distances.

    Half of the buckets hold one distance each, and the rest widen up to `max_distance`. An encoder
    spends half of its buckets on each direction.

    Attributes:
        num_buckets: The ranges of distance that each have a bias.
        max_distance: All longer distances share one bucket.
        shared: One table serves all the layers of a stack.
    """

    num_buckets: Annotated[int, Whole(least=4, most=MAX_DISTANCE)] = 32
    max_distance: int = 128
    _: KW_ONLY
    shared: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        least = self.num_buckets // 2 + 1
        check_count("RelativePositions.max_distance", self.max_distance, least, MAX_DISTANCE)

    def buckets(self, bidirectional: bool) -> np.ndarray:
        """The bucket of each offset of a key from its query, from -max_distance to max_distance."""
        offset = np.arange(-self.max_distance, self.max_distance + 1)
        if not bidirectional:
            return self._bucket_of_distance(np.maximum(-offset, 0), self.num_buckets)
        per_direction = self.num_buckets // 2
        bucket = self._bucket_of_distance(np.abs(offset), per_direction)
        return np.where(offset > 0, bucket + per_direction, bucket)

    def _bucket_of_distance(self, distance: np.ndarray, count: int) -> np.ndarray:
        """Sorts distances into `count` buckets: the short ones exactly, the rest by logarithm."""
        exact = count // 2
        fraction = np.log(np.maximum(distance, 1) / exact) / math.log(self.max_distance / exact)
        # The nudge keeps a distance that is just on a boundary from being rounded below it.
        logarithmic = exact + np.floor(fraction * (count - exact) + 1e-9)
        bucket = np.where(distance < exact, distance, np.minimum(logarithmic, count - 1))
        return bucket.astype(np.int32)

    def __call__(
        self,
        query_index: mtf.Tensor,
        key_index: mtf.Tensor,
        heads: Sequence[mtf.Dimension],
        context: Context,
    ) -> mtf.Tensor:
        """T5's learned relative-position bias on attention logits, [*heads, queries, keys].

        `query_index` and `key_index` are the tokens' places in the row. With `shared`, the layers
        of a stack use one table, and the lookup is computed once for them.
        """
        buckets = self.buckets(context.bidirectional)

        def bucket_of(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
            offset = tf.clip_by_value(key - query, -self.max_distance, self.max_distance)
            return tf.gather(buckets, offset + self.max_distance)

        def look_up_bias() -> mtf.Tensor:
            dims = [mtf.Dimension("buckets", self.num_buckets), *heads]
            if self.shared:
                _check_shared_table_fits(query_index.graph, dims)
            table = weight(query_index.mesh, _TABLE, dims, Normal(0.1), use="table")
            bias = ops.take(table, ops.elementwise(bucket_of, query_index, key_index))
            order = without_repeats([*heads, *query_index.shape, *key_index.shape])
            return mtf.transpose(bias, order)

        if not self.shared:
            return look_up_bias()
        return context.shared.compute_once((self, query_index, key_index, *heads), look_up_bias)
