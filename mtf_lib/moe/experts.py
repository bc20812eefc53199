"""The experts: feed-forward networks of one shape."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers.context import Context
from mtf_lib.layers.feed_forward import MLP
from mtf_lib.layers.linear import matrix
from mtf_lib.layers.matrices import Multiply
from mtf_lib.system.settings import Count

SCOPE = "experts"


@dataclass(frozen=True)
class Experts(MLP):
    """The networks of an expert layer: each a `FeedForward`, with `hidden_size` for its `d_ff`.

    Attributes:
        hidden_size: The hidden units of each expert.
    """

    hidden_size: Count

    def __call__(
        self,
        rows: mtf.Tensor,
        expert_dims: Sequence[mtf.Dimension],
        multiply: Multiply | None,
        context: Context,
    ) -> mtf.Tensor:
        """Applies to each token of `rows`, [..., d_model], its own expert's feed-forward network.

        `multiply(rows, weights)` multiplies each row by its expert's matrix, and so holds the
        routing. The weights are [*expert_dims, inputs, outputs]. Without it, `rows` has those
        dimensions of the experts too.
        """

        def project(x: mtf.Tensor, name: str, outputs: mtf.Dimension) -> mtf.Tensor:
            weights = matrix(x.mesh, name, [x.shape[-1]], [outputs], x.dtype, copies=expert_dims)
            return weights.apply(x, multiply)

        hidden = mtf.Dimension("expert_hidden", self.hidden_size)
        with scope(SCOPE):
            return self._apply_mlp(rows, hidden, project, context)
