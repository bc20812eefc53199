"""T5's relative positions (Raffel et al., 2020): a learned bias for each head and distance."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import Normal, scoped_name, weight
from mtf_lib.layers.context import Context
from mtf_lib.system.checks import check_count, check_switches
from mtf_lib.system.errors import UserError

MAX_DISTANCE = 2**20
_TABLE = "relative_positions"


def _check_fits(graph: mtf.Graph, dims: Sequence[mtf.Dimension]) -> None:
    table, sizes = graph.name_to_variable.get(scoped_name(_TABLE)), [dim.size for dim in dims]
    if table is not None and table.shape.to_integer_list != sizes:
        raise UserError(
            f"The layers that share '{table.name}' differ in their buckets or heads: "
            f"{table.shape.to_integer_list}, and {sizes}. Set RelativePositions.shared = False."
        )


@dataclass(frozen=True)
class RelativePositions:
    """Half of the buckets hold one distance each, and the rest widen up to `max_distance`.

    An encoder spends half of its buckets on each direction.

    Attributes:
        shared: One table serves all the layers of a stack.
    """

    num_buckets: int = 32
    max_distance: int = 128
    _: KW_ONLY
    shared: bool = True

    def __post_init__(self) -> None:
        check_switches(self)
        check_count("RelativePositions.num_buckets", self.num_buckets, 4, MAX_DISTANCE)
        least = self.num_buckets // 2 + 1
        check_count("RelativePositions.max_distance", self.max_distance, least, MAX_DISTANCE)

    def buckets(self, bidirectional: bool) -> np.ndarray:
        """For each offset of the key from the query, from -max_distance to max_distance."""
        offset = np.arange(-self.max_distance, self.max_distance + 1)
        count = self.num_buckets // 2 if bidirectional else self.num_buckets
        distance = np.abs(offset) if bidirectional else np.maximum(-offset, 0)
        exact = count // 2
        share = np.log(np.maximum(distance, 1) / exact) / math.log(self.max_distance / exact)
        # The nudge keeps a distance that is just on a boundary from being rounded below it.
        wide = np.minimum(exact + np.floor(share * (count - exact) + 1e-9), count - 1)
        bucket = np.where(distance < exact, distance, wide) + bidirectional * count * (offset > 0)
        return bucket.astype(np.int32)

    def __call__(
        self, query: mtf.Tensor, key: mtf.Tensor, heads: Sequence[mtf.Dimension], context: Context
    ) -> mtf.Tensor:
        """The bias between the indices `query` and `key`."""
        buckets, most = self.buckets(context.bidirectional), self.max_distance

        def bucket_of(row: tf.Tensor, column: tf.Tensor) -> tf.Tensor:
            return tf.gather(buckets, tf.clip_by_value(column - row, -most, most) + most)

        def bias() -> mtf.Tensor:
            dims = [mtf.Dimension("buckets", self.num_buckets), *heads]
            if self.shared:
                _check_fits(query.graph, dims)
            table = weight(query.mesh, _TABLE, dims, Normal(0.1), use="table")
            found = ops.take(table, ops.elementwise(bucket_of, query, key))
            return mtf.transpose(found, list(dict.fromkeys([*heads, *query.shape, *key.shape])))

        return context.shared.once((self, query, key, *heads), bias) if self.shared else bias()
